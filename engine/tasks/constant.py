"""What always giving the commonest gold answer would score: the bar that a model must clear to be of any use."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.task import Task


def constant_outcomes(problems: Sequence[Problem], task: Task) -> list[bool]:
    """Says for each problem whether the commonest gold answer is right. It may block, as `Task.same` does."""
    golds = [[] if isinstance(task, Code) else [gold for gold in each.answers if gold.strip()] for each in problems]
    counts = Counter(spelling for own in golds for spelling in dict.fromkeys(map(_folded, own)))
    commonest = max(counts, key=counts.__getitem__, default=None)
    answer = next((gold for own in golds for gold in own if _folded(gold) == commonest), "")
    matches = cache(lambda gold: task.same(gold, answer))
    return [any(map(matches, own)) for own in golds]


def constant_accuracy(problems: Sequence[Problem], task: Task) -> float:
    """Returns 0 where there are no answers to give, but tests or a grader."""
    return sum(constant_outcomes(problems, task)) / len(problems)


def _folded(gold: str) -> str:
    return " ".join(gold.split()).casefold()
