"""What search, evaluation, labelling and serving need to know about answers."""

import asyncio
from abc import ABC, abstractmethod

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.thought import without_thought


class Task(ABC):
    """`same` and `is_correct` are called on worker threads, several at a time, so they may block."""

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
