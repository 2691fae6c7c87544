"""Finds a response's final answer, and says whether two answers are the same."""

from branchwise.engine.tasks.math.equivalence import equivalent, is_correct
from branchwise.engine.tasks.math.extraction import final_answer

__all__ = ["equivalent", "final_answer", "is_correct"]
