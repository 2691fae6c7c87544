"""The whole question of a row: from its usual columns, from those that are named, or from a template."""

import json
import re
from typing import Any

from branchwise.engine.data.columns.columns import Cell, Columns, find, require, text
from branchwise.engine.data.readers import Row, structure
from branchwise.engine.errors import InputError

# In the order in which they come before the question.
_CONTEXT = """task_prefix preamble instruction instructions question.context question.para context
    passage paragraph article story background body premise schema sql_context
    pre_text table_title table post_text""".split()  # noqa: SIM905
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|\\n")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n"}


def read_question(
    row: Row, columns: Columns, template: str | None = None, role: str = "question"
) -> tuple[list[str], str]:
    """Returns the names of the columns that it takes, and the question."""
    if template:
        cells = {name: _named(row, name, "data.template") for name in _FIELD.findall(template) if name}
        question = _FIELD.sub(lambda found: cells[found[1]].value if found[1] else _ESCAPES[found[0]], template)
        return _filled(row, list(cells.values()), question.strip())
    if isinstance(columns.question, tuple | list):
        parts = [_named(row, name, "data.columns.question") for name in columns.question]
    else:
        parts = [require(row, role, columns.question)]
        _filled(row, parts, "")
        if not columns.question:
            parts[:0] = [cell for name in _CONTEXT if (cell := find(row, role, name, _laid_out)) and cell != parts[0]]
    # A question may repeat its context.
    kept = [cell.value for cell in parts if cell is parts[-1] or columns.question or not _holds(parts[-1], cell)]
    return _filled(row, parts, "\n\n".join(filter(None, kept)))


def _holds(question: Cell, context: Cell) -> bool:
    return bool(context.value) and re.search(rf"(?<!\w){re.escape(context.value)}(?!\w)", question.value) is not None


def _filled(row: Row, cells: list[Cell], question: str) -> tuple[list[str], str]:
    if not any(cell.value for cell in cells):
        names = ", ".join(cell.name for cell in cells) or "the columns of data.template, which names none"
        raise InputError(f"{row.where} has nothing under {names}. Give it a question, or remove the row.")
    return [cell.name for cell in cells], question


def _named(row: Row, name: str, setting: str) -> Cell:
    if cell := find(row, "question", name, _laid_out):
        return cell
    braces = " Write a brace that is text twice." * (setting == "data.template")
    raise InputError(
        f"{row.where} has no column {name!r:.60}, which {setting} names. It has {', '.join(row.original):.300}.{braces}"
    )


def _laid_out(row: Row, cell: Cell) -> str:
    """A list has a line for each item, and a list of lists is a table."""
    is_spelled = row.layout.delimiter and re.match(r"""\s*\[\s*[\["']""", str(cell.value))
    value = structure(cell.value) if is_spelled else cell.value
    turns = isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value)
    if turns and len(value) > 1:
        return "\n".join(f"{turn['role']}: {_plain(turn.get('content'))}" for turn in value)
    if isinstance(value, list) and not turns:
        return "\n".join(" | ".join(map(_plain, item)) if isinstance(item, list) else _plain(item) for item in value)
    return _plain(value) if isinstance(value, dict) else text(row, cell)


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
