"""Turns rows into problems."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from branchwise.engine.answers.extraction import last_boxed
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.rows import Row, clean_text

MAX_PROBLEMS = 2_000_000
_USUAL_NAMES = {
    "question": ("question", "problem", "input", "prompt"),
    "answer": ("answer", "target", "final_answer", "ground_truth", "solution"),
    "id": ("id", "unique_id"),
}


@dataclass(frozen=True)
class Columns:
    """The names of the columns, where they are not the usual ones. With no id column, rows are numbered from 0."""

    question: str | None = None
    answer: str | None = None
    id: str | None = None


def parse_problems(rows: Iterable[Row], columns: Columns) -> list[Problem]:
    problems: dict[str, Problem] = {}
    for number, row in enumerate(rows):
        if number == MAX_PROBLEMS:
            raise InputError(f"{row.where}: a file can hold at most {MAX_PROBLEMS} problems. Split it.")
        question = _field(row, "question", columns.question)
        answer = gold_answer(row, columns.answer)
        has_id = columns.id or any(name in row.fields for name in _USUAL_NAMES["id"])
        key = _field(row, "id", columns.id) if has_id else str(number)
        if key in problems:
            raise InputError(f"{row.where}: the id {key!r} is used twice. Give each problem its own.")
        problems[key] = Problem(key, question, answer)
    return list(problems.values())


def gold_answer(row: Row, column: str | None = None) -> str:
    """Only the final answer, where the column holds a worked solution."""
    answer = _field(row, "answer", column)
    if "####" not in answer:
        return last_boxed(answer) or answer
    if final := answer.rpartition("####")[2].strip():
        return final
    raise InputError(f"{row.where}: nothing follows the #### of the answer. Fill it in, or remove the row.")


def _field(row: Row, role: str, chosen: str | None) -> str:
    names: Sequence[str] = (chosen.strip().lower(),) if chosen else _USUAL_NAMES[role]
    name = next((name for name in names if name in row.fields), None)
    if name is None:
        raise InputError(
            f"{row.where} has no {role} column: looked for {', '.join(names)}, and found {', '.join(row.fields)}. "
            f"Name it with data.columns.{role}=NAME."
        )
    text = _text(row.fields[name])
    if not text:
        raise InputError(f"{row.where}: {name} must be text or a number, not {row.fields[name]!r:.60}. Mend the row.")
    return text


def _text(value: Any) -> str:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, float) and math.isfinite(value):
        return str(value).removesuffix(".0")
    return str(value) if isinstance(value, int) else ""
