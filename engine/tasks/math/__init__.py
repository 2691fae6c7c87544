"""The default task: a final answer that is a number, mathematics, an option or a few words."""

from dataclasses import dataclass

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.math.equivalence import equivalent, is_correct
from branchwise.engine.tasks.math.extraction import final_answer
from branchwise.engine.tasks.task import Task

__all__ = ["Math", "equivalent", "final_answer", "is_correct"]


@dataclass(frozen=True)
class Math(Task):
    def extract(self, response: str) -> str | None:
        return final_answer(response)

    def same(self, first: str, second: str) -> bool:
        return equivalent(first, second)

    def is_correct(self, problem: Problem, response: str) -> bool:
        return is_correct(problem.answer, response)
