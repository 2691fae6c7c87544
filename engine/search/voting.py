"""Picks the answer from finished solutions. Equivalent answers count together, and ties go to the more frequent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from branchwise.engine.answers import equivalent

# The support for an answer, from the scores of the solutions that give it.
VOTES: dict[str, Callable[[Sequence[float]], float]] = {
    "majority": len,
    "best": max,
    "weighted": lambda scores: sum(score**2 for score in scores),  # squared, so many poor ones lose to a few good
}


class Ballot(NamedTuple):
    answer: str
    score: float


def vote(ballots: Sequence[Ballot], rule: str) -> int:
    """The index of the best-scored ballot for the winning answer."""
    groups: list[list[int]] = []
    group_of: dict[str, list[int]] = {}
    for index, (answer, _) in enumerate(ballots):
        if answer not in group_of:
            group_of[answer] = next((group for group in groups if equivalent(ballots[group[0]].answer, answer)), [])
            if not group_of[answer]:
                groups.append(group_of[answer])
        group_of[answer].append(index)
    winners = max(groups, key=lambda group: (VOTES[rule]([ballots[index].score for index in group]), len(group)))
    return max(winners, key=lambda index: ballots[index].score)
