"""Rows as problems."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from branchwise.engine.data.columns.columns import Columns, find, require
from branchwise.engine.data.columns.gold import Gold, settle
from branchwise.engine.data.columns.question import read_question
from branchwise.engine.data.columns.targets import base_task, interprets_gold, needs_gold, read_target
from branchwise.engine.data.readers import Row, field_name
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.choice import Choice, chosen_letters
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task

log = logging.getLogger(__name__)

MAX_PROBLEMS = 2_000_000
# Published sets have a few rows with no answer, which users cannot be asked to mend. Any more is a fault.
ROWS_PER_UNANSWERED = 1000

_BLANK: tuple[Any, ...] = (None, "", [], {})
_TYPED = ("Parquet", "objects")


@dataclass(frozen=True)
class Schema:
    """How rows become problems."""

    columns: Columns = field(default_factory=Columns)
    template: str | None = None
    task: Task = field(default_factory=Math)
    seed: int = 0  # for shuffling options


class _Parsed(NamedTuple):
    problem: Problem  # with no answer yet, and no id unless the row has one
    gold: Gold
    columns: dict[str, str]  # by role


def parse_problems(rows: Iterable[Row], schema: Schema) -> list[Problem]:
    found: dict[str, tuple[Problem, Gold]] = {}
    delimiter, source, unused = None, "", dict[str, None]()
    for number, row in enumerate(limited(rows)):
        problem, gold, columns = _parse(row, schema)
        key, delimiter, source = problem.id or str(number), row.layout.delimiter, row.where.rpartition(", ")[0]
        if key in found:
            raise InputError(
                f"{row.where}: the id {key!r:.60} is used twice, first at {found[key][1].where.rpartition(', ')[2]}. "
                "Give each problem its own, or name another column with data.columns.id=NAME."
            )
        found[key] = problem, gold
        used = {re.split(r"[.\[]", name)[0] for names in columns.values() for name in names.split(", ")}
        used |= {name for names in columns.values() for name in (names, *names.split(", "))}
        unused |= {
            name: None for name, value in row.original.items() if field_name(name) not in used and value not in _BLANK
        }
    if unused:
        _name_unused(source, ", ".join(map(repr, unused)))
    settle_for(schema.task, [gold for _, gold in found.values()], delimiter, len(found) // ROWS_PER_UNANSWERED)
    kept = (
        (key, problem, gold) for key, (problem, gold) in found.items() if gold.answer or not needs_gold(schema.task)
    )
    return [replace(problem, id=key, answer=gold.answer) for key, problem, gold in kept]


def columns_used(row: Row, schema: Schema) -> dict[str, str]:
    """Returns the columns that `parse_problems` takes for each role."""
    return {"id": "the row's number"} | _parse(row, schema).columns


def settle_for(task: Task, golds: list[Gold], delimiter: str | None, unanswered: int = 0) -> None:
    """Reads the gold answers of a file together. So many may be `unanswered`."""
    if needs_gold(task):
        require_answers(golds, unanswered)
    if interprets_gold(task):
        settle(golds, delimiter)
    if isinstance(base_task(task), Choice):
        for gold in golds:
            if gold.answer and not chosen_letters(gold.answer):
                raise InputError(
                    f"{gold.where}: task=choice needs options, or a letter as the answer, not {gold.answer!r:.60}."
                )


def as_json(row: Row) -> dict[str, Any]:
    """Returns the row in types that can be sent to a worker. Only Parquet and the hub have others."""
    return dict(json.loads(json.dumps(row.original, default=str))) if row.layout.container in _TYPED else row.original


def _parse(row: Row, schema: Schema) -> _Parsed:
    columns, task = schema.columns, schema.task
    role = "code_question" if isinstance(base_task(task), Code) else "question"
    names, question = read_question(row, columns, schema.template, role)
    gold = read_target(row, columns.answer, task, f"{schema.seed}:{question}")
    key = require(row, "id", columns.id) if columns.id else find(row, "id")
    if key and not key.value:
        raise InputError(f"{row.where} has nothing under {key.name}. Give each problem an id, or remove the column.")
    level, public = find(row, "difficulty"), gold.tests.public if gold.tests else None
    if gold.options:
        question = gold.options.after(question, by_letter=interprets_gold(task))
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
    return _Parsed(problem, gold, {role: name for role, name in used.items() if name})


@cache  # a run reads its file more than once
def _name_unused(source: str, names: str) -> None:
    remedy = "To show one to the model, set data.columns.question=[A,B] or data.template."
    log.warning("%s: these columns are not used: %.1000s. %s", source, names, remedy)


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
