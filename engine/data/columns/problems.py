"""Rows as problems."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from branchwise.engine.data.columns.columns import find, require
from branchwise.engine.data.columns.gold import Gold, is_prose, settle
from branchwise.engine.data.columns.notation import DecimalMark, decimal_mark, require_intact
from branchwise.engine.data.columns.schema import Schema
from branchwise.engine.data.columns.unused import Unused
from branchwise.engine.data.notices import notify
from branchwise.engine.data.readers import Row
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.choice import Choice, chosen_letters
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import UsersCode
from branchwise.engine.tasks.label import Label

MAX_PROBLEMS = 2_000_000
# Published sets have a few rows with no answer, which users cannot be asked to mend. Any more is a fault.
ROWS_PER_UNANSWERED = 1000

_TYPED = ("Parquet", "objects")


def parse_problems(rows: Iterable[Row], schema: Schema) -> list[Problem]:
    read, unused = limited(rows), Unused()
    found: dict[str, tuple[Problem, Gold]] = {}
    fitted = schema.fitted(read)
    for number, row in enumerate(read):
        problem, gold, columns = _parse(row, fitted)
        key = problem.id or str(number)
        if key in found:
            raise InputError(
                f"{row.where}: the id {key!r:.60} is used twice, first at {found[key][1].where.rpartition(', ')[2]}. "
                "Give each problem its own, or name another column with data.columns.id=NAME."
            )
        found[key] = problem, gold
        unused.add(row, columns, problem.question)
    # A program's long columns hold its solution, and the user's own code may read any.
    if not (schema.template or schema.columns.question or isinstance(schema.task, UsersCode | Code)):
        unused.require_no_context()
    unused.report()
    delimiter = read[0].layout.delimiter if read else None
    settle_for(fitted, [gold for _, gold in found.values()], delimiter, len(found) // ROWS_PER_UNANSWERED)
    return [
        replace(problem, id=key, answer=gold.answer, aliases=gold.answers[1:])
        for key, (problem, gold) in found.items()
        if gold.answers or not schema.needs_gold
    ]


def columns_used(row: Row, schema: Schema) -> dict[str, str]:
    """Returns the columns that `parse_problems` takes for each role, given a schema that is fitted to the file."""
    return {"id": "the row's number"} | _parse(row, schema)[2]


def settle_for(schema: Schema, golds: list[Gold], delimiter: str | None, unanswered: int = 0) -> None:
    """Reads the gold answers of a file together. So many may be `unanswered`."""
    task = schema.base
    if schema.needs_gold:
        _require_answers(golds, unanswered)
        for where, answer in _cells([gold for gold in golds if delimiter and not gold.options]):
            require_intact(where, answer, number=schema.interprets_gold)
    if schema.interprets_gold:
        settle(golds, mark_of(schema, golds, delimiter), schema.options_by)
        prose = [gold for gold in golds if is_prose(gold.answer)]
        if len(prose) > unanswered and task is schema.task:
            raise InputError(
                f"{prose[0].where}: {prose[0].column} is a long text with no final answer marked by ####, \\boxed{{}} "
                "or 'The answer is'. Mark it, name another column with data.columns.answer=NAME, or set task=text."
            )
    for where, answer in _cells(golds):
        if isinstance(task, Choice) and not chosen_letters(answer):
            raise InputError(f"{where}: task=choice needs options, or a letter as the answer, not {answer!r:.60}.")
        if isinstance(task, Label) and schema.needs_gold and not task.named(answer):
            raise InputError(
                f"{where}: the answer {answer!r:.60} is not one of task.labels: {', '.join(task.labels):.300}."
            )
    if isinstance(task, Label):
        for gold in golds:
            gold.answers = tuple(task.named(answer) or answer for answer in gold.answers)


def mark_of(
    schema: Schema, golds: Sequence[Gold], delimiter: str | None, more: Iterable[tuple[str, str]] = ()
) -> DecimalMark | None:
    """Returns the decimal mark of the gold answers, and of `more` cells. Only a table's can be a comma unasked."""
    cells = [*_cells([gold for gold in golds if not gold.options]), *more]
    return schema.decimal_mark or (decimal_mark(cells, delimiter) if delimiter else None)


def as_json(row: Row) -> dict[str, Any]:
    """Returns the row in types that can be sent to a worker. Only Parquet and the hub have others."""
    return dict(json.loads(json.dumps(row.original, default=str))) if row.layout.container in _TYPED else row.original


def _parse(row: Row, schema: Schema) -> tuple[Problem, Gold, dict[str, str]]:
    """Returns the problem with no answer yet, its gold answers, and the columns by role."""
    names, question = schema.question(row)
    gold = schema.gold(row, f"{schema.seed}:{question}")
    key = require(row, "id", schema.columns.id) if schema.columns.id else find(row, "id")
    if key and not key.value:
        raise InputError(f"{row.where} has nothing under {key.name}. Give each problem an id, or remove the column.")
    level, public = find(row, "difficulty"), gold.tests.public if gold.tests else None
    if gold.options:
        question = gold.options.after(question, by_letter=schema.interprets_gold)
    if gold.tests:
        question = gold.tests.ask(question)
    used = {
        "id": key and key.name,
        "question": ", ".join(names),
        "choices": gold.options and gold.options.column,
        "answer": gold.column,
        "difficulty": level and level.name,
    }
    known = (level.value or None) if level else None, public.dumps() if public else None
    problem = Problem(key.value if key else "", question, "", *known, as_json(row))
    return problem, gold, {role: name for role, name in used.items() if name}


def limited(rows: Iterable[Row]) -> list[Row]:
    read = list(itertools.islice(rows, MAX_PROBLEMS + 1))
    if len(read) > MAX_PROBLEMS:
        raise InputError(f"{read[-1].where}: a file can hold at most {MAX_PROBLEMS} rows. Split it.")
    return read


def _cells(golds: Sequence[Gold]) -> list[tuple[str, str]]:
    return [(gold.where, answer) for gold in golds for answer in gold.answers]


def _require_answers(golds: list[Gold], allowed: int) -> None:
    unanswered = [gold for gold in golds if not gold.answer]
    if len(unanswered) > allowed:
        first, more = unanswered[0], len(unanswered) - 1
        raise InputError(
            f"{first.where} has no answer under {first.column}{f', nor have {more} more' if more else ''}. "
            "Fill it in, or remove the row."
        )
    for gold in unanswered:
        notify(f"{gold.where} has no answer under {gold.column}, and is left out.")
