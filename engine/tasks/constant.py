"""What answering without reading the question would score: the bar that a model must clear to be of any use."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from statistics import fmean

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import UsersCode, base_task
from branchwise.engine.tasks.task import Task


def constant_outcomes(problems: Sequence[Problem], task: Task) -> list[bool]:
    """Says for each problem whether the commonest gold answer is right. It may block, as `Task.same` does."""
    golds = _golds(problems, task)
    counts = Counter(gold for own in golds for gold in own)
    spellings = Counter(spelling for own in golds for spelling in set(map(_folded, own)))
    answer = max(counts, key=lambda gold: (spellings[_folded(gold)], counts[gold]), default="")

    @cache
    def matches(gold: str) -> bool:
        """The user's own `same` was written for what their `extract` returns, and not for gold answers."""
        return _folded(gold) == _folded(answer) if isinstance(task, UsersCode) else task.same(gold, answer)

    return [any(map(matches, own)) for own in golds]


def constant_accuracy(problems: Sequence[Problem], task: Task) -> float:
    """Returns 0 where there are no answers to give, but tests or a grader."""
    return fmean(constant_outcomes(problems, task))


def guessing_pass_at(ks: Sequence[int], problems: Sequence[Problem], task: Task) -> list[float]:
    """Returns pass@k for a model whose every guess is the gold answer of another problem, drawn at random."""
    golds = [list(dict.fromkeys(map(_folded, own))) for own in _golds(problems, task)]
    counts, others = Counter(own[0] for own in golds if own), max(1, len(golds) - 1)
    chances = [(sum(counts[gold] for gold in own) - 1) / others if own else 0 for own in golds]
    return [fmean(1 - (1 - chance) ** k for chance in chances) for k in ks]


def _golds(problems: Sequence[Problem], task: Task) -> list[list[str]]:
    """Tests are no answer, nor is a placeholder that the user's own grading never reads."""
    base = base_task(task)
    unread = isinstance(base, Code) or (base is not task and len({problem.answers for problem in problems}) == 1)
    return [[] if unread else [gold for gold in problem.answers if gold.strip()] for problem in problems]


def _folded(gold: str) -> str:
    return " ".join(gold.split()).casefold()
