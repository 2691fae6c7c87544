"""Picks the most accurate evaluation within limits on compute and latency, if it beats a constant answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.evaluation.comparison import FLOPS, TOKENS, Evaluation, unit_of

# Branches that start together share their first tokens, so under load timing moves a run's FLOPs a little.
_SAME_COST = 0.02


@dataclass(frozen=True)
class Limits:
    max_gflop: float | None = None  # a problem, on average
    max_latency: float | None = None  # the p90, in seconds

    def __post_init__(self) -> None:
        require_positive("choose", max_gflop=self.max_gflop, max_latency=self.max_latency)

    def __str__(self) -> str:
        limits = ("{:g} GFLOP a problem", self.max_gflop), ("a p90 latency of {:g} s", self.max_latency)
        return " and ".join(text.format(limit) for text, limit in limits if limit)

    def unmeasured(self, run: Evaluation) -> bool:
        return bool((self.max_gflop and run.summary["flops"] is None) or (self.max_latency and run.latency is None))

    def admit(self, run: Evaluation) -> bool:
        if self.unmeasured(run) or (self.max_gflop and run.cost(FLOPS) / FLOPS.size > self.max_gflop):
            return False
        return not (self.max_latency and run.latency and run.latency > self.max_latency)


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
