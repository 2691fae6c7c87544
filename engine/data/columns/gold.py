"""The gold answers of a file. How one is meant can depend on the others, so they are settled together."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from branchwise.engine.data.columns.choices import Options, choose_letters, read_options, shuffled_options
from branchwise.engine.data.columns.columns import Cell, find, require, text
from branchwise.engine.data.columns.notation import require_intact, with_decimal_points
from branchwise.engine.data.columns.programs import Tests
from branchwise.engine.data.readers import Row
from branchwise.engine.tasks.math.extraction import marked_answer
from branchwise.engine.tasks.math.numbers import plain_digits

log = logging.getLogger(__name__)

_MISSING = re.compile(r"(?i)nan|null|n/a|#n/a|<na>")
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?E[-+]\d\d")  # as spreadsheets show long numbers
_MOST_WORDS = 25


@dataclass(slots=True)
class Gold:
    where: str
    column: str
    answer: str  # empty if the row has none
    options: Options | None
    tests: Tests | None = None


def read_gold(row: Row, column: str | None, seed: str | None = None) -> Gold:
    options = read_options(row)
    cell = find(row, "answer", column, _final)
    if not options and seed is not None and (options := shuffled_options(row, column, seed)):
        return Gold(row.where, cell.name if cell else options.column, str(options.right), options)
    if options and not (column or (cell and cell.value)):
        cell = find(row, "choice", None, _final) or cell
    name, answer = cell or require(row, "answer", column)
    if row.layout.delimiter and not options:
        require_intact(row.where, answer)
    return Gold(row.where, name, answer, options)


def settle(golds: Sequence[Gold], delimiter: str | None) -> None:
    """Gives numbers a decimal point, and turns the answers of multiple-choice rows into letters."""
    chosen = [gold for gold in golds if gold.answer and gold.options and not gold.options.right]
    cases = [(gold.where, gold.answer, gold.options) for gold in chosen if gold.options]
    for gold, letter in zip(chosen, choose_letters(cases, typed=delimiter is None), strict=True):
        gold.answer = letter
    if delimiter:
        answers = with_decimal_points([(gold.where, gold.answer) for gold in golds], delimiter)
        for gold, answer in zip(golds, answers, strict=True):
            gold.answer = answer
    if prose := [gold for gold in golds if len(re.findall(r"(?<!\S)[^\W\d]{2,}", gold.answer)) > _MOST_WORDS]:
        log.warning(
            "%s: %s is a long text with no final answer marked by ####, \\boxed{} or 'The answer is', so hardly any "
            "response will match it. Rows like it: %d.",
            *(prose[0].where, prose[0].column, len(prose)),
        )


def _final(row: Row, cell: Cell) -> str:
    """Only the final answer, where the column holds a worked solution."""
    whole = text(row, cell)
    if re.search(r"(?:####|\\boxed\{\s*\}\W*)$", whole) and whole.strip("#"):
        return ""
    answer = plain_digits(marked_answer(whole) or whole)
    if _EXPONENT.fullmatch(answer):
        return f"{Decimal(answer).normalize():f}"
    return "" if _MISSING.fullmatch(answer) else answer
