"""What example calls show about a function, where its inputs are stored as JSON and its results are not stored."""

import ast
import json
from contextlib import suppress
from typing import Any, TypeGuard

from branchwise.engine.tasks.code.syntax import parse


class Examples:
    """The assertions on one function in a script."""

    def __init__(self, script: str, function: str) -> None:
        self._function = function
        self._checks = [node.test for node in ast.walk(parse(script)) if isinstance(node, ast.Assert)]
        self._types: dict[int, list[set[type]]] = {}  # by argument and depth
        for call in self._calls(function):
            for position, argument in enumerate(call.args):
                with suppress(ValueError, TypeError):
                    self._note(self._types.setdefault(position, []), [ast.literal_eval(argument)])

    def encode(self, arguments: list[Any]) -> str:
        """Returns JSON with tags for the tuples, sets and complex numbers that the examples have in those places."""
        return json.dumps([_argument(value, self._types.get(at, [])) for at, value in enumerate(arguments)])

    def comparison(self, reference: str) -> str:
        """Returns `Suite.compare`. Order counts unless an example ignores it or the reference takes it from a set."""
        bare = [check.operand if isinstance(check, ast.UnaryOp) else check for check in self._checks]
        if bare and all(_is_call(check, self._function) for check in bare):
            return "truth"
        as_set = any(_is_call(argument, self._function) for call in self._calls("set") for argument in call.args)
        return "set" if as_set or self._lists_a_set(reference) else ""

    def _calls(self, name: str) -> list[ast.Call]:
        return [node for check in self._checks for node in ast.walk(check) if _is_call(node, name)]

    def _lists_a_set(self, reference: str) -> bool:
        functions = [node for node in parse(reference).body if getattr(node, "name", None) == self._function]
        results = [node.value for each in functions for node in ast.walk(each) if isinstance(node, ast.Return)]
        return bool(results) and all(_is_built(result, "list", "tuple", of="set") for result in results)

    def _note(self, types: list[set[type]], level: list[Any], depth: int = 0) -> None:
        if len(types) == depth:
            types.append(set())
        types[depth].update(map(type, level))
        if below := [item for value in level for item in _items(value)]:
            self._note(types, below, depth + 1)


def _items(value: Any) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else [*value] if isinstance(value, list | tuple | set) else []


def _argument(value: Any, types: list[set[type]]) -> Any:
    """A complex number is stored as text, and so are the numbers beside it."""
    if isinstance(value, str) and types and types[0] <= {int, float, complex}:
        with suppress(ValueError):
            return {"$complex": str(complex(value))} if "j" in value else float(value)
    return _tagged(value, types)


def _tagged(value: Any, types: list[set[type]]) -> Any:
    """Where tuples hold tuples down to the examples' last level, so do the levels below it."""
    here = types[0] if types else set()
    is_nested = len(types) == 3 and all(tuple in level for level in types[:2]) and types[1] != {tuple}
    below = types if is_nested else types[1:]
    if isinstance(value, dict):
        return {key: _tagged(item, below) for key, item in value.items()}
    if isinstance(value, list):
        items = [_tagged(item, below) for item in value]
        kind = next((kind for kind in (list, tuple, set) if kind in here), list)
        return items if kind is list else {f"${kind.__name__}": items}
    return value


def _is_call(node: ast.AST | None, *names: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def _is_built(node: ast.expr | None, *kinds: str, of: str | None = None) -> bool:
    """Says whether it is a call such as `list(set(a) - set(b))`, or an operation on such calls."""
    if isinstance(node, ast.BinOp):
        return all(_is_built(side, *kinds, of=of) for side in (node.left, node.right))
    return _is_call(node, *kinds) and (not of or any(_is_built(argument, of) for argument in node.args))
