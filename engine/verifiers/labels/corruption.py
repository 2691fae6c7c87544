"""Breaks the arithmetic of a step: its result, its operation, or a quantity that it uses."""

import re
from random import Random

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_EQUATION = re.compile(
    rf"(?P<operand>{_NUMBER})[^\d=\n]*?\s(?P<operation>[-+*/x\u00d7\u00f7])\s[^=\n]*=\s*\$?(?P<result>{_NUMBER})"
)
_OTHER_OPERATIONS = {"+": "-*", "-": "+", "*": "+/", "x": "+/", "\u00d7": "+/", "/": "*-", "\u00f7": "*-"}


def can_break(step: str) -> bool:
    return bool(_EQUATION.search(step))


def broken_start(step: str, known: str, random: Random) -> str:
    """Returns the step up to and with one wrong piece, for the generator to go on from.

    A wrong number is none of those in `known`, the question and the solution, where it might be right.
    """
    equation, piece = random.choice(list(_EQUATION.finditer(step))), random.choice(["operand", "operation", "result"])
    if piece == "operation":
        return step[: equation.start(piece)] + random.choice(_OTHER_OPERATIONS[equation[piece]])
    whole, point, fraction = equation[piece].replace(",", "").partition(".")
    taken = {number.replace(",", "") for number in re.findall(_NUMBER, known)}
    reach = max(3, int(whole) // 2)  # near the right one, so that its size does not give it away
    while (wrong := f"{abs(int(whole) + random.randint(-reach, reach))}{point}{fraction}") in taken:
        reach += 1
    return step[: equation.start(piece)] + wrong
