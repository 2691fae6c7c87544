"""Separates a thinking model's reply from its thought."""

import re

# Families differ in the brackets and in what they put around the word: <seed:think>, <|START_THINKING|>, ◁think▷.
_NAME = r"(?:\w{1,12}[:_]){0,2}(?:think|thinking|thought|reasoning|scratchpad)"
_TAG = re.compile(
    rf"(?P<closing>[<\[◁]\|?(?:/|end_){_NAME}\|?[>\]▷]|<channel\|>|<\|channel\|>final<\|message\|>|<\|inner_suffix\|>)"
    rf"|[<◁]\|?{_NAME}\|?[>▷]|(?-i:\[THINK\])|<\|channel\|?>(?:analysis|thought)|<\|inner_prefix\|>",
    re.IGNORECASE,
)
_MENTIONED = re.compile(r"""["'),]|`(?!``)| (?:tag|token|marker|and\b|or\b)""")  # what follows a tag that is spoken of


def without_thought(response: str) -> str:
    """Returns what follows the thought that the response opens with, or nothing if that thought is unclosed.

    The prompt may have opened the thought, which leaves only its closing tag. Any other tag is ordinary text.
    """
    start, thinking = 0, False
    for tag in _TAG.finditer(response):
        if not thinking and not tag["closing"] and not response[start : tag.start()].strip():
            thinking = True
        elif thinking and tag["closing"] and not _is_quoted(tag):
            start, thinking = tag.end(), False
        elif not thinking:
            return response[start or _end_of_prompted_thought(response) :]
    return "" if thinking else response[start:]


def _end_of_prompted_thought(response: str) -> int:
    tag = next((tag for tag in _TAG.finditer(response) if not _MENTIONED.match(response, tag.end())), None)
    in_code = tag and f"\n{response[: tag.start()]}".count("\n```") % 2
    return tag.end() if tag and tag["closing"] and not in_code else 0


def _is_quoted(tag: re.Match[str]) -> bool:
    before, after = tag.string[tag.start() - 1], tag.string[tag.end() : tag.end() + 2]
    return before in "\"'`" and after[:1] == before and after != "``"
