"""The final answer of a response: what is boxed, else what is announced, else what it ends with."""

import re

from branchwise.engine.tasks.math.numbers import NUMBER, plain_digits
from branchwise.engine.tasks.math.words import QUALIFIED, WORD, option

_TAIL = 4000  # characters; the answer is at the end, and this bounds the work on any text
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_ANNOUNCEMENT = re.compile(
    r"(?i:(?:answer|(?:correct|right|best) (?:option|choice))(?: is\b|\**:)|<answer>|^####|^answer\**$|^(?-i:A):)"
    r"[\s:*]*",
    re.MULTILINE,
)
_MATH = re.compile(r"\$\$?([^$]+)\$\$?(?!\d)|\\[(\[](.+?)\\[)\]]")
_COMMAND = re.compile(r"\\[a-zA-Z]")
_OPERATION = re.compile(r"\\[a-zA-Z]|[*^+]|\d [-/] \d")
_UNIT = re.compile(rf" {WORD.pattern}(?![^{{]*\}})")  # a word outside braces
_POWER_OF_UNIT = re.compile(r"(?<=[A-Za-z])\^\{?\d\}?")
_NAMED_PART = re.compile(r"\\(?:begin|end|text)\{[^{}]*\}")
_CLAIM_END = re.compile(
    r"(?<!\b[SM]t)(?<!\b[DM]r)\.(?:\s|$)|</answer>|,? (?:because|since|which)\b(?! is \S*\d)|, as\b"
)
_SHORT_REPLY = re.compile(r"[^\W\d_]{2,20}(?:[ '-][^\W\d_]{1,20}){0,2}")


def final_answer(response: str) -> str | None:
    text = plain_digits(response[-_TAIL:])
    return last_boxed(text) or _last_announced(text) or _unannounced(text.strip())


def marked_answer(solution: str) -> str | None:
    """The final answer of a worked solution. Unlike a response's, it is never guessed from how the text ends."""
    _, mark, end = solution[-_TAIL:].rpartition("####")
    return last_boxed(end) or (end.strip() if mark else _last_announced(end))


def last_boxed(text: str) -> str | None:
    for box in reversed(list(_BOX.finditer(text))[-8:]):
        depth = 1
        for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                return text[box.end() : box.end() + brace.start()].strip()
    return None


def _last_announced(text: str) -> str | None:
    lines = (text[found.end() :].partition("\n")[0] for found in reversed(list(_ANNOUNCEMENT.finditer(text))))
    return next(filter(None, map(_announced, lines)), None)


def _announced(line: str) -> str:
    if math := _MATH.match(line):
        return (math[1] or math[2]).strip()
    claim = _CLAIM_END.split(line.replace("**", ""))[0].strip()
    if option(claim):
        return claim
    phrase = claim.rpartition("=")[2].strip()
    if QUALIFIED.search(phrase):
        return phrase
    head = _UNIT.split(phrase, maxsplit=1)[0]
    if _OPERATION.search(head) and not WORD.search(_NAMED_PART.sub("", head)):
        return head
    number, words = NUMBER.search(phrase), WORD.findall(_NAMED_PART.sub("", phrase))
    is_name = all(word[0].isupper() for word in words)  # as are Apollo 11 and July 4, 1776, and any formula
    return _bare(number[0]) if number and (number[0] == phrase or not is_name) else phrase


def _unannounced(text: str) -> str | None:
    last_line = text.rpartition("\n")[2].replace("**", "").strip().removesuffix(".")
    if (chosen := option(last_line)) and (last_line == text.removesuffix(".") or not chosen[1]):
        return last_line
    if _SHORT_REPLY.fullmatch(reply := text.strip("*.!")):
        return reply
    # The last number of \frac{1}{2} is not its value.
    formulas = [found for found in _MATH.finditer(last_line) if not re.search(r"\d", last_line[found.end() :])]
    formula = formulas[-1][1] or formulas[-1][2] if formulas else last_line
    if _COMMAND.search(value := formula.rpartition("=")[2].strip()) and not WORD.search(_NAMED_PART.sub("", value)):
        return value
    numbers = NUMBER.findall(_POWER_OF_UNIT.sub("", text))
    return _bare(numbers[-1]) if numbers else None


def _bare(number: str) -> str:
    return number.replace("$", "")
