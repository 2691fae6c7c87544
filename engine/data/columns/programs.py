"""The tests of a programming problem, in MBPP's layout or HumanEval's."""

import ast
import re
from dataclasses import replace
from typing import NamedTuple

from branchwise.engine.data.columns.columns import Cell, find, verbatim
from branchwise.engine.data.readers import Row, structure
from branchwise.engine.errors import InputError
from branchwise.engine.tasks.code.suite import Suite

_CASES = (
    "public_test_cases",
    "private_test_cases",
    "public_tests",
    "private_tests",
    "input_output",
    "test_cases",
    "tests",
)


class Tests(NamedTuple):
    columns: list[str]
    hidden: Suite
    public: Suite | None

    def ask(self, question: str) -> str:
        """Shows the public tests, which also give the function's name."""
        if self.hidden.preamble:
            question = f"Complete this Python function.\n\n```python\n{question}\n```"
        return "\n".join([question, "It must pass:", *self.public.tests]) if self.public else question


def has_tests(row: Row) -> bool:
    """Says whether the row is a programming problem, by what its columns hold and not by their names alone."""
    fields = row.fields
    if {"base_input", "canonical_solution", "entry_point"} <= fields.keys():
        return True
    values = [structure(fields.get(name)) for name in (*_CASES, "test_list", "test")]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return any(map(_is_case, items)) or any(isinstance(item, str) and _asserts(item) for item in items)


def _is_case(item: object) -> bool:
    return isinstance(item, dict) and ({"input", "output"} <= item.keys() or {"inputs", "outputs"} <= item.keys())


def _asserts(test: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(test.strip()))) if "assert" in test else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, ast.Call) for node in nodes)


def read_tests(row: Row, column: str | None, public_count: int) -> Tests:
    """A column of public tests takes the place of the first `public_count` tests."""
    cells = {role: find(row, role, None, _statements) for role in ("public_tests", "test_setup", "entry_point")}
    cells["tests"] = find(row, "tests", column, _statements)
    public, setup, entry_point, tests = (cell.value if cell else list[str]() for cell in cells.values())
    if not tests:
        raise InputError(
            f"{row.where} has no tests: looked for {column or 'test_list, tests or test'}, and found "
            f"{', '.join(row.original):.300}. Add some, or name their column with data.columns.answer=NAME."
        )
    suite = Suite(tests, "\n".join(setup))
    if entry_point and "def check(" in tests[0]:
        preamble = verbatim(row, Cell("prompt", row.fields.get("prompt")))
        suite = replace(suite, tests=[f"{tests[0]}\ncheck({entry_point[0]})"], preamble=preamble)
    elif not public:
        public, suite = tests[:public_count], replace(suite, tests=tests[public_count:])
        if not suite.tests:
            raise InputError(f"{row.where} has no test left to hide. Add one, or lower task.public_tests.")
    for test in (*public, *suite.tests):
        _require_check(row, test)
    return Tests(
        [cell.name for cell in cells.values() if cell], suite, replace(suite, tests=public) if public else None
    )


def _statements(row: Row, cell: Cell) -> list[str]:
    """Lines that are each an assertion are separate tests. Any other script is one."""
    value = structure(cell.value)
    if isinstance(value, list):
        return [test for item in value if (test := verbatim(row, Cell(cell.name, item))).strip()]
    script = verbatim(row, cell).replace("\r\n", "\n").strip()
    lines = [line for line in script.split("\n") if line.strip()]
    return lines if all(line.startswith("assert") for line in lines) else [script]


def _require_check(row: Row, test: str) -> None:
    """Refuses a test that no program could pass, or that every program would."""
    try:
        statements = ast.parse(test).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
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
