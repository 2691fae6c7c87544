"""Divides problems so that all the variants of a question fall on one side."""

from collections import Counter
from collections.abc import Iterable
from hashlib import blake2b

from branchwise.engine.problem import Problem, family


def is_held_out(question: str, fraction: float) -> bool:
    """Depends on the question alone, so a file can grow or be reordered without any problem changing sides."""
    return int(family(question), 16) < fraction * 2**64


def side(problems: Iterable[Problem], held_out: bool, fraction: float) -> list[Problem]:
    """One side, shuffled, with one problem of every family before a second of any: so its start is a fair sample."""
    chosen = [problem for problem in problems if is_held_out(problem.question, fraction) == held_out]
    chosen.sort(key=lambda problem: blake2b(problem.question.encode()).digest())
    seen: Counter[str] = Counter()

    def turn(problem: Problem) -> int:
        key = family(problem.question)
        seen[key] += 1
        return seen[key]

    return sorted(chosen, key=turn)
