"""Conversations with tools, and the calls in a reply.

A conversation travels as the question of a search, in JSON. So a judge, a head, a label and a recorded search all have
its tools and their results, with no argument of their own.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from branchwise.engine.errors import InputError

MAX_TOOLS, MAX_TOOL_CHARACTERS, MAX_DEPTH = 512, 2**20, 64
OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"  # as replies spell them, whatever tokens a model has for them
BARE_CALL = r'\{"name": "[^"]*", "(arguments|parameters)":'  # a reply that starts so is a call with no tag
CALL_STARTS = OPEN_CALL, '{"name": "'

Json = dict[str, Any]

_NAME = re.compile(r"[\w.:/-]{1,128}")
_ROLES = "system", "user", "assistant", "tool"
_START = '{"messages": ['
_OPENING = re.compile(rf"{OPEN_CALL}\s*|^\s*(?={BARE_CALL})")


class Call(NamedTuple):
    name: str
    arguments: Json

    @classmethod
    def of(cls, call: Any) -> "Call":
        """Reads a call in OpenAI's form, or as a model writes it."""
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            raise InputError("A tool call needs the name of its function.")
        arguments = function.get("arguments", function.get("parameters")) or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InputError(f"The arguments of the call to {name!r:.80} must be a JSON object.")
        _require_plain_json(arguments, f"The call to {name!r:.80}")
        return cls(name, arguments)

    def message_part(self, identifier: str) -> Json:
        """Returns the call as an item of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": dumps(self.arguments)}
        return {"id": identifier, "type": "function", "function": function}


def split_calls(reply: str) -> tuple[str, list[Call]]:
    """Returns a reply's text up to its first call, and the calls. One that is cut off or malformed ends the list."""
    first = _OPENING.search(reply)
    return reply[: first.start()].rstrip() if first else reply, [call for call, _ in _read_calls(reply)]


def with_calls_blanked(reply: str) -> str:
    """Returns a text as long as the reply, in which no argument's value can be taken for a tag."""
    characters = list(reply)
    for start, end in dict.fromkeys(span for _, span in _read_calls(reply)):
        characters[start:end] = "_" * (end - start)
    return "".join(characters)


def _read_calls(reply: str) -> Iterator[tuple[Call, tuple[int, int]]]:
    """Yields each call, with the span of the JSON that it is in."""
    end = 0
    with suppress(ValueError, RecursionError, InputError):
        while opening := _OPENING.search(reply, end):
            value, end = json.JSONDecoder().raw_decode(reply, opening.end())
            for each in value if isinstance(value, list) else [value]:
                yield Call.of(each), (opening.end(), end)


def join_calls(text: str, calls: Sequence[Call]) -> str:
    """Returns the reply from which `split_calls` takes this text and these calls."""
    return "\n".join(filter(None, [text, *(f"{OPEN_CALL}\n{dumps(call._asdict())}\n{CLOSE_CALL}" for call in calls)]))


@dataclass(frozen=True)
class Conversation:
    """The fields of a request to OpenAI's chat API. Make one with `of`, which checks them."""

    messages: list[Json]
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool

    @classmethod
    def of(
        cls,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
    ) -> "Conversation":
        if len(tools) > MAX_TOOLS:
            raise InputError(f"There can be at most {MAX_TOOLS} tools, not {len(tools)}.")
        _require_plain_json(list(tools), "The list of tools")
        if len(dumps(tools)) > MAX_TOOL_CHARACTERS:
            raise InputError(f"The tools can have at most {MAX_TOOL_CHARACTERS} characters in all, as JSON.")
        functions = [_function(tool) for tool in tools]
        names = [function["name"] for function in functions]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"Two tools are called {twice}. Give each its own name.")
        listed = [{"type": "function", "function": function} for function in functions]
        return cls(_turns(messages), listed, _choice(tool_choice, names), bool(parallel_tool_calls))

    @classmethod
    def loads(cls, question: str) -> "Conversation | None":
        """Returns None for a question that `dumps` has not made."""
        if not question.startswith(_START):
            return None
        try:
            return cls.of(**json.loads(question))
        except (ValueError, TypeError, RecursionError):
            return None

    def dumps(self) -> str:
        return dumps(vars(self))

    @property
    def may_call(self) -> bool:
        return bool(self.functions)

    @property
    def functions(self) -> list[Json]:
        """The definitions of the functions that the reply may call."""
        functions, choice = [tool["function"] for tool in self.tools], self.tool_choice
        if isinstance(choice, str):
            return [] if choice == "none" else functions
        return [function for function in functions if function["name"] == choice["function"]["name"]]

    @property
    def options(self) -> Json:
        """The fields that a chat request has beside its messages."""
        return {name: value for name, value in vars(self).items() if name != "messages" and self.tools}


def without_tools(question: str) -> str:
    """Returns a conversation's messages, or any other question as it is."""
    return question.partition('], "tools": [')[0] if question.startswith(_START) else question


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _function(tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise InputError("Each tool must be of the type function.")
    if not (isinstance(name := function.get("name"), str) and _NAME.fullmatch(name)):
        raise InputError(f"A tool's name must have 1 to 128 letters, digits or any of _.:/-, and not be {name!r:.80}.")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InputError(f"The parameters of the tool {name} must be the JSON schema of an object.")
    known = {"name": name, "description": str(function.get("description") or ""), "parameters": parameters}
    return known | ({"strict": True} if function.get("strict") else {})


def _choice(choice: Any, names: Sequence[str]) -> str | Json:
    if choice in ("auto", "none") or (choice == "required" and names):
        return str(choice)
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    if isinstance(function, Mapping) and function.get("name") in names:
        return {"type": "function", "function": {"name": function["name"]}}
    raise InputError(f"tool_choice must be auto or none, or, given tools, required or one of them: {choice!r:.200}.")


def _turns(messages: Sequence[Any]) -> list[Json]:
    """Numbers the calls, since random ids would change a seeded search, and some templates need nine characters.

    Most templates show no ids, so results are put in the order of their calls.
    """
    turns: list[tuple[tuple[int, str], Json]] = []
    numbers: dict[str, str] = {}
    count = place = 0
    for message in messages:
        role = message.get("role") if isinstance(message, Mapping) else None
        if (role := "system" if role == "developer" else role) not in _ROLES:
            raise InputError(f"Each message needs one of the roles {', '.join(_ROLES)}.")
        turn: Json = {"role": role, "content": _text(message.get("content"))}
        if role == "tool":
            if (identifier := str(message.get("tool_call_id"))) not in numbers:
                raise InputError(f"A tool message has the tool_call_id {identifier!r:.80}, which no earlier call has.")
            turn["tool_call_id"] = numbers[identifier]
        for call in (role == "assistant" and message.get("tool_calls")) or ():
            turn.setdefault("tool_calls", []).append(Call.of(call).message_part(number := f"call{count:05}"))
            numbers[str(call.get("id"))], count = number, count + 1
        place += role != "tool"
        turns.append(((place, turn.get("tool_call_id", "")), turn))
    if not turns or turns[-1][1]["role"] not in ("user", "tool"):
        raise InputError("The messages must end with one of the user's, or with the result of a tool.")
    return [turn for _, turn in sorted(turns, key=lambda each: each[0])]


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise InputError("The content of a message must be text.")
    return "\n".join(part["text"] for part in parts)


def _require_plain_json(value: Any, what: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in nested for item in items]
    if level:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} levels deep.")
    try:
        dumps(value).encode()
    except (ValueError, TypeError):
        raise InputError(f"{what} has a value that JSON cannot hold, such as NaN or half a character.") from None
