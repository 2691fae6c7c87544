"""Puts a program to its tests, and tells its faults from those of tests that cannot run."""

import ast
import json
import math
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from branchwise.engine.errors import InputError
from branchwise.engine.tasks.code.extraction import find_program
from branchwise.engine.tasks.code.harness.values import TOLERANCE, is_close
from branchwise.engine.tasks.code.sandbox import Run, Sandbox
from branchwise.engine.tasks.code.suite import Suite
from branchwise.engine.tasks.code.syntax import imports_in, names_in, parse

# The data's own solution is measured under so many times the limits, and a program gets so many times what it used.
_MEASURING_TIME, _MEASURING_MEMORY = 30, 8
_TIME_MARGIN, _MEMORY_MARGIN = 4, 2
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")


class _Needs(NamedTuple):
    """What the tests take from outside."""

    called: frozenset[str]
    modules: frozenset[str]
    imports: tuple[str, ...]  # the statements that must succeed


def verdicts(sandbox: Sandbox, tests: str, response: str) -> Iterator[bool]:
    """Yields one for each test, and runs a case only when its verdict is asked for. `tests` is a suite as JSON."""
    suite, needs = Suite.loads(tests), _needs(tests)
    _require_imports(sandbox, needs.imports, needs.modules)
    if (program := find_program(response, needs.called, suite.is_for_script)) is None:
        yield from [False] * len(suite)
    elif suite.cases:
        yield from (_passes_case(sandbox, suite, program, *case) for case in suite.cases)
    else:
        run = _run(sandbox, suite, program, needs.modules)
        if run.needs_more and (alone := _run(sandbox, suite, "", needs.modules)).needs_more:
            _refuse_unless_for_program(alone)
        yield from (at < run.passed for at in range(len(suite)))


@lru_cache(maxsize=16)
def with_room_for(sandbox: Sandbox, tests: str, solution: str) -> Sandbox:
    """Returns limits under which the data's own solution passes with a margin: as a rule, the same ones."""
    suite, needs = Suite.loads(tests), _needs(tests)
    wide = replace(sandbox, seconds=sandbox.seconds * _MEASURING_TIME, memory_mb=sandbox.memory_mb * _MEASURING_MEMORY)
    run = _run(wide, suite, solution, needs.modules)
    if run.passed == len(suite):
        seconds, memory_mb = math.ceil(run.seconds * _TIME_MARGIN), math.ceil(run.memory_mb * _MEMORY_MARGIN)
        return replace(sandbox, seconds=max(sandbox.seconds, seconds), memory_mb=max(sandbox.memory_mb, memory_mb))
    if suite.reference:
        cause = run.error or "it is over the limits, which task.seconds and task.memory_mb set"
        raise InputError(f"The tests cannot run, since the reference solution fails on its own inputs: {cause}.")
    return sandbox


@lru_cache(maxsize=16)
def _needs(tests: str) -> _Needs:
    suite = Suite.loads(tests)
    called, modules, imports = {suite.function, "Solution"} if suite.function else set(), set[str](), dict[str, None]()
    for source in (suite.setup, *suite.tests):
        try:
            called |= names_in(source).needed
        except SyntaxError as error:
            raise InputError(f"The test {source!r:.60} is not Python: {error}.") from None
    for source in (suite.preamble, suite.reference, suite.setup, *suite.tests):
        with suppress(SyntaxError):  # a preamble may end in the middle of a function
            for statement, optional in imports_in(parse(source)) if "import" in source else ():
                names = [alias.name for alias in statement.names]
                paths = [statement.module or ""] if isinstance(statement, ast.ImportFrom) else names
                if paths == ["solution"]:  # the program itself
                    called.update(names)
                    continue
                modules.update(path.partition(".")[0] for path in paths)
                imports |= {} if optional else {ast.unparse(statement): None}
    return _Needs(frozenset(called), frozenset(modules), tuple(imports))


@lru_cache(maxsize=1024)
def _require_imports(sandbox: Sandbox, imports: tuple[str, ...], modules: frozenset[str]) -> None:
    if imports and (run := _run(sandbox, Suite(list(imports)), "", modules)).passed < len(imports):
        raise InputError(
            f"The tests cannot run, since their imports fail in the sandbox: {run.error or 'over its limits'}. "
            "Install what is missing beside Branchwise, or raise task.memory_mb or task.seconds."
        )


def _refuse_unless_for_program(run: Run) -> None:
    if "'solution'" not in run.error:
        raise InputError(
            f"The tests cannot run, whatever the program: {run.error}. The sandbox has no network or files of yours."
        )


def _run(sandbox: Sandbox, suite: Suite, program: str, modules: frozenset[str]) -> Run:
    return sandbox.run(vars(suite) | {"mode": "tests", "programs": _forms(suite, program)}, modules)


def _forms(suite: Suite, program: str) -> list[str]:
    """After a signature, a reply may be only the body, with all, some or none of its indentation."""
    bodies = [program, f"    {program}", textwrap.indent(program, "    ")] if suite.preamble else []
    return [*(f"{suite.preamble}\n{body}" for body in bodies), program]


def _passes_case(sandbox: Sandbox, suite: Suite, program: str, given: str, expected: str) -> bool:
    """The expected output never enters the sandbox."""
    mode = "call" if suite.function else "script"
    job = {"mode": mode, "function": suite.function, "programs": _forms(suite, program)}
    if not (run := sandbox.run(job, stdin=given)).succeeded:
        return False
    if not suite.function:
        return _same_output(run.output, expected)
    try:
        result, wanted = json.loads(run.output), json.loads(expected)
        return is_close(result, wanted) or (suite.compare == "unwrapped" and is_close([result], wanted))
    except (ValueError, RecursionError):
        return False


def _same_output(printed: str, expected: str) -> bool:
    """Compares the words of each line, as judges do."""
    got, wanted = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    if list(map(len, got)) != list(map(len, wanted)):
        return False
    return got == wanted or all(map(_same_word, printed.split(), expected.split()))


def _same_word(word: str, expected: str) -> bool:
    if word != expected and _DECIMAL.fullmatch(expected):
        with suppress(ValueError):
            return math.isclose(float(word), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return word == expected
