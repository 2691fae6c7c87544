"""Plain numbers, read exactly. Most answers are such, and need no computer algebra."""

import re
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:\d+ \d+/\d+|\d+:\d\d(?!\d)|{_DECIMAL}(?:/\d+(?!\.\d)|[eE][-+]?\d+\b)?)")

_DRESSING = re.compile(r"\\?\$|[€£¥]|\\!|\\,|(?<=\d)[\u00a0\u202f](?=\d{3})")
_PLAIN = re.compile(rf"[-+]?{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?")
_FRACTION = re.compile(r"(-?)(?:(?:(\d+) )?(\d+)/(\d+)|(\d+)? ?\\[dt]?frac\{(\d+)\}\{(\d+)\})")
_POWER_OF_TEN = re.compile(r"(?<=\d) *(?:\\times|\\cdot|[x*]) *10\^\{?([-+]?\d+)\}?$")
_MAX_LENGTH = 400
# The typographic minus, and the full-width signs and digits of East Asian keyboards.
_ASCII = {0x2212: "-"} | {code: chr(code - 0xFEE0) for code in range(0xFF0B, 0xFF1A)}


def plain_digits(text: str) -> str:
    return text if text.isascii() else text.translate(_ASCII)


def parse_number(text: str) -> Fraction | None:
    """The value of an integer, a decimal or a fraction, with or without thousands commas and a dollar sign."""
    text = _DRESSING.sub("", text.replace("{,}", ",")).strip().removesuffix(".")
    if len(text) > _MAX_LENGTH:
        return None
    text = _POWER_OF_TEN.sub(r"e\1", text)
    if _PLAIN.fullmatch(text):
        return Fraction(text.replace(",", ""))
    if found := _FRACTION.fullmatch(text):
        whole, top, bottom = (int(part or 0) for part in (found.group(2, 3, 4) if found[3] else found.group(5, 6, 7)))
        if bottom:
            return (whole + Fraction(top, bottom)) * (-1 if found[1] else 1)
    return None


def is_rounded(text: str) -> bool:
    """Whether this is a decimal so long that it stands for a nearby value, as 0.6666666667 does for 2/3."""
    return re.search(r"\.\d{6}", text) is not None
