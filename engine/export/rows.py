"""Groups solutions by their prompt, and makes the rows of one of TRL's conversational formats from each group."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from branchwise.engine.calls import Json
from branchwise.engine.errors import InputError
from branchwise.engine.export.solutions import Solution

Format = Literal["sft", "dpo", "kto"]


def _sft(right: Sequence[Json], _wrong: Sequence[Json]) -> list[Json]:
    return [{"completion": [best]} for best in right[:1]]


def _dpo(right: Sequence[Json], wrong: Sequence[Json]) -> list[Json]:
    """Pairs the best right solution with the most convincing wrong one, and so on. None is used twice."""
    return [{"chosen": [chosen], "rejected": [rejected]} for chosen, rejected in zip(right, wrong, strict=False)]


def _kto(right: Sequence[Json], wrong: Sequence[Json]) -> list[Json]:
    return [{"completion": [each], "label": label} for label, side in ((True, right), (False, wrong)) for each in side]


class _Format(NamedTuple):
    rows: Callable[[Sequence[Json], Sequence[Json]], list[Json]]  # of the right and the wrong ones, best first
    needs: str


_FORMATS = {
    "sft": _Format(_sft, "a right one"),
    "dpo": _Format(_dpo, "a right and a wrong one to the same prompt"),
    "kto": _Format(_kto, "one with a verdict"),
}
_SCHEMA = """
    CREATE TABLE requests (id INTEGER PRIMARY KEY, request TEXT UNIQUE);
    CREATE TABLE solutions (request INTEGER, message TEXT, correct INTEGER, chosen INTEGER, score REAL);
    CREATE INDEX by_request ON solutions (request);
"""
# A text that was graded both ways teaches nothing.
_RANKED = """
    SELECT message, min(correct) FROM solutions WHERE request = ? GROUP BY message HAVING min(correct) = max(correct)
    ORDER BY max(chosen) DESC, max(score) DESC, min(rowid)
"""


def training_rows(solutions: Iterable[Solution], form: Format) -> Iterator[Json]:
    """Yields no row twice. The solutions wait in a temporary file, so memory holds only those of one prompt."""
    with closing(sqlite3.connect("")) as db:
        db.executescript(_SCHEMA)
        count, has_tools, is_empty = 0, False, True
        for request, message, *grades in solutions:
            count, has_tools = count + 1, has_tools or bool(request["tools"])
            db.execute("INSERT OR IGNORE INTO requests (request) VALUES (?)", [key := json.dumps(request)])
            values = [json.dumps(message), *grades, key]
            db.execute("INSERT INTO solutions SELECT id, ?, ?, ?, ? FROM requests WHERE request = ?", values)
        for number, key in db.execute("SELECT id, request FROM requests ORDER BY id"):
            shared, ranked = json.loads(key), db.execute(_RANKED, [number]).fetchall()
            if not has_tools:  # a data set's rows must all have the same columns
                del shared["tools"]
            right, wrong = ([json.loads(text) for text, correct in ranked if correct == side] for side in (1, 0))
            for columns in _FORMATS[form].rows(right, wrong):
                is_empty = False
                yield {"prompt": shared["prompt"], **columns, **shared}
    if is_empty:
        raise InputError(
            f"There is nothing to export. Of the finished solutions to training problems ({count} here), {form} needs "
            f"{_FORMATS[form].needs}. Sample more of them: evaluate data.split=train search=best_of_n budget=TOKENS."
        )
