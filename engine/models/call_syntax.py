"""Learns from a chat template how its model writes tool calls, and supplies what the template leaves out."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from branchwise.engine.calls import CLOSE_CALL, OPEN_CALL, Call, Json, dumps, join_calls
from branchwise.engine.errors import InputError

Render = Callable[[Sequence[Json], Sequence[Json]], str]  # takes messages and tools

_HOW_TO_CALL = (
    "To call one, write this, and its result will come back to you:\n"
    f'{OPEN_CALL}\n{{"name": "the function", "arguments": {{"an argument": "its value"}}}}\n{CLOSE_CALL}'
)
_NAME, _VALUE, _RESULT = "probe_function", "probe_value", "probe_result"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "x", "parameters": _PARAMETERS}}]
_CALL = re.compile(
    rf'(?P<list>\[\s*)?\{{\s*"name":\s*"{_NAME}",\s*"(?P<key>arguments|parameters)":\s*\{{\s*"x":\s*"{_VALUE}"\s*\}}'
    r"[^{}]*\}\s*\]?\s*"
)


@dataclass(frozen=True)
class CallSyntax:
    """The defaults are for a template with no tools, or with calls that are not JSON."""

    opening: str = OPEN_CALL  # empty if the reply is just the call
    closing: str = CLOSE_CALL
    listed: bool = False  # all calls are in one JSON list, after one opening
    key: str = "arguments"
    renders_tools: bool = False
    renders_calls: bool = False
    renders_results: bool = False

    @classmethod
    def learn(cls, render: Render, added_tokens: Collection[str]) -> "CallSyntax":
        """Renders a made-up call. A template that drops it must name the opening in its instructions."""

        def probe(tools: Sequence[Json], *turns: Json) -> str:
            try:
                return render([{"role": "user", "content": "1"}, *turns], tools)
            except InputError:
                return ""

        if _NAME not in (offered := probe(_TOOLS)):
            return cls()
        call = {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": {"x": _VALUE}}}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": call["id"]}
        called = probe(_TOOLS, {"role": "assistant", "content": "", "tool_calls": [call]}, result)
        own = cls(renders_tools=True, renders_calls=_VALUE in called, renders_results=_RESULT in called)
        tags = sorted({OPEN_CALL, *(token for token in added_tokens if token.strip())}, key=len, reverse=True)
        if found := _CALL.search(called):
            replied = probe(_TOOLS, {"role": "assistant", "content": "2"}, {"role": "user", "content": "3"})
            start = next(at for at, character in enumerate(called) if character != replied[at : at + 1])
            opening = called[start : found.start()].strip()
            ends = [CLOSE_CALL, *(tag for tag in tags if "call" in tag.lower())]
            closing = next((tag for tag in ends if called.startswith(tag, found.end())), "")
            if not opening or opening in tags:
                return replace(own, opening=opening, closing=closing, listed=bool(found["list"]), key=found["key"])
        elif not own.renders_calls and OPEN_CALL in offered and CLOSE_CALL in offered:
            return own
        elif not own.renders_calls and (named := [tag for tag in tags if "call" in tag.lower() and tag in offered]):
            return replace(own, opening=min(named, key=offered.index), closing="", listed=True)
        return cls()

    def for_template(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Json]) -> list[Json]:
        """Returns the turns, in whose text are any tools, calls and results that the template would drop."""
        turns: list[Json] = []
        for message in messages:
            turn = dict(message)
            if turn.get("tool_calls") and not self.renders_calls:
                turn["content"] = self._write(turn["content"], [Call.of(call) for call in turn.pop("tool_calls")])
            if turn["role"] == "tool" and not self.renders_results:
                turn = {"role": "user", "content": f"The function returned:\n{turn['content']}"}
                if turns[-1]["role"] == "user":  # some templates need the roles to alternate
                    turn["content"] = f"{turns.pop()['content']}\n\n{turn['content']}"
            turns.append(turn)
        if tools and not self.renders_tools:  # in the first turn, since not every template has a system turn
            listed = [_described(**tool["function"]) for tool in tools]
            turns[0]["content"] = "\n\n".join(
                ["You can call these functions.", *listed, _HOW_TO_CALL, turns[0]["content"]]
            )
        return turns

    def _write(self, text: str, calls: Sequence[Call]) -> str:
        if self.listed:
            return f"{text}{self.opening}{dumps([call._asdict() for call in calls])}{self.closing}"
        return join_calls(text, calls)


def _described(name: str, description: str, parameters: Json, strict: bool = False) -> str:
    return f"{name}: {description}\nThe schema of its arguments: {dumps(parameters)}"
