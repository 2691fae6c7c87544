"""Finished evaluations side by side: paired differences, and the cost of equal accuracy."""

import math
import statistics
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import scipy

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.evaluation.run import FORMAT_VERSION, PREDICTIONS, read_predictions
from branchwise.engine.evaluation.summary import Tally
from branchwise.engine.files import read_document
from branchwise.engine.statistics import SIGNIFICANCE, Estimate, against_constant, paired_difference
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.text import Text

_COUNT, _MODEL, _THINKING = "search.n", "model.name", "prompt.thinking"
# These defaults count as absent, since a stored run lacks the settings that came after it.
_UNSET = "null", "false", "auto", "[]", "completions"
_NOT_SETUP = _COUNT, ".batch_tokens"  # the scale, and a neutral setting that stored runs have


@dataclass(frozen=True)
class Evaluation:
    name: str
    summary: dict[str, Any]
    correct: dict[str, bool]  # by problem id

    @classmethod
    def read(cls, folder: Path, name: str) -> "Evaluation":
        summary = read_document(folder / "summary.json", FORMAT_VERSION)
        try:
            run = cls(name, summary, {row["id"]: bool(row["correct"]) for row in read_predictions(folder)})
            if (found := len(run.correct)) != summary.get("problems"):
                raise InputError(f"{name} has predictions for {found} of its {summary.get('problems')} problems.")
            if "constant_accuracy" not in summary:  # an earlier release's, which lacks some figures
                run = replace(run, summary=run.on(run.correct, folder).summary | summary)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The {PREDICTIONS} of {name} is missing or damaged: {first_line(error)}.") from None
        return run

    def on(self, ids: Container[str], folder: Path) -> "Evaluation":
        """Counts it again on some of its problems, from the predictions in `folder`."""
        tasks = [str(value) for key, value in self.setup.items() if key.endswith("task._target_")]
        tally = Tally(Code() if any(task.endswith(".Code") for task in tasks) else Text())
        for row in read_predictions(folder):
            if row["id"] in ids:
                tally.add(row)
        correct = {key: right for key, right in self.correct.items() if key in ids}
        figures = {key: value for key, value in tally.figures().items() if value is not None}
        return Evaluation(self.name, self.summary | figures | {"left_out_problems": self.asked - len(correct)}, correct)

    @property
    def asked(self) -> int:
        """The number of problems in its data, with those that it left out."""
        return len(self.correct) + int(self.summary.get("left_out_problems", 0))

    @property
    def scale(self) -> str:
        """The settings that say how much to spend, as against how."""
        count = self.summary["setup"].get(_COUNT, "null")
        return str(self.summary["budget"]) + ("" if count == "null" else f", n={count}")

    @property
    def setup(self) -> dict[str, Any]:
        given = self.summary["setup"].items()
        return {key: value for key, value in given if value not in _UNSET and not key.endswith(_NOT_SETUP)}

    @property
    def accuracy(self) -> float:
        return statistics.fmean(self.correct.values())

    @property
    def expected_accuracy(self) -> float:
        """The accuracy to decide by: a cross-validated one, where a threshold was chosen on these very problems."""
        return float(self.summary.get("cross_validated_accuracy", self.accuracy))

    @property
    def against_constant(self) -> str:
        problems = len(self.correct)
        return against_constant(round(self.expected_accuracy * problems), problems, self.summary["constant_accuracy"])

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


def shared_problems(runs: Sequence[Evaluation]) -> set[str]:
    """Returns the ids of the problems that none of the runs has left out. Raises unless they had the same data."""
    first, *others = runs
    for run in others:
        if (run.summary["data_digest"], run.asked) != (first.summary["data_digest"], first.asked):
            raise InputError(
                f"{run.name} and {first.name} ran on different problems ({run.asked} and {first.asked} of them), so "
                "they cannot be paired. Evaluate both with the same data settings."
            )
    if not (shared := set(first.correct).intersection(*(run.correct for run in others))):
        raise InputError("These runs share no problem that none of their verifiers was trained on. Use other problems.")
    return shared


def difference(run: Evaluation, baseline: Evaluation) -> Difference:
    shared = shared_problems([baseline, run])
    changes = {key: run.correct[key] - before for key, before in baseline.correct.items() if key in shared}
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
