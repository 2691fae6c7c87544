"""Finished evaluations side by side: paired differences, and the cost of equal accuracy."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import scipy

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.evaluation.run import FORMAT_VERSION, PREDICTIONS, read_predictions
from branchwise.engine.files import read_document
from branchwise.engine.statistics import SIGNIFICANCE, Estimate, paired_difference

_COUNT, _MODEL, _THINKING = "search.n", "model.name", "prompt.thinking"


@dataclass(frozen=True)
class Evaluation:
    name: str
    summary: dict[str, Any]
    correct: dict[str, bool]  # by problem id

    @classmethod
    def read(cls, folder: Path, name: str) -> "Evaluation":
        summary = read_document(folder / "summary.json", FORMAT_VERSION)
        try:
            correct = {row["id"]: bool(row["correct"]) for row in read_predictions(folder)}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The {PREDICTIONS} of {name} is missing or damaged: {first_line(error)}.") from None
        if len(correct) != summary.get("problems"):
            raise InputError(f"{name} has predictions for {len(correct)} of its {summary.get('problems')} problems.")
        return cls(name, summary, correct)

    @property
    def scale(self) -> str:
        """The settings that say how much to spend, as against how."""
        count = self.summary["setup"].get(_COUNT, "null")
        return str(self.summary["budget"]) + ("" if count == "null" else f", n={count}")

    @property
    def setup(self) -> dict[str, Any]:
        return {key: value for key, value in self.summary["setup"].items() if key != _COUNT}

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.correct.values())

    @property
    def latency(self) -> float | None:
        """The p90, in seconds. An earlier release gave one for a run that was partly replayed."""
        return None if self.summary.get("reused_problems") else self.summary.get("latency_p90")

    def cost(self, unit: "Unit") -> float:
        """Per problem."""
        return float(self.summary[unit.field] / len(self.correct))


class Unit(NamedTuple):
    """What the costs of some runs are compared in."""

    field: str  # of a summary
    name: str
    size: float  # of one `name`
    note: str


FLOPS, TOKENS = Unit("flops", "GFLOP", 1e9, "with the verifier's"), Unit("generated_tokens", "tokens", 1, "as sampled")


def unit_of(runs: Sequence[Evaluation]) -> Unit:
    """An outside server's FLOPs are not known."""
    return TOKENS if any(run.summary["flops"] is None for run in runs) else FLOPS


@dataclass(frozen=True)
class Difference:
    gain: Estimate
    p_value: float  # of McNemar's exact test
    gained: list[str]
    lost: list[str]

    @property
    def verdict(self) -> Literal["better", "worse", "within noise"]:
        """The interval alone is too narrow when only a few problems flip, so the exact test must agree with it."""
        if self.p_value >= SIGNIFICANCE or self.gain.low <= 0 <= self.gain.high:
            return "within noise"
        return "better" if self.gain.value > 0 else "worse"


def difference(run: Evaluation, baseline: Evaluation) -> Difference:
    if run.summary["data_digest"] != baseline.summary["data_digest"] or run.correct.keys() != baseline.correct.keys():
        raise InputError(
            f"{run.name} and {baseline.name} ran on different problems ({len(run.correct)} and "
            f"{len(baseline.correct)} of them), so they cannot be paired. Evaluate both with the same data settings."
        )
    changes = {key: run.correct[key] - before for key, before in baseline.correct.items()}
    gained, lost = ([key for key, change in changes.items() if change == sign] for sign in (1, -1))
    p_value = float(scipy.stats.binomtest(len(gained), len(gained) + len(lost)).pvalue) if gained or lost else 1.0
    return Difference(paired_difference(list(changes.values())), p_value, gained, lost)


class Point(NamedTuple):
    cost: float
    accuracy: float


def labels(runs: Sequence[Evaluation]) -> list[str]:
    """Each run's strategy, with whatever settings and data tell it from the other runs, but scale and seed.

    Where the runs have several models, every label names its own, and where only some think, those say so. Other
    settings are named only among the runs of one strategy and model.
    """
    found, everyone = [], [run.setup for run in runs]
    for run in runs:
        strategy, setup = run.summary["strategy"], run.setup
        alike = [other.setup for other in runs if other.summary["strategy"] == strategy]
        rivals = [other for other in alike if other.get(_MODEL) == setup.get(_MODEL)]
        prominent = {_MODEL, _THINKING} if setup.get(_THINKING) == "true" else {_MODEL}
        against = {key: everyone if key in prominent else rivals for key in setup}
        telling = [key for key, value in setup.items() if any(other.get(key) != value for other in against[key])]
        named = [key for key in telling if "." in key]
        # The digests are needed only where the settings alone leave two setups alike.
        if any(rival != setup and all(rival.get(key) == setup[key] for key in named) for rival in rivals):
            named = telling
        parts = [strategy, *(f"{key}={setup[key]}" for key in named)]
        if any(other.summary["data_digest"] != run.summary["data_digest"] for other in runs):
            parts.append(f"data {run.summary['data_digest'][:8]}")
        found.append(", ".join(parts))
    return found


def setups(runs: Sequence[Evaluation]) -> dict[str, list[list[Evaluation]]]:
    """By label, the runs that differ only in scale and seed: for each scale, those of its seeds."""
    found: dict[str, dict[str, list[Evaluation]]] = {}
    for label, run in zip(labels(runs), runs, strict=True):
        found.setdefault(label, {}).setdefault(run.scale, []).append(run)
    return {label: list(scales.values()) for label, scales in found.items()}


def curves(runs: Sequence[Evaluation]) -> dict[str, list[Point]]:
    """A curve for each setup, with a point for each scale, averaged over the seeds."""
    unit = unit_of(runs)
    return {
        label: sorted(
            Point(statistics.fmean(run.cost(unit) for run in seeds), statistics.fmean(run.accuracy for run in seeds))
            for seeds in scales
        )
        for label, scales in setups(runs).items()
    }


class Cost(NamedTuple):
    amount: float  # a problem
    bound: Literal["about", "at most", "over"]


def cost_of(accuracy: float, curve: Sequence[Point]) -> Cost:
    """Where the curve first reaches `accuracy`, interpolated in log cost. Nothing is extrapolated."""
    if curve[0].accuracy >= accuracy:
        return Cost(curve[0].cost, "at most")
    for low, high in pairwise(curve):
        if high.accuracy >= accuracy:
            share = (accuracy - low.accuracy) / (high.accuracy - low.accuracy)
            return Cost(math.pow(low.cost, 1 - share) * math.pow(high.cost, share), "about")
    return Cost(curve[-1].cost, "over")
