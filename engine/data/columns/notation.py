"""Answers as spreadsheets write them."""

import logging
import re
from collections.abc import Sequence

from branchwise.engine.errors import InputError

log = logging.getLogger(__name__)

_SPOILED = {
    r"#(?:DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|ERROR!|#+)|Err:\d+": "is a spreadsheet's error. Mend the cell",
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
_TO_POINT = str.maketrans(",", ".", "." + _SPACE)


def require_intact(where: str, answer: str) -> None:
    for pattern, fault in _SPOILED.items():
        if re.fullmatch(pattern, answer):
            raise InputError(f"{where}: the answer {answer!r} {fault}.")


def with_decimal_points(cells: Sequence[tuple[str, str]], delimiter: str) -> list[str]:
    """The texts of a column, given with their places. Semicolons part the cells where commas mark decimals."""
    texts = [text for _, text in cells]
    marked = [(where, text) for where, text in cells if "," in text or "." in text]
    point = [cell for cell in marked if _WITH_POINT.fullmatch(cell[1])]
    comma = [cell for cell in marked if _WITH_COMMA.fullmatch(cell[1])]
    only_point = any(not _WITH_COMMA.fullmatch(text) for _, text in point)
    only_comma = next((cell for cell in comma if not _WITH_POINT.fullmatch(cell[1])), None)
    if only_comma and (only_point or delimiter != ";"):
        log.warning("%s: %r is read as a list of numbers. If it is one number, give it a decimal point.", *only_comma)
    elif only_comma:
        log.warning("%s: %r has a decimal comma, and the column's other numbers are read likewise.", *only_comma)
        return [text.translate(_TO_POINT) if _WITH_COMMA.fullmatch(text) else text for text in texts]
    elif comma and delimiter == ";" and not only_point:
        where, text = comma[0]
        raise InputError(
            f"{where}: in a file with semicolons, {text} could be {re.sub('[.,]', '', text)} or a decimal. "
            "Write it without the thousands mark, or with a fourth decimal, or save the file with commas."
        )
    return texts
