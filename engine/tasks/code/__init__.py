"""Python programs, graded by their tests."""

import re
import textwrap
from dataclasses import dataclass

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.code.sandbox import Sandbox
from branchwise.engine.tasks.code.suite import Suite
from branchwise.engine.tasks.fences import fenced_blocks
from branchwise.engine.tasks.task import Task
from branchwise.engine.tasks.thought import without_thought

_PYTHON = ("", "python", "python3", "py")
_DEFINES = re.compile(r"^(?:(?:async )?def (?!test_)|class (?!Test)|\w+ ?= ?lambda\b)", re.MULTILINE)
_PREPARES = re.compile(r"^(?:import |from |\w+ ?= )", re.MULTILINE)
_STARTS_AS_CODE = re.compile(r"\n*(?:[ \t]|def |class |import |from |return\b)")


@dataclass(frozen=True)
class Code(Task):
    """`conf/task/code.yaml` says what each field means."""

    public_tests: int = 1
    seconds: int = 10
    memory_mb: int = 1024
    site_packages: bool = False
    unsafe_no_sandbox: bool = False

    def __post_init__(self) -> None:
        require_positive("task", seconds=self.seconds, memory_mb=self.memory_mb)
        if self.public_tests < 0:
            raise InputError(f"task.public_tests must be 0 or more, not {self.public_tests}.")

    def extract(self, response: str) -> str | None:
        """Joins the blocks up to the last that defines something, and so leaves out those that show how to call it."""
        reply = without_thought(response)
        if reply.count("```") == 1 and _STARTS_AS_CODE.match(reply):  # it closes a fence that the prompt opened
            reply = f"```\n{reply}"
        blocks = [block.text for block in fenced_blocks(reply) if block.language in _PYTHON]
        last = max((at for at, block in enumerate(blocks) if _DEFINES.search(block)), default=0)
        earlier = [block for block in blocks[:last] if _DEFINES.search(block) or _PREPARES.match(block)]
        program = "\n".join([*earlier, blocks[last]]) if blocks else reply
        return program.strip("\r\n").rstrip() or None

    def same(self, first: str, second: str) -> bool:
        return _lines(first) == _lines(second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        return self.passed_share(Suite.loads(problem.answer), response) == 1

    def check(self) -> None:
        self._sandbox.check()

    def passed_share(self, suite: Suite, response: str) -> float:
        if (program := self.extract(response)) is None:
            return 0.0
        # After a signature, a reply may be only the body, with all, some or none of its indentation.
        forms = [program, f"    {program}", textwrap.indent(program, "    ")] if suite.preamble else [program]
        return self._sandbox.run([*(f"{suite.preamble}\n{form}" for form in forms), program], suite) / len(suite.tests)

    @property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self.seconds, self.memory_mb, self.site_packages, isolated=not self.unsafe_no_sandbox)


def _lines(program: str) -> list[str]:
    return [line.rstrip() for line in program.splitlines() if line.strip()]
