"""Rows as saved responses."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from string import ascii_uppercase

from branchwise.engine.concurrency import for_each
from branchwise.engine.data.columns.columns import require, text, verbatim
from branchwise.engine.data.columns.gold import Gold
from branchwise.engine.data.columns.notation import with_point
from branchwise.engine.data.columns.problems import as_json, limited, mark_of, settle_for
from branchwise.engine.data.columns.schema import Schema
from branchwise.engine.data.columns.tools import read_reply
from branchwise.engine.data.readers import Row
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.math import Math, is_correct

_CONCURRENCY = 8


def regrade(
    rows: Iterable[Row], schema: Schema | None = None, response: str | None = None
) -> Iterator[tuple[Row, bool]]:
    """Returns each row with its verdict. `response` names that column. A fault is raised before any verdict."""
    read = limited(rows)
    schema = (schema or Schema()).fitted(read, response or "")
    task = schema.task
    as_reply = text if schema.interprets_gold else read_reply if isinstance(task, Calls) else verbatim
    responses = [require(row, "response", response, as_reply).value for row in read]
    golds = list(map(schema.gold, read))
    delimiter = read[0].layout.delimiter if read else None
    if delimiter == ";" and schema.interprets_gold:  # the spreadsheet also wrote any response that is a bare number
        cells = [(row.where, each) for row, each in zip(read, responses, strict=True)]
        schema = replace(schema, decimal_mark=mark_of(schema, golds, delimiter, cells))
        responses = list(map(with_point, responses)) if schema.decimal_mark == "comma" else responses
    settle_for(schema, golds, delimiter)
    if task == Math():
        return zip(read, map(_by_letter_or_text, golds, responses), strict=True)
    verdicts = [False] * len(read)

    async def grade_row(at: int) -> None:
        verdicts[at] = all((await grade(task, _problem(read[at], golds[at], schema), [responses[at]])).values())

    task.check()
    for_each(range(len(read)), grade_row, _CONCURRENCY)
    return zip(read, verdicts, strict=True)


def _by_letter_or_text(gold: Gold, response: str) -> bool:
    texts = [gold.options.texts[ascii_uppercase.index(letter)] for letter in gold.answers] if gold.options else []
    return any(is_correct(spelling, response) for spelling in (*gold.answers, *texts))


def _problem(row: Row, gold: Gold, schema: Schema) -> Problem:
    question = ""
    with suppress(*[] if schema.template or schema.columns.question else [InputError]):  # grading can do without one
        question = schema.question(row)[1]
    asked = gold.options.after(question) if gold.options else question
    return Problem(f"at {row.where}", asked, gold.answer, row=as_json(row), aliases=gold.answers[1:])
