"""The answer that a text puts in \\boxed{}."""

import re
from collections import deque
from itertools import pairwise
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*+\{|\\boxed(?: ++(?=[-\w])| *+(?=\\))(?P<bare>[^\s$]{0,99}[^\s$.,])")
_BRACE = re.compile(r"\\.|[{}]")
_MOST_BOXES = 8

# A word or a sign, and not LaTeX's layout, a list's label or the name in `x =`.
_PROSE = re.compile(r"\\q?quad|\\[][()]|\\text|\b[a-z](?:_\w)? ?=|\(\w\)|(\w+|[.?!]\s|\n\n|[^-\s$*,;{}])")
_MOVES_ON = frozenset({"so", "thus", "therefore", "then", "hence", "but", "which", "total", "not"})
_LONGEST_JOIN = 40  # characters


class Box(NamedTuple):
    text: str
    start: int
    end: int


def last_boxes(text: str) -> list[Box]:
    """Returns the last box, after any that are listed with it, as in `\\boxed{2} and \\boxed{9}`."""
    closed = [box for found in deque(_BOX.finditer(text), _MOST_BOXES) if (box := _closed(found)) and box.text]
    listed = closed[-1:]
    for later, earlier in pairwise(reversed(closed)):
        if earlier.end > later.start or not _lists(text[earlier.end : later.start]):
            break
        listed.insert(0, earlier)
    return listed


def _lists(between: str) -> bool:
    prose = [piece.lower() for piece in _PROSE.findall(between) if piece]
    if [piece for piece in prose if piece.strip()] in ([], ["and"], ["or"]):
        return True
    moves_on = any(piece in _MOVES_ON or piece[-1].isspace() for piece in prose)
    return len(between) <= _LONGEST_JOIN and ("and" in prose or "or" in prose) and not moves_on


def _closed(opening: re.Match[str]) -> Box | None:
    if opening["bare"]:
        return Box(opening["bare"], *opening.span())
    depth, text = 1, opening.string
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return Box(text[opening.end() : brace.start()].strip(), opening.start(), brace.end())
    return None
