"""The fenced blocks of a Markdown reply."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Only the rules that decide where a fence may stand. Those for quotes and links take quadratic time on some texts.
_PARSER = MarkdownIt("zero").enable(["fence", "list", "code"]).disable(["inline", "text_join"])
_SHARES_A_LINE = re.compile(r"(?<=[^`\n])(?=```\w+$)|(?<=[^\s`])(?= ?```$)|(?<=^```)(?= ?<| \w+ )", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str


def fenced_blocks(reply: str) -> list[Block]:
    """Returns the blocks as CommonMark reads them: one that is never closed runs to the end.

    Models also put a fence on a line with other text. That leaves a block open, and only then is it read as a fence.
    """
    if "```" not in reply and "~~~" not in reply:
        return []
    fences = _fences(reply)
    if not (fences and _is_closed(fences[-1])):
        fences = _fences(_SHARES_A_LINE.sub("\n", reply))
    return [Block(next(iter(fence.info.lower().split()), ""), fence.content) for fence in fences]


def _fences(text: str) -> list[Token]:
    return [token for token in _PARSER.parse(text.rstrip() + "\n") if token.type == "fence"]


def _is_closed(fence: Token) -> bool:
    assert fence.map
    return fence.map[1] - fence.map[0] == fence.content.count("\n") + 2
