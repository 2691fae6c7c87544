"""The tests of a programming problem: statements, cases of input and output, or inputs with a reference solution."""

import ast
import builtins
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from branchwise.engine.data.columns.cases import as_call, as_streams, holds_cases, read_cases
from branchwise.engine.data.columns.columns import Cell, find, verbatim
from branchwise.engine.data.columns.examples import Examples
from branchwise.engine.data.readers import Row, field_name, structure
from branchwise.engine.errors import InputError
from branchwise.engine.tasks.code.suite import Suite
from branchwise.engine.tasks.code.syntax import names_in, parse

_STATEMENTS = ("test_list", "tests", "test")
_SETUP = ("test_imports", "test_setup_code")
_PUBLIC_CASES = ("public_test_cases", "public_tests")
_HIDDEN_CASES = ("private_test_cases", "private_tests", "generated_tests", "input_output", "test_cases", "tests")
_INPUTS = ("base_input", "plus_input")

# Starter code from LeetCode uses these names with no import.
_LEETCODE = """from typing import *
from math import *
from collections import *
from heapq import *
from bisect import *
from itertools import *
from functools import *
from builtins import *
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
"""
_MAX_SHOWN_CHARACTERS = 1000  # of a public case


class Tests(NamedTuple):
    columns: list[str]
    hidden: Suite
    public: Suite | None
    starter: str = ""

    def ask(self, question: str) -> str:
        """Adds what the model must know to pass: how its program is run, and the public tests."""
        if self.hidden.cases:
            return self._ask_with_cases(question)
        if self.hidden.preamble:
            question = f"Complete this Python function.\n\n```python\n{question}\n```"
        if self.public and not self.hidden.inputs:  # those were taken from the question
            return "\n".join([question, "It must pass:", *self.public.tests])
        unnamed = [name for name in _required_names(self.hidden) if name not in question]
        return f"{question}\nIt must define {', '.join(unnamed)}." if unnamed else question

    def _ask_with_cases(self, question: str) -> str:
        parts, name = [question], self.hidden.function
        if self.starter:
            parts.append(f"Complete this code.\n\n```python\n{self.starter}\n```")
        elif name:
            parts.append(f"It must define {name}.")
        if not name:
            parts.append("Read standard input, and print to standard output.")
        for given, expected in ((a.strip(), b.strip()) for a, b in (self.public.cases if self.public else [])):
            if len(given + expected) <= _MAX_SHOWN_CHARACTERS and not (given in question and expected in question):
                parts.append(f"{'Arguments' if name else 'Input'}:\n{given}\nOutput:\n{expected}")
        return "\n\n".join(parts)


def has_tests(row: Row) -> bool:
    """Says whether the row is a programming problem, by what its columns hold and not by their names alone."""
    if _has_reference(row) or _has_cases(row, _HIDDEN_CASES):
        return True
    return any(_asserts(test) for name in _STATEMENTS for test in _statements(row, Cell(name, row.fields.get(name))))


def read_tests(row: Row, column: str | None, public_count: int) -> Tests:
    """A column of public tests takes the place of the first `public_count` tests."""
    if _has_reference(row) and (not column or field_name(column) in _INPUTS):
        return _read_inputs(row, (field_name(column),) if column else _INPUTS, public_count)
    if _has_cases(row, hidden := (column,) if column else _HIDDEN_CASES):
        return _read_cases(row, hidden, public_count)
    return _read_statements(row, column, public_count)


def _has_reference(row: Row) -> bool:
    return {"canonical_solution", "entry_point"} <= row.fields.keys() and any(name in row.fields for name in _INPUTS)


def _has_cases(row: Row, hidden: tuple[str, ...]) -> bool:
    return any(holds_cases(cell.value) for cell in _cells(row, *_PUBLIC_CASES, *hidden))


def _read_statements(row: Row, column: str | None, public_count: int) -> Tests:
    """Reads MBPP's layout, HumanEval's, and one script. Beside a script, `test_list` only gives the public tests."""
    listed, script = (_cells(row, name, read=_statements) for name in ("test_list", "test"))
    beside = listed if script and listed and script[0].value != listed[0].value and not column else []
    found = find(row, "tests", "test" if beside else column, _statements)
    if not (found and found.value):
        raise InputError(
            f"{row.where} has no tests: looked for {column or 'test_list, tests, test, input_output and the like'}, "
            f"and found {', '.join(row.original):.300}. Add some, or name their column with data.columns.answer=NAME."
        )
    named, setup = _cells(row, "public_tests", read=_statements), _cells(row, *_SETUP, read=_statements)
    public = named[0].value if named else beside[0].value[:public_count] if beside else []
    tests, entry_point = found.value, _text(row, "entry_point").strip()
    suite = Suite(tests, "\n".join(line for cell in setup for line in cell.value))
    if entry_point and "def check(" in tests[0]:
        suite = replace(suite, tests=[f"{tests[0]}\ncheck({entry_point})"], preamble=_text(row, "prompt"))
    elif not (named or beside or (len(tests) == 1 and "\n" in tests[0])):
        public, suite = tests[:public_count], replace(suite, tests=tests[public_count:])
        if not suite:
            raise InputError(f"{row.where} has no test left to hide. Add one, or lower task.public_tests.")
    for test in (*public, *suite.tests):
        _require_check(row, test)
    columns = [cell.name for cell in (*named, *beside, *setup, *_cells(row, "entry_point"), found)]
    return Tests(columns, suite, replace(suite, tests=public) if public else None)


