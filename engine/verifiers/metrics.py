"""How well step scores agree with labels. A position with no label, or with no score, counts in nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from branchwise.engine.problem import family
from branchwise.engine.search.voting import Ballot, leaders
from branchwise.engine.statistics import mean
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.offline import Scored

Scores = Sequence[Sequence[float | None]]  # for each solution, for each step

_BINS = 10


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]  # only those that the labels define
    auroc_by_problem: dict[str, float]  # for the families that have a problem with both right and wrong solutions
    reliability: list[tuple[float, float, int]]  # mean score, mean label and steps, for each bin of scores


def measure(rows: Sequence[Labelled], scored: Sequence[Scored], task: Task, threshold: float = 0.5) -> Report:
    """The first step that scores under `threshold` is the predicted error."""
    scores = [each.step_scores for each in scored]
    reliability, metrics = _step_metrics(rows, scores)
    problems: dict[str, list[tuple[Labelled, float]]] = defaultdict(list)
    for row, (_, score) in zip(rows, scored, strict=True):
        if row.rankable and (row.finished or score is not None):
            problems[row.question].append((row, score or 0.0))
    variants: dict[str, list[float]] = defaultdict(list)  # of one question: together they are one piece of evidence
    for question, solutions in problems.items():
        if len(set(verdicts := [row.correct for row, _ in solutions])) == 2:
            variants[family(question)].append(_auroc(list(map(bool, verdicts)), [score for _, score in solutions]))
    auroc = {key: float(np.mean(values)) for key, values in variants.items()}
    metrics |= {"problems": len(problems), "mixed_problems": len(auroc)}
    if auroc:
        metrics |= _with_interval("auroc_within", mean(list(auroc.values())))
        metrics |= _voting_metrics(list(problems.values()), task)
    if len(auroc) == 1:  # resampling one family gives an interval of no width
        metrics = {key: value for key, value in metrics.items() if not key.endswith(("_low", "_high"))}
    return Report(metrics | _first_error_metrics(rows, scores, threshold), auroc, reliability)


def _auroc(labels: ArrayLike, scores: ArrayLike) -> float:
    from sklearn.metrics import roc_auc_score  # slow to import, and every worker imports this file

    return float(roc_auc_score(labels, scores))


def _with_interval(name: str, estimate: Sequence[float]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def _step_metrics(rows: Sequence[Labelled], scores: Scores) -> tuple[list[tuple[float, float, int]], dict[str, float]]:
    steps = [
        (score, label, target)
        for row, step_scores in zip(rows, scores, strict=True)
        for score, label, target in zip(step_scores, row.labels, row.targets(soft=True), strict=True)
        if None not in (score, label, target)
    ]
    if not steps:
        return [], {}
    predicted, labels, targets = np.array(steps, float).T
    bins = np.minimum(predicted * _BINS, _BINS - 1).astype(int)
    masks = [bins == index for index in np.unique(bins)]
    reliability = [(float(predicted[mask].mean()), float(targets[mask].mean()), int(mask.sum())) for mask in masks]
    error = sum(abs(score - target) * count for score, target, count in reliability) / len(steps)
    metrics = {"steps": len(steps), "calibration_error": error}
    if np.ptp(labels):
        metrics["step_auroc"] = _auroc(labels, predicted)
    return reliability, metrics


def _voting_metrics(problems: Sequence[Sequence[tuple[Labelled, float]]], task: Task) -> dict[str, float]:
    majority, weighted = [], []
    for solutions in problems:
        answered = [(row, task.extract("\n".join(row.steps)), score) for row, score in solutions if row.finished]
        voters = [(row, Ballot(answer, score)) for row, answer, score in answered if answer is not None]
        majority.append(_chance_right([(row, ballot._replace(score=1)) for row, ballot in voters], "majority", task))
        weighted.append(_chance_right(voters, "weighted", task))
    lifts = [ours - theirs for ours, theirs in zip(weighted, majority, strict=True)]
    return (
        _with_interval("lift", mean(lifts))
        | _with_interval("majority_accuracy", mean(majority))
        | _with_interval("weighted_accuracy", mean(weighted))
    )


def _chance_right(voters: Sequence[tuple[Labelled, Ballot]], rule: str, task: Task) -> float:
    """With ties drawn by lot. The first row must not win them, since a file may be sorted by its labels."""
    tied = leaders([ballot for _, ballot in voters], rule, task) if voters else []
    return fmean(fmean(bool(voters[index][0].correct) for index in best) for best in tied) if tied else 0.0


def _first_error_metrics(rows: Sequence[Labelled], scores: Scores, threshold: float) -> dict[str, float]:
    """ProcessBench's F1: the harmonic mean of the accuracy on faulty solutions and on clean ones."""
    thresholds = np.array([threshold, *np.arange(1, 100) / 100])
    hits: dict[bool, list[np.ndarray]] = {True: [], False: []}
    for row, step_scores in zip(rows, scores, strict=True):
        faulty = False in row.labels
        error = row.labels.index(False) if faulty else len(row.labels)
        if row.kind == "step" and None not in (*step_scores, *row.labels[:error]):
            known = np.array(step_scores, float)
            hit = known[:error].min(initial=1) >= thresholds
            hits[faulty].append(hit & (known[error] < thresholds) if faulty else hit)
    if not (hits[True] and hits[False]):
        return {}
    on_faulty, on_clean = np.mean(hits[True], 0), np.mean(hits[False], 0)
    f1 = 2 * on_faulty * on_clean / np.maximum(on_faulty + on_clean, 1e-12)
    return {
        "first_error_f1": float(f1[0]),
        "first_error_f1_best_threshold": float(f1.max()),
        "best_threshold": float(thresholds[f1.argmax()]),
    }
