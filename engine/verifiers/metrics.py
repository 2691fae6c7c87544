"""How well step scores agree with labels. A position with no label, or with no score, counts in nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from branchwise.engine.problem import family
from branchwise.engine.search.voting import Ballot, leaders
from branchwise.engine.statistics import mean, paired_difference
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.answer_counts import AnswerCounts
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.offline import Scored
from branchwise.engine.verifiers.threshold import CANDIDATES, UNCALIBRATED, f1_by_threshold

Scores = Sequence[Sequence[float | None]]  # for each solution, for each step

_BINS = 10


@dataclass(frozen=True)
class Report:
    metrics: dict[str, float]  # only those that the labels define
    auroc_by_problem: dict[str, float]  # for the families that have a problem with both right and wrong solutions
    reliability: list[tuple[float, float, int]]  # mean score, mean label and steps, for each bin of scores


def measure(
    rows: Sequence[Labelled],
    scored: Sequence[Scored],
    task: Task,
    threshold: float | None = None,
    trained_on: Iterable[Labelled] = (),
) -> Report:
    """The first step under `threshold` is the predicted error. `trained_on` adds to the counts of each answer."""
    reliability, metrics = _step_metrics(rows, [each.step_scores for each in scored])
    problems: dict[str, list[tuple[Labelled, float]]] = defaultdict(list)
    for row, (_, score) in zip(rows, scored, strict=True):
        if row.rankable and (row.finished or score is not None):
            problems[row.question].append((row, score or 0.0))
    mixed = [solutions for solutions in problems.values() if len({row.correct for row, _ in solutions}) == 2]
    auroc = _auroc_by_family(mixed)
    metrics |= {"problems": len(problems), "mixed_problems": len(auroc)}
    if auroc:
        metrics |= _with_interval("auroc_within", mean(list(auroc.values())))
        metrics["answers_auroc_within"] = _auroc_by_answer(mixed, AnswerCounts(chain(rows, trained_on), task))
        metrics |= _voting_metrics(list(problems.values()), task)
    return Report(metrics | _first_error_metrics(rows, scored, threshold), auroc, reliability)


def _auroc_by_family(problems: Iterable[Sequence[tuple[Labelled, float]]]) -> dict[str, float]:
    """Variants of one question are together one piece of evidence."""
    variants: dict[str, list[float]] = defaultdict(list)
    for solutions in problems:
        rows, scores = zip(*solutions, strict=True)
        variants[family(rows[0].question)].append(_auroc([row.correct for row in rows], scores))
    return {key: fmean(values) for key, values in variants.items()}


def _auroc_by_answer(problems: Sequence[Sequence[tuple[Labelled, float]]], counts: AnswerCounts) -> float:
    """Returns the AUROC of the better of two rankings that know only how common each answer is."""
    scores = [[(row, counts.scores(row)) for row, _ in solutions] for solutions in problems]
    rankings = (_auroc_by_family([(row, both[way]) for row, both in own] for own in scores) for way in (0, 1))
    return max(fmean(ranking.values()) for ranking in rankings)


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
        own = task.given(solutions[0][0].question)
        answered = [(row, row.answer(task), score) for row, score in solutions]
        voters = [(row, Ballot(answer, score)) for row, answer, score in answered if answer is not None]
        majority.append(_chance_right([(row, ballot._replace(score=1)) for row, ballot in voters], "majority", own))
        weighted.append(_chance_right(voters, "weighted", own))
    lifts = [ours - theirs for ours, theirs in zip(weighted, majority, strict=True)]
    return (
        _with_interval("lift", paired_difference(lifts))
        | _with_interval("majority_accuracy", mean(majority))
        | _with_interval("weighted_accuracy", mean(weighted))
    )


def _chance_right(voters: Sequence[tuple[Labelled, Ballot]], rule: str, task: Task) -> float:
    """Returns the chance of a right vote with ties drawn by lot, since a file may be sorted by its labels."""
    tied = leaders([ballot for _, ballot in voters], rule, task) if voters else []
    return fmean(fmean(bool(voters[index][0].correct) for index in best) for best in tied) if tied else 0.0


def _first_error_metrics(
    rows: Sequence[Labelled], scored: Sequence[Scored], threshold: float | None
) -> dict[str, float]:
    thresholds = np.array([threshold or UNCALIBRATED, *CANDIDATES])
    if any(row.kind == "value" for row in rows) or (f1 := f1_by_threshold(rows, scored, thresholds)) is None:
        return {}
    return {
        "first_error_f1": float(f1[0]),
        "first_error_f1_best_threshold": float(f1.max()),
        "best_threshold": float(thresholds[f1.argmax()]),
    }
