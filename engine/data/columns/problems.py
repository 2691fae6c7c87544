"""Rows as problems."""

import logging
from collections.abc import Iterable, Iterator

from branchwise.engine.data.columns.columns import Cell, Columns, find, require
from branchwise.engine.data.columns.gold import Gold, read_gold, settle
from branchwise.engine.data.readers import Row
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem

log = logging.getLogger(__name__)

MAX_PROBLEMS = 2_000_000
# Published sets have a few rows with no answer, which users cannot be asked to mend. Any more is a fault.
ROWS_PER_UNANSWERED = 1000


def parse_problems(rows: Iterable[Row], columns: Columns) -> list[Problem]:
    found: dict[str, tuple[str, str | None, Gold]] = {}
    delimiter = None
    for number, row in enumerate(limited(rows)):
        name, question = require(row, "question", columns.question)
        if not question:
            raise InputError(f"{row.where} has nothing under {name}. Give it a question, or remove the row.")
        gold, delimiter = read_gold(row, columns.answer), row.layout.delimiter
        name, key = _id(row, columns) or ("", str(number))
        if not key:
            raise InputError(f"{row.where} has nothing under {name}. Give each problem an id, or remove the column.")
        if key in found:
            raise InputError(
                f"{row.where}: the id {key!r:.60} is used twice, first at {found[key][2].where.rpartition(', ')[2]}. "
                "Give each problem its own, or name another column with data.columns.id=NAME."
            )
        difficulty = find(row, "difficulty")
        asked = gold.options.after(question) if gold.options else question
        found[key] = asked, (difficulty.value or None) if difficulty else None, gold
    golds = [gold for _, _, gold in found.values()]
    require_answers(golds, allowed=len(golds) // ROWS_PER_UNANSWERED)
    settle(golds, delimiter)
    return [Problem(key, asked, gold.answer, level) for key, (asked, level, gold) in found.items() if gold.answer]


def columns_used(row: Row, columns: Columns) -> dict[str, str]:
    """The column that `parse_problems` takes for each role."""
    gold, key, difficulty = read_gold(row, columns.answer), _id(row, columns), find(row, "difficulty")
    names = {
        "id": key.name if key else "the row's number",
        "question": require(row, "question", columns.question).name,
        "choices": gold.options and gold.options.column,
        "answer": gold.column,
        "difficulty": difficulty and difficulty.name,
    }
    return {role: name for role, name in names.items() if name}


def limited(rows: Iterable[Row]) -> Iterator[Row]:
    for number, row in enumerate(rows):
        if number == MAX_PROBLEMS:
            raise InputError(f"{row.where}: a file can hold at most {MAX_PROBLEMS} rows. Split it.")
        yield row


def require_answers(golds: list[Gold], allowed: int) -> None:
    unanswered = [gold for gold in golds if not gold.answer]
    if len(unanswered) > allowed:
        first, more = unanswered[0], len(unanswered) - 1
        raise InputError(
            f"{first.where} has no answer under {first.column}{f', nor have {more} more' if more else ''}. "
            "Fill it in, or remove the row."
        )
    for gold in unanswered:
        log.warning("%s has no answer under %s, and is left out.", gold.where, gold.column)


def _id(row: Row, columns: Columns) -> Cell | None:
    return require(row, "id", columns.id) if columns.id else find(row, "id")
