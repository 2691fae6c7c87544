"""Which of a row's columns holds the question, the answer and the rest, and its value as text."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from branchwise.engine.data.readers import Row, clean_text, field_name, structure
from branchwise.engine.errors import InputError

_ASKING = "input prompt query", "instruction", "messages"
# The first group with a name in the row is used. The names in one group are rivals, and must agree.
_USUAL_NAMES = {
    "question": ("question.stem question_stem", "question problem question_text problem_text", *_ASKING),
    "code_question": ("text question problem description question_content", *_ASKING),
    "answer": (
        "answer final_answer correct_answer gold_answer expected_answer target ground_truth gold answer_key answerkey",
        "reward_model.ground_truth.target",
        "reward_model.ground_truth",
        "expected reference",
        "solution",
        "answers.text",
        "answers gold_answers golden_answers possible_answers accepted_answers",
    ),
    "aliases": ("answer_aliases",),
    "choice": ("label", "correct", "answer_index cop"),  # the answer beside options, and elsewhere a verdict
    "choices": ("choices options endings", "question.choices"),
    "tests": ("test_list tests test",),
    "tools": ("tools", "functions", "function"),
    "calls": (
        "ground_truth gold_calls expected_calls expected_tool_calls answer answers target expected",
        "tool_calls",
    ),
    "id": ("id", "unique_id", "uid", "problem_id", "question_id", "task_id"),
    "difficulty": ("difficulty", "level", "difficulty_level"),
    "response": ("response", "completion output generation prediction model_output model_response model_answer"),
}
_GROUPS = {role: [group.split() for group in groups] for role, groups in _USUAL_NAMES.items()}
_SETTINGS = {role: role for role in ("question", "answer", "id", "response")}
_SETTINGS |= {"code_question": "question", "tests": "answer", "calls": "answer"}
_ABSENT = object()
_DEBRIS = re.compile(r"\x1b\[[\d;]*m|\0")  # a terminal's colours, and the padding of fixed-width exports
# In JSON that someone typed, the \f of \frac or the \t of \times has become a control character.
_EATEN_COMMAND = re.compile(r"\f(?=rac|box)|\x08(?=oxed|egin|eta|inom|ar\{)|\t(?=imes\b|ext\{|heta\b|frac)|\r(?=ight)")
_ESCAPES = {"\f": r"\f", "\b": r"\b", "\t": r"\t", "\r": r"\r"}


@dataclass(frozen=True)
class Columns:
    """The names of the columns, where they are not the usual ones. With no id column, rows are numbered from 0."""

    question: str | tuple[str, ...] | None = None
    answer: str | None = None
    id: str | None = None

    @property
    def names(self) -> list[str | None]:
        return [*(self.question if isinstance(self.question, tuple) else [self.question]), self.answer, self.id]


class Cell(NamedTuple):
    name: str
    value: Any


def usual_names(*roles: str) -> set[str]:
    return {name for role in roles for group in _GROUPS[role] for name in group}


def header_names(*chosen: str | None) -> set[str]:
    """The names that mark a line as a table's header."""
    names = usual_names("question", "answer", "response", "tests") | {"question_content"}
    names |= {field_name(name) for name in chosen if name}
    return {*names, *(_path(name)[0] for name in names)}


def has_column(row: Row, role: str) -> bool:
    """Says whether the row has one of a role's usual columns, filled or not."""
    return any(_value(row, name) is not _ABSENT for name in usual_names(role))


def find(row: Row, role: str, chosen: str | None = None, read: Callable[[Row, Cell], Any] | None = None) -> Cell | None:
    """The column in a role, with its value as `read` gives it: by default, as text. A blank one comes last."""
    blank: Cell | None = None
    for group in [[field_name(chosen)]] if chosen else _GROUPS[role]:
        holders = [name for name in group if not (blank and blank.name.startswith(f"{name}."))]  # not a blank's parent
        if found := [Cell(name, value) for name in holders if (value := _value(row, name)) is not _ABSENT]:
            cells = [Cell(cell.name, (read or text)(row, cell)) for cell in found]
            first, *others = [cell for cell in cells if cell.value] or cells[:1]
            if rival := next((cell for cell in others if cell.value != first.value), None):
                raise InputError(
                    f"{row.where}: both {first.name} and {rival.name} could be the {role}, and they differ. "
                    + (f"Choose with data.columns.{_SETTINGS[role]}=NAME." if role in _SETTINGS else "Rename one.")
                )
            if first.value:
                return first
            blank = blank or first
    return blank


def require(row: Row, role: str, chosen: str | None = None, read: Callable[[Row, Cell], Any] | None = None) -> Cell:
    if cell := find(row, role, chosen, read):
        return cell
    wanted = chosen or ", ".join(name for group in _GROUPS[role] for name in group[:2] if "." not in name)
    raise InputError(
        f"{row.where} has no {_SETTINGS[role]} column: looked for {wanted}{'' if chosen else ' and the like'}, "
        f"and found {', '.join(row.original):.300}. Name it with data.columns.{_SETTINGS[role]}=NAME"
        + (", or add a header line, or give one as data.header=[question,answer]." if row.layout.delimiter else ".")
    )


def text(row: Row, cell: Cell) -> str:
    """Empty for a blank. Of a conversation, what the user asks, and of a list with one item, that item."""
    value = cell.value
    if isinstance(value, str) and row.layout.delimiter and re.match(r"""\s*\[\s*\{\s*['"]""", value):
        value = structure(value)
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        value = [turn.get("content") for turn in value if turn["role"] == "user"] or None
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, str):
        value = clean_text(_EATEN_COMMAND.sub(lambda found: _ESCAPES[found[0]], _DEBRIS.sub("", value)))
        # A table has no types, so its 2.0 is read as JSON's 2.0 is.
        return value.removesuffix(".0") if row.layout.delimiter and re.fullmatch(r"-?\d+\.0", value) else value
    if isinstance(value, int | float | Decimal):
        return str(value).removesuffix(".0")
    raise InputError(
        f"{row.where}: {cell.name} must be text or a number, not {cell.value!r:.60}. "
        f"Mend the row, or name a part of it, as in {cell.name}.0 or {cell.name}.text."
    )


def verbatim(row: Row, cell: Cell) -> str:
    """Text as it is, and any other value as JSON."""
    if cell.value is None or isinstance(cell.value, str):
        return (cell.value or "").encode(errors="replace").decode()
    return json.dumps(cell.value, ensure_ascii=False, default=str)


def _path(name: str) -> list[str]:
    return name.replace("[", ".").replace("]", "").split(".")


def _value(row: Row, name: str) -> Any:
    """A name may be a path into a nested value, such as `prompt[0].content`."""
    if name in row.fields or not ("." in name or "[" in name):
        return row.fields.get(name, _ABSENT)
    first, *keys = _path(name)
    value = row.fields.get(first, _ABSENT)
    for key in keys:
        value = structure(value)
        parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        value = next((part for label, part in parts if field_name(str(label)) == key), _ABSENT)
    return value