def _read_cases(row: Row, hidden: tuple[str, ...], public_count: int) -> Tests:
    """Reads LiveCodeBench's layout, APPS's and CodeContests'. As there, a program must pass the public cases too."""
    shown, kept = _cells(row, *_PUBLIC_CASES, read=read_cases), _cells(row, *hidden, read=read_cases)
    given = [case for cell in {cell.name: cell for cell in (*shown, *kept)}.values() for case in cell.value]
    if not given:
        raise InputError(f"{row.where} has no test cases. Add some, or remove the row.")
    in_cases, in_metadata = _part(row, "input_output", "fn_name"), _part(row, "metadata", "func_name")
    suite = Suite(cases=[as_streams(case) for case in given])
    if function := in_cases or in_metadata:
        cases, compare = [as_call(row, case) for case in given], "unwrapped" if in_cases else ""
        suite = Suite(preamble=_LEETCODE, cases=cases, function=_identifier(row, function), compare=compare)
    count = sum(len(cell.value) for cell in shown) or min(public_count, len(given) - 1)
    columns = [cell.name for cell in (*shown, *kept, *_cells(row, "starter_code"))]
    public = replace(suite, cases=suite.cases[:count]) if count else None
    return Tests(columns, suite, public, _text(row, "starter_code").strip())


def _read_inputs(row: Row, names: tuple[str, ...], public_count: int) -> Tests:
    """Reads EvalPlus's layout. The prompt is a signature that the solution completes, or a description."""
    cells, function = _cells(row, *names, read=_arguments), _identifier(row, _text(row, "entry_point").strip())
    prompt, solution = _text(row, "prompt"), _text(row, "canonical_solution")
    if not (cells and solution.strip()):
        raise InputError(f"{row.where} needs both {' or '.join(names)} and a canonical_solution. Fill them in.")
    preamble = prompt if re.search(rf"^def {function}\b", prompt, re.MULTILINE) else ""
    reference, script = f"{preamble}\n{solution}", _text(row, "assertion")
    shown = [] if preamble else [line for line in prompt.splitlines() if line.startswith("assert") and _asserts(line)]
    try:
        examples = Examples("\n".join([script, *shown]), function)
        inputs = [examples.encode(arguments) for cell in cells for arguments in cell.value]
        tolerance, compare = float(_text(row, "atol") or 0), examples.comparison(reference)
        if function not in names_in(reference).defined:
            raise ValueError(f"canonical_solution does not define {function}")
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{row.where}: cannot read its canonical_solution, assertion and atol: {error}.") from None
    suite = Suite([], "", preamble, [], function, inputs, reference, tolerance, compare)
    setup = "\n".join(line for line in script.splitlines() if line.startswith(("import ", "from ")))
    used = [name for name in ("entry_point", "canonical_solution", "assertion", "atol") if name in row.fields]
    public = Suite(shown[:public_count], setup)
    return Tests([*(cell.name for cell in cells), *used], suite, public or None)


def _cells(row: Row, *names: str, read: Any = lambda row, cell: cell.value) -> list[Cell]:
    """Returns those of the columns that hold something."""
    return [cell for name in names if (cell := find(row, "tests", name, read)) and cell.value]


def _text(row: Row, name: str) -> str:
    return verbatim(row, Cell(name, row.fields.get(name)))


def _part(row: Row, name: str, key: str) -> Any:
    return value.get(key) if isinstance(value := structure(row.fields.get(name)), dict) else None


def _identifier(row: Row, name: Any) -> str:
    if not (isinstance(name, str) and name.isidentifier()):
        raise InputError(f"{row.where}: {name!r:.60} is not the name of a function.")
    return name


def _arguments(row: Row, cell: Cell) -> list[list[Any]]:
    calls = structure(cell.value) or []
    if not (isinstance(calls, list) and all(isinstance(call, list) for call in calls)):
        raise InputError(
            f"{row.where}: {cell.name} must list each call's arguments, as in [[1, 2], [3, 4]], not {calls!r:.60}."
        )
    return calls


def _statements(row: Row, cell: Cell) -> list[str]:
    """Lines that are each an assertion are separate tests. Any other script is one."""
    value = structure(cell.value)
    if isinstance(value, list):
        return [test for item in value if (test := verbatim(row, Cell(cell.name, item))).strip()]
    script = verbatim(row, cell).replace("\r\n", "\n").strip()
    lines = [line for line in script.split("\n") if line.strip()]
    return lines if all(line.startswith("assert") for line in lines) else [script]


def _asserts(test: str) -> bool:
    with suppress(SyntaxError):
        words = "assert" in test or "raise " in test
        return words and any(isinstance(node, ast.Call) for node in ast.walk(parse(test.strip())))
    return False


def _required_names(suite: Suite) -> list[str]:
    """Returns the names that a script of tests takes from the program."""
    if suite.function or suite.preamble or len(suite.tests) != 1 or "import *" in suite.setup + suite.tests[0]:
        return [suite.function] * bool(suite.function)
    with suppress(SyntaxError):
        return sorted(names_in(f"{suite.setup}\n{suite.tests[0]}").needed - set(dir(builtins)))
    return []


def _require_check(row: Row, test: str) -> None:
    """Refuses a test that no program could pass, or that every program would."""
    try:
        statements = parse(test).body
    except SyntaxError as error:
        raise InputError(f"{row.where}: the test {test!r:.60} is not Python: {error}.") from None
    defined = [each.name for each in statements if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    unused = [name for name in defined if re.match("(?i)test", name) and len(re.findall(rf"\b{name}\b", test)) == 1]
    if unused or "__main__" in test:
        raise InputError(
            f"{row.where}: the test {test!r:.60} needs a test runner. Write asserts, or call each function."
        )
    inert = ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign
    if all(
        isinstance(each, inert) or (isinstance(each, ast.Expr) and not isinstance(each.value, ast.Call))
        for each in statements
    ):
        raise InputError(f"{row.where}: the test {test!r:.60} checks nothing. Write it as an assert, or call it.")
