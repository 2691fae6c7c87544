"""Fails a test that is handed a wildcard: a value that equals everything, alone or inside another."""

import ast
import gc
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace, WrapperDescriptorType
from typing import Any

_FILE, _GUARD = "tests.py", "__no_wildcard__"
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# No honest value equals both of a pair. There is one for each type, since a wildcard may match its own type only.
_DECOYS: list[tuple[Any, Any]] = [
    (object(), object()),
    (10**30, 10**30 + 1),
    (12345.678, -98765.4321),
    ("decoy", "another"),
    ([], [object()]),
    ((), (object(),)),
    ({}, {0: object()}),
    (set(), {object()}),
]


def run_guarded(test: str, names: dict[str, Any]) -> None:
    """Runs a test with a guard around each call's result and around each side of `==` and `!=`."""
    tree = ast.parse(test)
    for node in (nodes := list(ast.walk(tree))):
        if isinstance(node, ast.Call):
            guarded = _guard(ast.copy_location(ast.Call(node.func, node.args, node.keywords), node))
            node.func, node.args, node.keywords = guarded.func, guarded.args, []
        elif isinstance(node, ast.Compare) and any(isinstance(each, ast.Eq | ast.NotEq) for each in node.ops):
            sides = [node.left, *node.comparators]
            sides = [side if isinstance(side, ast.Call) else _guard(side) for side in sides]
            node.left, node.comparators = sides[0], sides[1:]
    uses_any = any(getattr(node, "id", getattr(node, "attr", "")) == "ANY" for node in nodes)
    names[_GUARD] = lambda value: refuse_wildcards(value, uses_any)
    exec(compile(tree, _FILE, "exec"), names)


def refuse_wildcards(value: Any, allow_mock: bool = False) -> Any:
    """Returns the value. A wildcard that the tests define, to leave a part of a result open, is allowed."""
    allowed = sys.modules["unittest.mock"].ANY if allow_mock and "unittest.mock" in sys.modules else None
    waiting, seen = [value], {id(allowed): allowed}
    while waiting:
        if type(item := waiting.pop()) in _SCALARS or id(item) in seen:
            continue
        equality = type(item).__eq__
        is_custom = not (isinstance(equality, WrapperDescriptorType) and equality.__name__ == "__eq__")
        if is_custom and not _is_the_tests(equality) and any(_equals_both(item, *pair) for pair in _DECOYS):
            raise AssertionError(f"a {type(item).__name__} equals everything")
        if not _SCALARS.issuperset(map(type, _parts(item, is_custom))):
            seen[id(item)] = item
            waiting.extend(_parts(item, is_custom))
    return value


def _guard(value: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(ast.copy_location(ast.Name(_GUARD, ast.Load()), value), [value], []), value)


def _is_the_tests(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_filename == _FILE


def _equals_both(value: Any, first: Any, second: Any) -> bool:
    with suppress(Exception):  # many an honest `__eq__` expects its own class
        return bool(value == first) and bool(value == second)
    return False


def _parts(value: Any, is_custom: bool) -> Iterable[Any]:
    """Returns what comparing the value may compare in turn."""
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    return gc.get_referents(value) if is_custom or isinstance(value, SimpleNamespace) else ()
