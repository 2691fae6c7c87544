"""The score under which a step is taken to be wrong: how it is calibrated, and how it is applied."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from branchwise.engine.verifiers.calibration import Array
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.offline import Scored

UNCALIBRATED = 0.5
CANDIDATES = np.arange(1, 100) / 100


def first_error(scored: Scored, threshold: float | None) -> dict[str, Any]:
    """Returns the threshold, and the index of the first step that scores under it, if any does."""
    threshold = threshold or UNCALIBRATED
    wrong = (index for index, score in enumerate(scored.step_scores) if score is not None and score < threshold)
    return {"threshold": threshold, "first_error": next(wrong, None)}


def calibrate_threshold(rows: Sequence[Labelled], scored: Sequence[Scored]) -> float | None:
    """Returns the middle one of the thresholds with the highest F1, or None if none tells faulty from clean."""
    f1 = f1_by_threshold(rows, scored, CANDIDATES)
    if f1 is None or not f1.any():
        return None
    best = CANDIDATES[f1 == f1.max()]
    return float(best[len(best) // 2])


def f1_by_threshold(rows: Sequence[Labelled], scored: Sequence[Scored], thresholds: Array) -> Array | None:
    """Returns ProcessBench's F1: the harmonic mean of the accuracy on faulty solutions and on clean ones.

    Step labels say which step must be the first under the threshold. Value labels do not, so any step will do.
    """
    hits: dict[bool, list[Array]] = {True: [], False: []}
    for row, (scores, _) in zip(rows, scored, strict=True):
        known = np.array([score for score in scores if score is not None])
        error = row.labels.index(False) if False in row.labels else len(row.labels)
        if row.kind == "value":
            if row.rankable and len(known):
                hits[not row.correct].append((known.min() >= thresholds) == row.correct)
        elif None not in (*scores, *row.labels[:error]):
            hit = known[:error].min(initial=1) >= thresholds
            hits[error < len(known)].append(hit & (known[error] < thresholds) if error < len(known) else hit)
    if not (hits[True] and hits[False]):
        return None
    on_faulty, on_clean = np.mean(hits[True], 0), np.mean(hits[False], 0)
    return np.asarray(2 * on_faulty * on_clean / np.maximum(on_faulty + on_clean, 1e-12))
