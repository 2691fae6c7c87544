"""Python programs, graded by their tests."""

from dataclasses import dataclass
from statistics import fmean

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.code.extraction import find_program
from branchwise.engine.tasks.code.sandbox import Sandbox
from branchwise.engine.tasks.code.suite import Suite
from branchwise.engine.tasks.code.testing import verdicts, with_room_for
from branchwise.engine.tasks.task import Task

SOLUTION_COLUMNS = ("canonical_solution", "code")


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
        return find_program(response)

    def same(self, first: str, second: str) -> bool:
        return _lines(first) == _lines(second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        """A program that fails is tried again with wider limits, if the data's own solution comes near them."""
        if all(verdicts(self._sandbox, problem.answer, response)):
            return True
        suite = Suite.loads(problem.answer)
        solution = suite.reference or next(filter(None, map(problem.row.get, SOLUTION_COLUMNS)), None)
        if suite.cases or not isinstance(solution, str):
            return False
        wider = with_room_for(self._sandbox, problem.answer, solution)
        return wider != self._sandbox and all(verdicts(wider, problem.answer, response))

    def check(self) -> None:
        if self.passed_share(Suite(["assert True"]), "pass") != 1:
            raise InputError("An empty program fails in the sandbox. Raise task.memory_mb or task.seconds.")

    def passed_share(self, suite: Suite, response: str) -> float:
        return fmean(verdicts(self._sandbox, suite.dumps(), response))

    @property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self.seconds, self.memory_mb, self.site_packages, isolated=not self.unsafe_no_sandbox)


def _lines(program: str) -> list[str]:
    return [line.rstrip() for line in program.splitlines() if line.strip()]
