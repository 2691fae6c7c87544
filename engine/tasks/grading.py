"""Grades responses by a task, in which a user's own grader may have the last word."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.task import Task

Grader = Callable[[Problem, str], bool]  # whether a finished response is right


@dataclass(frozen=True)
class WithGrader(Task):
    task: Task
    grader: Grader

    def extract(self, response: str) -> str | None:
        return self.task.extract(response)

    def same(self, first: str, second: str) -> bool:
        return self.task.same(first, second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        return self.grader(problem, response)

    async def grade(self, problem: Problem, response: str) -> bool:
        """Stays on the loop's thread, since a grader may keep state, or use signals as math-verify does."""
        return self.grader(problem, response)


async def grade(task: Task, problem: Problem, responses: Iterable[str]) -> dict[str, bool]:
    """Returns a verdict for each distinct response."""
    try:
        verdicts = {response: await task.grade(problem, response) for response in dict.fromkeys(responses)}
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"The grader failed on problem {problem.id}: {first_line(error)}") from error
    if odd := [verdict for verdict in verdicts.values() if verdict not in (True, False)]:
        raise InputError(f"The grader gave {odd[0]!r:.80} on problem {problem.id}. Make it return True or False.")
    return {response: bool(verdict) for response, verdict in verdicts.items()}
