"""A final answer that is a number, mathematics, an option or a few words."""

from dataclasses import dataclass, field, replace
from typing import Self

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.marks import marks, reply_of
from branchwise.engine.tasks.math.equivalence import equivalent, is_correct
from branchwise.engine.tasks.math.extraction import final_answer, is_bare, stated_answer
from branchwise.engine.tasks.task import Cue, Task

__all__ = ["Math", "equivalent", "final_answer", "is_correct"]


@dataclass(frozen=True)
class Math(Task):
    question: str = field(default="", repr=False, kw_only=True)  # set by `given`

    def given(self, question: str) -> Self:
        return replace(self, question=question)

    def cue(self, response: str) -> Cue | None:
        reply = reply_of(response)
        return None if is_bare(reply) or stated_answer(marks(reply), self.question) else Cue()

    def extract(self, response: str) -> str | None:
        return final_answer(response, self.question)

    def same(self, first: str, second: str) -> bool:
        return equivalent(first, second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        return any(is_correct(gold, response, problem.question) for gold in problem.answers)
