"""Chooses among outcomes on the same problems, with an eye on how much of a lead is luck."""

import math
from collections.abc import Callable, Iterable, Sequence

from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.statistics import paired_difference
from branchwise.engine.tuning.outcomes import Outcome

Cost = Callable[[Outcome], float]

_MOST_CONCEDED = 0.01  # of accuracy, to a cheaper candidate that is within noise of the leader
_CLEARLY = 1.28 / 1.96  # of a 95% interval's margin, which makes a one-sided test at 10%
_PLAIN = 0.8  # what greedy decoding's cost is weighted by, so that no search wins by a few tokens
_CHEAPER = 0.95  # a fallback costs at most this share of the pick before it


def cost_in_common(outcomes: Iterable[Outcome]) -> Cost:
    """Returns the cost in GFLOP, or in tokens if any outcome is a server's."""
    has_flops = all(each.costs[0] is not None for each in outcomes)
    return lambda outcome: (outcome.costs[0] or 0.0) if has_flops else outcome.costs[2]


def frontier(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Returns those that are more accurate than every cheaper one, from cheap to dear."""
    found: list[Outcome] = []
    cost = cost_in_common(outcomes)
    for each in sorted(outcomes, key=lambda each: (cost(each), -each.accuracy, len(each.stages))):
        if not found or each.accuracy > found[-1].accuracy + 1e-9:
            found.append(each)
    return found


def is_clearly_behind(outcome: Outcome, leader: Outcome, allowance: float = 0.0) -> bool:
    """`allowance` is accuracy that the outcome may yet gain on the leader."""
    gap = paired_difference((outcome.by_problem - leader.by_problem).tolist())
    return gap.value + _CLEARLY * (gap.high - gap.value) + allowance < 0


def best_buy(outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the cheapest that is within a standard error of the most accurate, and within a point of it.

    The leader of many candidates has been lucky, so a lead that small is not worth paying for. A cascade, which has a
    threshold to be lucky with and more to run, must also beat the single searches by that much.
    """
    leader, cost = max(outcomes, key=lambda each: each.accuracy), cost_in_common(outcomes)

    def is_level(outcome: Outcome) -> bool:
        gaps = leader.by_problem - outcome.by_problem
        return bool(gaps.mean() <= min(_MOST_CONCEDED, gaps.std() / math.sqrt(len(gaps))) + 1e-9)

    def price(outcome: Outcome) -> tuple[int, float, float]:
        weight = _PLAIN if outcome.stages[0].search == "greedy" else 1
        return len(outcome.stages), weight * cost(outcome), -outcome.accuracy

    return min(filter(is_level, outcomes), key=price)


def picks(outcomes: Sequence[Outcome], limits: Limits) -> list[Outcome]:
    """Returns the best buy within the limits, and then ever cheaper ones, in case it costs more than it seemed to."""
    found: list[Outcome] = []
    most = 1.0
    while most and (within := [each for each in outcomes if each.share(limits) <= most]):
        found.append(best_buy(within))
        most = _CHEAPER * found[-1].share(limits)
    return found
