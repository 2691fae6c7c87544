"""Rows as saved responses."""

from collections.abc import Iterable, Iterator
from string import ascii_uppercase

from branchwise.engine.data.columns.columns import require
from branchwise.engine.data.columns.gold import read_gold, settle
from branchwise.engine.data.columns.notation import with_decimal_points
from branchwise.engine.data.columns.problems import limited, require_answers
from branchwise.engine.data.readers import Row
from branchwise.engine.tasks.math import is_correct


def regrade(rows: Iterable[Row], answer: str | None = None, response: str | None = None) -> Iterator[tuple[Row, bool]]:
    """Each row with its verdict. `answer` and `response` name the columns. A fault is raised before any verdict."""
    read = [(row, require(row, "response", response).value, read_gold(row, answer)) for row in limited(rows)]
    golds, responses = [gold for _, _, gold in read], [text for _, text, _ in read]
    delimiter = read[0][0].layout.delimiter if read else None
    require_answers(golds, allowed=0)
    if delimiter == ";":  # a response that is a bare number was written by the spreadsheet too
        both = [*((gold.where, gold.answer) for gold in golds), *((row.where, text) for row, text, _ in read)]
        responses = with_decimal_points(both, delimiter)[len(golds) :]
    settle(golds, delimiter)
    for (row, _, gold), text in zip(read, responses, strict=True):
        spellings = [gold.answer]
        if gold.options:
            spellings.append(gold.options.texts[ascii_uppercase.index(gold.answer)])
        yield row, any(is_correct(spelling, text) for spelling in spellings)
