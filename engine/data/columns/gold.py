"""The gold answers of a file. How one is meant can depend on the others, so they are settled together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from branchwise.engine.data.columns.choices import Options, OptionsBy, choose_letters
from branchwise.engine.data.columns.columns import Cell, text
from branchwise.engine.data.columns.notation import DecimalMark, with_point
from branchwise.engine.data.columns.programs import Tests
from branchwise.engine.data.readers import Row
from branchwise.engine.tasks.math.extraction import marked_answer
from branchwise.engine.tasks.math.numbers import plain_digits

MISSING = re.compile(r"(?i)nan|null|n/a|#n/a|<na>")
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?E[-+]\d\d")  # as spreadsheets show long numbers
_MOST_WORDS = 25


@dataclass(slots=True)
class Gold:
    where: str
    column: str
    answers: tuple[str, ...]  # any of which is right
    options: Options | None
    tests: Tests | None = None

    @property
    def answer(self) -> str:
        """Returns the first answer, which is empty if the row has none."""
        return self.answers[0] if self.answers else ""


def settle(golds: Sequence[Gold], mark: DecimalMark | None, options_by: OptionsBy | None) -> None:
    """Gives numbers a decimal point, and turns the answers of multiple-choice rows into letters."""
    chosen = [(gold, gold.options) for gold in golds if gold.options and not gold.options.right]
    cases = [(gold.where, answer, options) for gold, options in chosen for answer in gold.answers]
    letters = iter(choose_letters(cases, options_by))
    for gold, _ in chosen:
        gold.answers = tuple(next(letters) for _ in gold.answers)
    for gold in golds if mark == "comma" else ():
        gold.answers = tuple(map(with_point, gold.answers))


def is_prose(answer: str) -> bool:
    """Says whether this is so long a text that no reply will match it."""
    return len(re.findall(r"(?<!\S)[^\W\d]{2,}", answer)) > _MOST_WORDS


def final(row: Row, cell: Cell) -> str:
    """Returns only the final answer, where the column holds a worked solution."""
    whole = text(row, cell)
    if re.search(r"(?:####|\\boxed\{\s*\}\W*)$", whole) and whole.strip("#"):
        return ""
    answer = plain_digits(marked_answer(whole) or whole)
    if _EXPONENT.fullmatch(answer):
        return f"{Decimal(answer).normalize():f}"
    return "" if MISSING.fullmatch(answer) else answer
