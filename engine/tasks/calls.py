"""The task of calling tools: replies vote by the names and arguments of their calls."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from branchwise.engine.calls import Call, Conversation, Json, dumps, split_calls, with_calls_blanked
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.auto import json_value
from branchwise.engine.tasks.task import Task
from branchwise.engine.tasks.thought import without_thought

NO_CALL = "[]"  # the answer of every plain reply, so that they vote together against the calls

_IGNORED = re.compile(r"[ ,./_*^-]")  # in a string, by BFCL's rules


@dataclass(frozen=True)
class Calls(Task):
    """A gold answer is a JSON list of calls, in any order.

    Each is `{"name": ..., "arguments": ...}`, or in BFCL's form `{name: {argument: [acceptable values]}}`.
    """

    # Set by `given`: the schema of each function's arguments.
    schemas: Mapping[str, Json] = field(default_factory=dict, hash=False, repr=False, kw_only=True)
    is_cued = False

    def given(self, question: str) -> Self:
        functions = conversation.functions if (conversation := Conversation.loads(question)) else ()
        return replace(self, schemas={function["name"]: function["parameters"] for function in functions})

    def extract(self, response: str) -> str | None:
        if (calls := _calls(response)) is None:
            return None
        return f"[{', '.join(sorted(_spelled(self._essential(call)._asdict()) for call in calls))}]"

    def is_correct(self, problem: Problem, response: str) -> bool:
        from scipy.optimize import linear_sum_assignment  # slow to import

        calls, gold = _calls(response), json.loads(problem.answer)
        if calls is None or len(calls) != len(gold):
            return False
        task = self.given(problem.question)
        fits = [[task._fits(call, wanted) for wanted in gold] for call in calls]
        return not calls or all(fits[i][j] for i, j in zip(*linear_sum_assignment(fits, maximize=True), strict=True))

    def _fits(self, call: Call, wanted: Json) -> bool:
        if is_acceptable_form(wanted):
            required = self.schemas.get(call.name, {}).get("required")
            is_whole = not isinstance(required, list) or all(str(key) in call.arguments for key in required)
            return is_whole and call.name in wanted and _accepts(wanted[call.name], call.arguments)
        return _spelled(self._essential(call)) == _spelled(self._essential(Call.of(wanted)))

    def _essential(self, call: Call) -> Call:
        """Leaves out the arguments that have their default values, which are null where the schema gives none."""
        schema = self.schemas.get(call.name, {})
        kept = {key: x for key, x in call.arguments.items() if _spelled(x) != _spelled(_default(schema, key))}
        return Call(call.name, kept)


def is_acceptable_form(call: Any) -> bool:
    """Says whether a gold call lists the acceptable values of each argument, as BFCL's do."""
    arguments = next(iter(call.values())) if isinstance(call, dict) and len(call) == 1 else None
    return isinstance(arguments, dict) and all(isinstance(values, list) for values in arguments.values())


def _calls(response: str) -> Sequence[Call] | None:
    """Returns None for a reply that is empty, or whose call is malformed."""
    start = len(response) - len(without_thought(with_calls_blanked(response)))
    text, calls = split_calls(reply := response[start:].strip())
    return calls if calls or (reply and text == reply) else None


def _default(schema: Any, argument: str) -> Any:
    for key in ("properties", argument, "default"):
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _accepts(wanted: Any, value: Any) -> bool:
    """Follows BFCL: an object lists the acceptable values of each key, among which "" is no value or an empty one."""
    if isinstance(wanted, dict) and isinstance(value, dict):
        listed = {key: each if isinstance(each, list) else [each] for key, each in wanted.items()}
        return value.keys() <= listed.keys() and all(
            any(_accepts(each, value[key]) for each in values) if key in value else "" in values
            for key, values in listed.items()
        )
    if (isinstance(wanted, list) or wanted == "") and isinstance(value, list):
        return len(wanted) == len(value) and all(map(_accepts, wanted, value))
    if isinstance(wanted, str) and isinstance(value, str):
        return len({_IGNORED.sub("", text).lower().replace("'", '"') for text in (wanted, value)}) == 1
    return _spelled(wanted) == _spelled(value)


def _spelled(value: Any) -> str:
    return str(json_value(dumps(value)))
