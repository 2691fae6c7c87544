"""The answer that a text puts in \\boxed{}."""

import re
from itertools import pairwise
from typing import NamedTuple

from branchwise.engine.tasks.math.numbers import parse_number

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{")

_MOST_BOXES = 8
_LAYOUT = re.compile(r"\\q?quad|\\[][()]|\\text|\b[a-z](?:_\w)? ?=|\(\w\)|[-\s$*,;{}]")
_JOINS = re.compile(r"\b(?:and|or)\b")
_MOVES_ON = re.compile(r"(?i)[.?!]\s|\n\n|\b(?:so|thus|therefore|then|hence|but|which|total|not)\b")
_LONGEST_JOIN = 40  # characters


class Boxed(NamedTuple):
    text: str
    start: int
    end: int


def last_boxed(text: str) -> Boxed | None:
    """Boxes that are listed together, as in `\\boxed{2} and \\boxed{9}`, make one answer."""
    closed = [box for found in list(_BOX.finditer(text))[-_MOST_BOXES:] if (box := _closed(text, found)) and box.text]
    listed = closed[-1:]
    for later, earlier in pairwise(reversed(closed)):
        if earlier.end > later.start or not _lists(text[earlier.end : later.start]):
            break
        listed.insert(0, earlier)
    distinct = {parse_number(box.text) or box.text: box.text for box in listed}
    return Boxed(", ".join(distinct.values()), listed[0].start, listed[-1].end) if listed else None


def _lists(between: str) -> bool:
    if _LAYOUT.sub("", between) in ("", "and", "or"):
        return True
    return len(between) <= _LONGEST_JOIN and bool(_JOINS.search(between)) and not _MOVES_ON.search(between)


def _closed(text: str, opening: re.Match[str]) -> Boxed | None:
    depth, rest = 1, text[opening.end() :]
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return Boxed(rest[: brace.start()].strip(), opening.start(), opening.end() + brace.end())
    return None
