"""Problems with tools and gold calls, in OpenAI's form or in that of the Berkeley Function Calling Leaderboard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from branchwise.engine.calls import Call, Conversation, dumps, join_calls, split_calls
from branchwise.engine.data.columns.columns import Cell, Columns, find, require, usual_names, verbatim
from branchwise.engine.data.columns.question import read_question
from branchwise.engine.data.readers import Row, clean_text, structure
from branchwise.engine.errors import InputError
from branchwise.engine.tasks.calls import is_acceptable_form

# Python's names for JSON's types, which BFCL uses. None is any type.
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array", "any": None}
_TYPES |= {"int": "integer", "str": "string", "bool": "boolean"}


def has_calls(row: Row, is_response: bool) -> bool:
    """Says whether the row offers tools, and has no answer but calls. A saved response needs only the gold calls."""
    golds, tools = (
        [each for name in usual_names(role) for each in _listed(structure(row.fields.get(name)))]
        for role in ("calls", "tools")
    )
    is_offered = any(isinstance(tool, dict) and {"name", "function"} & tool.keys() for tool in tools)
    if is_offered:
        return all(isinstance(call, dict) for call in golds)
    is_bfcl = isinstance(structure(row.fields.get("ground_truth")), list) and any(map(is_acceptable_form, golds))
    return is_response and (is_bfcl or any(map(_is_call, golds)))


def read_conversation(row: Row, columns: Columns, template: str | None) -> tuple[list[str], str]:
    """Returns the names of the columns that it takes, and the question. A last turn of the assistant is the answer."""
    chosen = columns.question if isinstance(columns.question, str) else None
    names, messages = _messages(row, chosen) if not template and columns.question == chosen else ([], [])
    if not messages:
        names, question = read_question(row, columns, template)
        messages = [{"role": "user", "content": question}]
    tools, choice, parallel = _tools(row), row.fields.get("tool_choice"), row.fields.get("parallel_tool_calls")
    with _naming(row):
        conversation = Conversation.of(
            messages[:-1] if messages[-1]["role"] == "assistant" else messages,
            [_with_json_types(tool) for tool in _listed(tools.value)],
            structure(choice) or "auto",
            str(parallel).lower() != "false",
        )
    return [*names, tools.name] if tools.value else names, conversation.dumps()


def read_gold_calls(row: Row, column: str | None) -> Cell:
    """Returns the gold calls as a JSON list, which is empty where the right reply calls nothing."""
    names, messages = _messages(row, None)
    if not column and messages and messages[-1]["role"] == "assistant" and not find(row, "calls", read=_as_gold):
        return Cell(names[0], _as_gold(row, Cell(names[0], messages[-1])))
    return require(row, "calls", column, _as_gold)


def read_reply(row: Row, cell: Cell) -> str:
    """Takes the model's own text, an assistant's message, or a list of calls."""
    value = structure(cell.value)
    is_message = isinstance(value, dict) and bool({"role", "tool_calls"} & value.keys())
    if not (is_message or (value and all(map(_is_call, _listed(value))))):
        return verbatim(row, cell)
    try:
        text = str(value.get("content") or "") if is_message else ""
        calls = list(map(Call.of, _listed(value)))
        return text if split_calls(text)[1] == calls else join_calls(text, calls)
    except InputError:  # the model's fault, and so a wrong answer
        return ""


def _messages(row: Row, column: str | None) -> tuple[list[str], list[Any]]:
    cell = find(row, "question", column or ("messages" if "messages" in row.fields else None), _structured)
    turns = cell.value if cell and isinstance(cell.value, list) else []
    if turns and all(isinstance(each, list) for each in turns):  # BFCL has a list for each round
        if len(turns) > 1:
            raise InputError(f"{row.where} has {len(turns)} rounds of messages. Give each round a row of its own.")
        turns = turns[0]
    return ([cell.name], turns) if cell and all(isinstance(t, dict) and "role" in t for t in turns) else ([], [])


def _tools(row: Row) -> Cell:
    return find(row, "tools", read=_structured) or Cell("", None)


def _structured(_: Row, cell: Cell) -> Any:
    return structure(cell.value)


def _listed(value: Any) -> list[Any]:
    """Returns the calls of a message, the items of a list, or else the one value."""
    if isinstance(value, dict) and {"role", "tool_calls"} & value.keys():
        written = split_calls(content)[1] if isinstance(content := value.get("content"), str) else []
        value = value.get("tool_calls") or value.get("function_call") or [call._asdict() for call in written]
    return value if isinstance(value, list) else [value] if value else []


def _is_call(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and "name" in function and "arguments" in function


def _as_gold(row: Row, cell: Cell) -> str:
    if cell.value is None or cell.value == "":
        return ""
    with _naming(row):
        calls = _listed(structure(cell.value))
        return clean_text(dumps([call if is_acceptable_form(call) else Call.of(call)._asdict() for call in calls]))


def _with_json_types(value: Any) -> Any:
    """Walks a tool and its schema. Values such as defaults stay as they are, and Parquet's padding goes."""
    if isinstance(value, list):
        return list(map(_with_json_types, value))
    if not isinstance(value, dict):
        return value
    schema = {}
    for key, part in value.items():
        if key in ("properties", "$defs") and isinstance(part, dict):
            part = {name: _with_json_types(each) for name, each in part.items() if each is not None}
        elif key in ("function", "parameters", "items", "prefixItems", "additionalProperties", "anyOf", "oneOf"):
            part = _with_json_types(part)
        elif key == "type" and isinstance(part, str):
            part = _TYPES.get(part, part)
        if part is not None or key in ("default", "const"):
            schema[key] = part
    return schema


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{row.where}: {error}") from None
