"""Calibrated ridge regression. It keeps sums, not rows, so memory does not grow with the hidden states read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
import scipy

from branchwise.engine.errors import InputError
from branchwise.engine.verifiers.calibration import Array, calibrate
from branchwise.engine.verifiers.head import Linear

_PENALTIES = (0.15, 0.5, 1.5, 5.0, 15.0, 50.0)
_BATCH_ROWS = 512  # added to the sums at once, since each addition rewrites all of them


class Fit(NamedTuple):
    whole: Linear
    without: dict[int, Linear]  # by fold: the fit on the other folds


class Ridge:
    """Cross-validation picks the penalty and calibrates. `centering` is the share of a table's mean to take out."""

    def __init__(self, spool: IO[bytes], centering: float) -> None:
        self._spool, self._centering = spool, centering
        self._moments: dict[int, Array] = {}  # by fold: the weighted sums of products of (1, encoding..., target)
        self._pending: defaultdict[int, list[Array]] = defaultdict(list)  # by fold: rows that are not in the sums yet
        self._folds: list[int] = []

    def add(self, table: Array, fold: int) -> None:
        """`table` has one problem's steps, as rows of (weight, encoding..., target)."""
        weights, values = table[:, 0].astype(float), table[:, 1:].astype(float)
        values -= self._centering * np.average(values, axis=0, weights=weights)
        self._pending[fold].extend(np.column_stack([np.ones(len(table)), values]) * np.sqrt(weights)[:, None])
        if len(self._pending[fold]) >= _BATCH_ROWS:
            self._sum_up(fold)
        self._folds.append(fold)
        np.save(self._spool, table)

    def fit(self) -> Fit:
        for fold in list(self._pending):
            self._sum_up(fold)
        if len(self._moments) < 2:
            raise InputError("A head needs labelled steps of at least two kinds of problem, besides the gate's.")
        total = np.asarray(sum(self._moments.values()))
        fits = {fold: self._fits(total - own, _PENALTIES) for fold, own in self._moments.items()}
        log_odds, targets = self._predict(fits)
        calibrations = [calibrate(column, targets) for column in log_odds.T]
        best = min(range(len(_PENALTIES)), key=lambda index: calibrations[index].loss)
        slope, shift, _ = calibrations[best]

        def calibrated(fit: Array) -> Linear:
            return Linear((slope * fit[1:]).astype(np.float32), float(np.float32(slope * fit[0] + shift)))

        whole = calibrated(self._fits(total, [_PENALTIES[best]])[:, 0])
        return Fit(whole, {fold: calibrated(own[:, best]) for fold, own in fits.items()})

    def _sum_up(self, fold: int) -> None:
        rows = np.stack(self._pending.pop(fold))
        self._moments[fold] = self._moments.get(fold, 0) + rows.T @ rows

    def _fits(self, moments: Array, penalties: Sequence[float]) -> Array:
        """Returns a column of (bias, weights...) for each penalty, fitted on standardized features."""
        mean = moments[0, 1:] / moments[0, 0]
        covariance = moments[1:, 1:] / moments[0, 0] - np.outer(mean, mean)
        variance = np.maximum(covariance.diagonal(), 1e-12 + 1e-8 * mean**2)[:-1]  # above a constant's rounding error
        weights = np.empty((len(variance), len(penalties)))
        for column, penalty in enumerate(penalties):
            penalized = covariance[:-1, :-1].copy()
            penalized[np.diag_indices_from(penalized)] += penalty * variance
            factor = scipy.linalg.cho_factor(penalized.T, overwrite_a=True)  # the transpose is LAPACK's own layout
            weights[:, column] = scipy.linalg.cho_solve(factor, covariance[:-1, -1])
        return np.vstack([(mean[-1] - mean[:-1] @ weights) / (1 - self._centering), weights])

    def _predict(self, fits: dict[int, Array]) -> tuple[Array, Array]:
        """Returns each step's prediction by the fits that never saw its problem, and its target."""
        self._spool.seek(0)
        predictions, targets = [], []
        for fold in self._folds:
            table = np.load(self._spool)
            predictions.append(fits[fold][0] + table[:, 1:-1] @ fits[fold][1:])
            targets.append(table[:, -1].copy())
        return np.concatenate(predictions), np.concatenate(targets)
