"""Decides whether a verifier may take an alias. A refusal is a result, not an error."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import scipy

from branchwise.engine.errors import InputError
from branchwise.engine.marks import Decisive, Neutral
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.metrics import Report, Scores, measure
from branchwise.engine.verifiers.offline import Scored

MIN_MIXED_PROBLEMS = 8  # with fewer, an interval means little


@dataclass(frozen=True)
class GateConfig:
    path: Decisive[str | None] = None  # labels to judge on, in place of a share of the training labels
    fraction: Decisive[float] = 0.25
    required: Neutral[bool] = True  # False trains on labels with which no verifier could pass
    min_spearman: Decisive[float] = 0.98
    max_drift: Decisive[float] = 0.05

    def __post_init__(self) -> None:
        if not 0 < self.fraction < 1:
            raise InputError(f"gate.fraction must lie between 0 and 1, not {self.fraction}.")


class Verdict(NamedTuple):
    passed: bool
    reason: str


def judge(candidate: Report, champion: Report | None) -> Verdict:
    """Both reports are on the gate's solutions."""
    if (mixed := len(candidate.auroc_by_problem)) < MIN_MIXED_PROBLEMS:
        return Verdict(
            False,
            f"Only {mixed} of the gate's families of problems have both right and wrong solutions, and "
            f"{MIN_MIXED_PROBLEMS} are needed.",
        )
    auroc, low, high = (candidate.metrics[f"auroc_within{suffix}"] for suffix in ("", "_low", "_high"))
    found = f"AUROC within a problem is {auroc:.3f} (95% interval {low:.3f} to {high:.3f}, {mixed} families)"
    if low <= 0.5:
        return Verdict(False, f"{found}, not significantly above chance.")
    if low <= (by_answer := candidate.metrics["answers_auroc_within"]):
        return Verdict(
            False,
            f"{found}, not significantly above the {by_answer:.3f} of a ranking that knows only how common each "
            "answer is.",
        )
    if champion is None:
        return Verdict(True, f"{found}, above chance and a ranking by answer alone, and there was no champion.")
    bar = fmean(champion.auroc_by_problem.values())
    if auroc < bar - 1e-9:
        return Verdict(False, f"{found}, below the champion's {bar:.3f}.")
    return Verdict(True, f"{found}, no worse than the champion's {bar:.3f}.")


def judge_perfect(gate: Sequence[Labelled], task: Task, trained_on: Iterable[Labelled]) -> Verdict:
    """Judges a verifier that knows the labels. Where that fails, any would."""
    scored = [Scored([None] * len(row.steps), float(bool(row.correct))) for row in gate]
    report = measure(gate, scored, task, trained_on=trained_on)
    if len(report.auroc_by_problem) < MIN_MIXED_PROBLEMS or judge(report, None).passed:
        return judge(report, None)
    return Verdict(
        False,
        f"A ranking that knows only how common each answer is has an AUROC of "
        f"{report.metrics['answers_auroc_within']:.3f} on the gate's {len(report.auroc_by_problem)} families of "
        "problems, which leaves no room to beat it. It takes more problems, with more varied right answers.",
    )


def agreement(original: Scores, quantized: Scores) -> dict[str, float]:
    pairs = [pair for rows in zip(original, quantized, strict=True) for pair in zip(*rows, strict=True)]
    before, after = np.array([pair for pair in pairs if None not in pair], float).reshape(-1, 2).T
    if not len(before):
        raise InputError("The verifier scored none of the gate's steps. They may all exceed its context.")
    # Scores that are all the same have no ranks to agree on.
    spearman = float(scipy.stats.spearmanr(before, after).statistic) if np.ptp(before) and np.ptp(after) else 0.0
    drift = np.abs(after - before)
    return {"spearman": spearman, "mean_drift": float(drift.mean()), "max_drift": float(drift.max())}


def judge_quantized(found: dict[str, float], config: GateConfig) -> Verdict:
    passed = found["spearman"] >= config.min_spearman and found["mean_drift"] <= config.max_drift
    return Verdict(
        passed,
        f"Step scores {'agree' if passed else 'do not agree'} with the parent's: Spearman {found['spearman']:.4f} "
        f"(at least {config.min_spearman}), mean drift {found['mean_drift']:.4f} (at most {config.max_drift}).",
    )
