"""Picks the answer from finished solutions. Equivalent answers count together, and ties go to the more frequent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy.special import betainc

from branchwise.engine.tasks.task import Task

Rule = Callable[[Sequence[float]], float]  # the support for an answer, from the scores of the solutions that give it

VOTES: dict[str, Rule] = {
    "majority": len,
    "best": max,
    "weighted": lambda scores: sum(score**2 for score in scores),  # squared, so many poor ones lose to a few good
}


class Ballot(NamedTuple):
    answer: str
    score: float


def vote(ballots: Sequence[Ballot], rule: str, task: Task) -> int:
    """Returns the index of the best-scored ballot for the winning answer."""
    _, winners = _standings(ballots, VOTES[rule], task)[0]
    return max(winners, key=lambda index: ballots[index].score)


def leaders(ballots: Sequence[Ballot], rule: str, task: Task) -> list[list[int]]:
    """Returns the indices of the best-scored ballots of each answer that ties for the win."""
    standings = _standings(ballots, VOTES[rule], task)
    most, first = standings[0]
    found = []
    for support, group in standings:
        if (support, len(group)) == (most, len(first)):
            best = max(ballots[index].score for index in group)
            found.append([index for index in group if ballots[index].score == best])
    return found


def certainty(ballots: Sequence[Ballot], rule: str, task: Task) -> float:
    """Returns the chance that the leading answer is likelier than the second, from a uniform prior.

    Support is scaled to the number of ballots, so that four which agree give 97% whatever their scores.
    """
    supports = [support for support, _ in _standings(ballots, VOTES[rule], task)]
    if not sum(supports):
        return 0.5
    first, second = (support * len(ballots) / sum(supports) for support in [*supports, 0.0][:2])
    return float(betainc(second + 1, first + 1, 0.5))


def consensus(ballots: Sequence[Ballot], rule: str, task: Task) -> float:
    """Returns the leading answer's share of the support."""
    supports = [support for support, _ in _standings(ballots, VOTES[rule], task)]
    return supports[0] / sum(supports) if sum(supports) else 0.0


def lead(ballots: Sequence[Ballot], task: Task) -> float:
    """Returns the leading answer's support in a weighted vote, less the second's."""
    first, second, *_ = (*(support for support, _ in _standings(ballots, VOTES["weighted"], task)), 0.0, 0.0)
    return first - second


def _standings(ballots: Sequence[Ballot], rule: Rule, task: Task) -> list[tuple[float, list[int]]]:
    """Returns the support for each answer and the indices of its ballots, the winner first."""
    groups: list[list[int]] = []
    group_of: dict[str, list[int]] = {}
    for index, (answer, _) in enumerate(ballots):
        if answer not in group_of:
            group_of[answer] = next((group for group in groups if task.same(ballots[group[0]].answer, answer)), [])
            if not group_of[answer]:
                groups.append(group_of[answer])
        group_of[answer].append(index)
    standings = [(rule([ballots[index].score for index in group]), group) for group in groups]
    return sorted(standings, key=lambda standing: (standing[0], len(standing[1])), reverse=True)
