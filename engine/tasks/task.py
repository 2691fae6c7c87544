"""What search, evaluation, labelling and serving need to know about answers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.thought import without_thought


class Cue(NamedTuple):
    """Words that make the generator state its answer, when they are appended to its reply."""

    text: str = "The answer is"
    choices: tuple[str, ...] = ()  # all that may follow, if any are given


class Task(ABC):
    """`same` and `is_correct` are called on worker threads, several at a time, so they may block."""

    @property
    def is_cued(self) -> bool:
        """Whether solutions get its `cue` where the prompt does not say."""
        return True

    def given(self, question: str) -> "Task":
        """Returns the task that reads and compares the answers to one question."""
        return self

    def cue(self, response: str) -> Cue | None:
        """Returns what to append to a finished response that does not state its answer, or None to leave it."""
        return None

    def is_open(self, answers: Sequence[str | None]) -> bool:
        """Says whether the answers so far show that the question has no short answer, so that no vote can settle it."""
        return False

    def extract(self, response: str) -> str | None:
        """Returns the answer that a finished response gives, or None if it gives none and so has no vote."""
        return without_thought(response).strip() or None

    def same(self, first: str, second: str) -> bool:
        """Says whether two extracted answers count together in the vote."""
        return first == second

    @abstractmethod
    def is_correct(self, problem: Problem, response: str) -> bool:
        """Grades a finished response."""

    async def grade(self, problem: Problem, response: str) -> bool:
        """`is_correct`, for an event loop."""
        return await asyncio.to_thread(self.is_correct, problem, response)

    def check(self) -> None:  # noqa: B027
        """Raises `InputError` if it could not grade on this machine."""
