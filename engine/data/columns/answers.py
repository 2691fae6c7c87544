"""A cell that lists several gold answers, any of which is right."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Literal

from branchwise.engine.data.columns.columns import Cell, find, verbatim
from branchwise.engine.data.readers import Row, structure
from branchwise.engine.errors import InputError

AnswerLists = Literal["any", "whole"]
Reader = Callable[[Row, Cell], str]


def read_answers(row: Row, role: str, column: str | None, read: Reader, lists: AnswerLists | None) -> Cell | None:
    """Returns the column in a role with its distinct answers, of which a blank cell has none."""

    def answers(row: Row, cell: Cell) -> tuple[str, ...]:
        if lists == "whole":
            items = [verbatim(row, cell)] if isinstance(cell.value, list) else None
        else:
            items = _items(cell.value, numbers=lists == "any")
        found = (read(row, Cell(cell.name, item)) for item in ([cell.value] if items is None else items))
        return tuple(dict.fromkeys(answer for answer in found if answer.strip()))

    cell = find(row, role, column, answers)
    if cell and cell.value and not column and (aliases := find(row, "aliases", None, answers)):
        return Cell(f"{cell.name}, {aliases.name}", tuple(dict.fromkeys(cell.value + aliases.value)))
    return cell


def lists_of_numbers(rows: Sequence[Row], column: str | None) -> AnswerLists | None:
    """Returns "any" if a table's `[2, 5]` is two answers. Beside cells that are no lists it is one: an interval."""
    listed = []
    for row in rows:
        if not row.layout.delimiter:
            return None
        if (cell := find(row, "answer", column, lambda _, cell: _items(cell.value, numbers=True))) and cell.value:
            listed.append((row.where, cell.value))
        elif (cell := find(row, "answer", column, lambda _, cell: cell.value not in ("", "[]"))) and cell.value:
            return None
    if listed and all(len(items) > 1 and not any(isinstance(item, str) for item in items) for _, items in listed):
        raise InputError(
            f"{listed[0][0]}: {listed[0][1]!r:.60} could be several right answers, or one such as an interval. "
            "Set data.answer_lists=any or data.answer_lists=whole."
        )
    return "any"


def _items(value: Any, numbers: bool) -> list[Any] | None:
    """Returns the answers that a value lists, if it does. Text that spells a list of bare numbers needs `numbers`."""
    parsed = structure(value)
    if isinstance(parsed, dict) and isinstance(parsed.get("aliases"), list):  # TriviaQA
        parsed = [parsed.get("value"), *parsed["aliases"]]
    elif isinstance(parsed, dict) and "answer_start" in parsed:  # SQuAD
        parsed = parsed.get("text")
    if not isinstance(parsed, list):
        return None
    items = [item.get("text") if isinstance(item, dict) and "answer_start" in item else item for item in parsed]
    if not all(isinstance(item, str | int | float | Decimal | None) for item in items):
        return None
    bare = isinstance(value, str) and not any(isinstance(item, str) for item in items)
    return None if bare and not numbers else items
