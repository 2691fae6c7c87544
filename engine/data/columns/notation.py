"""Answers as spreadsheets write them."""

import re
from collections.abc import Sequence
from typing import Literal

from branchwise.engine.errors import InputError

DecimalMark = Literal["point", "comma"]

_ERROR = r"#(?:DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|ERROR!|###+)|Err:\d+"
_SPOILED = {
    _ERROR: "is a spreadsheet's error. Mend the cell",
    r"\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)": (
        "looks like a fraction that a spreadsheet took for a date. Format the column as text, and type it again"
    ),
    r"\(\$?\d+(?:\.\d+)?\)|\d[\d.,]*-": "may be a negative number. Write it with a minus sign in front, or bare",
}
_SPACE = " \u00a0\u202f"
_MONEY = rf"[$€£%{_SPACE}]*"
# A number in each notation. 1,200 and 1.200 fit both.
_WITH_POINT = re.compile(rf"{_MONEY}-?(?:[1-9]\d{{0,2}}(?:,\d{{3}})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?{_MONEY}")
_WITH_COMMA = re.compile(rf"{_MONEY}-?(?:[1-9]\d{{0,2}}(?:[.{_SPACE}]\d{{3}})+|\d+)(?:,\d+)?(?:[eE][-+]?\d+)?{_MONEY}")
_SURELY_DECIMAL = re.compile(r",0\d|\d[.\s]\d{3},|[$€£%]")  # 0,05, 1.200,5 and 1,5 € are no lists
_SURELY_LIST = re.compile(r"\d, ?-\d|\d, \d|\d,\d\d?,\d|[(\[{]-?\d+,|\\[a-z]")  # or LaTeX, whose decimals have points
_TO_POINT = str.maketrans(",", ".", "." + _SPACE)


def damage(answer: str) -> str | None:
    """Says how a spreadsheet has changed an answer that was a number, if it has."""
    return next((fault for pattern, fault in _SPOILED.items() if re.fullmatch(pattern, answer)), None)


def require_intact(where: str, answer: str, number: bool = True) -> None:
    if (number or re.fullmatch(_ERROR, answer)) and (fault := damage(answer)):
        raise InputError(f"{where}: the answer {answer!r} {fault}.")


def decimal_mark(cells: Sequence[tuple[str, str]], delimiter: str) -> DecimalMark:
    """Decides from a column's texts, given with their places. Semicolons part the cells where commas mark decimals."""
    marked = [(where, text) for where, text in cells if "," in text or "." in text]
    comma = [(where, text) for where, text in marked if _WITH_COMMA.fullmatch(text)]
    only_comma = [(where, text) for where, text in comma if not _WITH_POINT.fullmatch(text)]
    only_point = any(_WITH_POINT.fullmatch(text) and not _WITH_COMMA.fullmatch(text) for _, text in marked)
    if not only_comma:
        if comma and delimiter == ";" and not only_point:
            where, text = comma[0]
            raise InputError(
                f"{where}: in a file with semicolons, {text} could be {re.sub('[.,]', '', text)} or a decimal. "
                "Set data.decimal_mark=point or data.decimal_mark=comma."
            )
        return "point"
    for_comma = delimiter == ";" or any(_SURELY_DECIMAL.search(text) for _, text in only_comma)
    for_point = only_point or (not for_comma and any(_SURELY_LIST.search(text) for _, text in cells))
    if for_comma == for_point:
        where, text = only_comma[0]
        raise InputError(
            f"{where}: {text!r} could be one number or a list, and the rest of its column does not say which. "
            "Set data.decimal_mark=comma for a number, or data.decimal_mark=point for a list."
        )
    return "comma" if for_comma else "point"


def with_point(text: str) -> str:
    """Rewrites a number that has a decimal comma."""
    return text.translate(_TO_POINT) if _WITH_COMMA.fullmatch(text) else text
