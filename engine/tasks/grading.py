"""Grades responses by a task, which may be the user's own or have the user's grader in it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from branchwise.engine.concurrency import run_sync
from branchwise.engine.errors import PluginError, blaming, naming_problem
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.task import Cue, Task
from branchwise.engine.tasks.thought import without_thought

Grader = Callable[[Problem, str], bool | Awaitable[bool]]  # whether a finished response is right


@dataclass(frozen=True)
class UsersCode(Task):
    """Wraps a task that is graded by code of the user's."""

    task: Task

    def is_correct(self, problem: Problem, response: str) -> bool:
        return run_sync(self.grade(problem, response))


class OwnTask(UsersCode):
    """A task of the user's, whose faults become one message."""

    @property
    def is_cued(self) -> bool:
        return self.task.is_cued

    def given(self, question: str) -> Task:
        with blaming("task"):
            return OwnTask(self.task.given(question))

    def cue(self, response: str) -> Cue | None:
        with blaming("task"):
            return self.task.cue(response)

    def is_open(self, answers: Sequence[str | None]) -> bool:
        with blaming("task"):
            return self.task.is_open(answers)

    def extract(self, response: str) -> str | None:
        with blaming("task"):
            answer = self.task.extract(response)
        if not isinstance(answer, str | None):
            raise PluginError("task", f"extract must return text or None, not {answer!r:.80}.")
        return answer

    def same(self, first: str, second: str) -> bool:
        with blaming("task"):
            return bool(self.task.same(first, second))

    async def grade(self, problem: Problem, response: str) -> bool:
        with blaming("task"):
            return await _verdict("task", await self.task.grade(problem, response))

    def check(self) -> None:
        with blaming("task"):
            self.task.check()


@dataclass(frozen=True)
class WithGrader(UsersCode):
    """If `all_vote`, a response in which the task finds no answer is its own answer.

    It has no cue, since the grader must get the response that a user would.
    """

    grader: Grader
    all_vote: bool = False

    def given(self, question: str) -> Task:
        return replace(self, task=self.task.given(question))

    def extract(self, response: str) -> str | None:
        answer = self.task.extract(response)
        return without_thought(response).strip() if answer is None and self.all_vote else answer

    def same(self, first: str, second: str) -> bool:
        return first == second if self.all_vote else self.task.same(first, second)

    async def grade(self, problem: Problem, response: str) -> bool:
        with blaming("grader"):
            return await _verdict("grader", await asyncio.to_thread(self.grader, problem, response))


def base_task(task: Task) -> Task:
    return base_task(task.task) if isinstance(task, UsersCode) else task


async def grade(task: Task, problem: Problem, responses: Iterable[str]) -> dict[str, bool]:
    """Returns a verdict for each distinct response."""
    with naming_problem(problem.id):
        return {response: await task.grade(problem, response) for response in dict.fromkeys(responses)}


async def _verdict(culprit: str, given: Any) -> bool:
    verdict = await given if inspect.isawaitable(given) else given
    if verdict not in (True, False):
        raise PluginError(culprit, f"It gave {verdict!r:.80}. Make it return True or False.")
    return bool(verdict)
