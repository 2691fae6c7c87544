"""Picks the most accurate evaluation within limits on compute, latency and tokens, if it beats a constant answer."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.evaluation.comparison import FLOPS, TOKENS, Evaluation, unit_of

# Branches that start together share their first tokens, so under load timing moves a run's FLOPs a little.
_SAME_COST = 0.02


@dataclass(frozen=True)
class Limits:
    max_gflop: float | None = None  # a problem, on average
    max_latency: float | None = None  # the p90, in seconds
    max_tokens: float | None = None  # sampled for a problem, on average

    def __post_init__(self) -> None:
        require_positive("choose", **vars(self))

    def __str__(self) -> str:
        texts = "{:g} GFLOP a problem", "a p90 latency of {:g} s", "{:g} tokens a problem"
        return " and ".join(text.format(limit) for text, limit in zip(texts, astuple(self), strict=True) if limit)

    def share(self, gflop: float | None, latency: float | None, tokens: float) -> float:
        """Returns the largest share of a limit that these costs take. A limited cost that is unknown is infinite."""
        pairs = zip((gflop, latency, tokens), astuple(self), strict=True)
        return max((math.inf if cost is None else cost / limit for cost, limit in pairs if limit), default=0.0)

    def share_of(self, run: Evaluation) -> float:
        gflop = None if run.summary["flops"] is None else run.cost(FLOPS) / FLOPS.size
        return self.share(gflop, run.latency, run.cost(TOKENS))

    def unmeasured(self, run: Evaluation) -> bool:
        return math.isinf(self.share_of(run))

    def admit(self, run: Evaluation) -> bool:
        return self.share_of(run) <= 1


def most_accurate(runs: Sequence[Evaluation], limits: Limits) -> int | None:
    """Returns the index of the most accurate run within the limits. A tie goes to fewer FLOPs, then fewer tokens."""
    if len({run.summary["data_digest"] for run in runs}) > 1:
        raise InputError("These runs are on different problems, so none can be called the best.")
    if not (admitted := {index: run for index, run in enumerate(runs) if limits.admit(run)}):
        return None
    unit, top = unit_of(runs), max(run.expected_accuracy for run in admitted.values())
    costs = {index: run.cost(unit) for index, run in admitted.items() if run.expected_accuracy == top}
    cheapest = [index for index, cost in costs.items() if cost <= min(costs.values()) * (1 + _SAME_COST)]
    return min(cheapest, key=lambda index: runs[index].cost(TOKENS))


def best_within(runs: Sequence[Evaluation], limits: Limits) -> int | None:
    """Returns the index of the run to recommend, if there is one."""
    index = most_accurate(runs, limits)
    return index if index is not None and runs[index].against_constant == "better" else None
