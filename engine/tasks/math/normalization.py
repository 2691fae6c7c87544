"""Rewrites Markdown, Unicode signs and digit groups as the plain text and LaTeX that all the rules read."""

import re
import unicodedata

from branchwise.engine.tasks.math.numbers import plain_digits
from branchwise.engine.tasks.prose import without_emphasis

_SIGNS = {"\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "π": r"\pi "}
_SIGNS |= {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "\u222a": r"\cup ", "θ": r"\theta "}
_SIGNS |= dict.fromkeys("\u00a0\u2009\u202f", " ") | {"℃": "°C", "℉": "°F", "【": "[", "】": "]", "\u2044": "/"}
_TRANSLATION = str.maketrans(_SIGNS)
_POWER = re.compile("[⁻⁰¹²³⁴-⁹ⁿ]+")
_VULGAR = re.compile("(\\d?)([¼-¾⅐-⅞])")
_ROOT = re.compile(r"([√∛]) ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|[a-zA-Z]))")
_DEGREES = re.compile(r" ?(?:°|\^\\circ\b|\^\{\\circ\})(?: ?(?:([CF])\b|\\(?:text|mathrm)\{ ?([CF])\}))?")
_GROUPS = re.compile(r"(?<![\d.,:/])(?<!\d )[1-9]\d{0,2}(?:(?:[ '\u2019]\d{3})+|(?:,\d\d)+,\d{3})(?![\d/]| \d)")
_LATEX_GROUP = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))")
_MINUS = re.compile(r"(?<![\w)] )(?<![\w)])\u2013(?=\$?\d)|(?<= is )\u2013(?=\$?\d)|-(?=\\\$\d)\\")


def normalize(text: str) -> str:
    text = without_emphasis(text)
    if not text.isascii():
        text = _POWER.sub(lambda found: f"^{{{_plainly(found[0])}}}", unicodedata.normalize("NFC", text))
        text = _VULGAR.sub(lambda found: f"{found[1] and found[1] + ' '}{_plainly(found[2])}", text)
        text = plain_digits(_ROOT.sub(_root, text)).translate(_TRANSLATION)
        text = re.sub(r"(?<=\\pi) (?=[/^).,]|$)", "", text)
    text = _DEGREES.sub(lambda found: {"C": " celsius", "F": " fahrenheit"}.get(found[1] or found[2], ""), text)
    text = _MINUS.sub("-", _LATEX_GROUP.sub(",", text))
    return _GROUPS.sub(lambda found: "".join(filter(str.isdigit, found[0])), text)


def _plainly(signs: str) -> str:
    return unicodedata.normalize("NFKC", signs)


def _root(found: re.Match[str]) -> str:
    return rf"\sqrt{'[3]' * (found[1] == '∛')}{{{found[2] or found[3] or found[4]}}}"
