"""Platt scaling, for hard or soft targets."""

from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import expit

Array = NDArray[Any]


class Calibration(NamedTuple):
    """`slope * log_odds + shift` is calibrated, and has the mean cross-entropy `loss`."""

    slope: float
    shift: float
    loss: float


def cross_entropy(log_odds: Array, targets: Array) -> float:
    return float(np.mean(np.logaddexp(0, log_odds) - targets * log_odds))


def calibrate(log_odds: Array, targets: Array) -> Calibration:
    """The slope stays positive, so that calibration never changes a ranking."""
    # Platt's smoothing, which keeps the fit finite when the classes are separable.
    right, wrong = targets.sum(), (1 - targets).sum()
    smooth = targets * (right + 1) / (right + 2) + (1 - targets) / (wrong + 2)
    x = log_odds.astype(float)

    def objective(fit: Array) -> tuple[float, Array]:
        error = expit(fit[0] * x + fit[1]) - smooth
        return cross_entropy(fit[0] * x + fit[1], smooth), np.array([np.mean(error * x), np.mean(error)])

    slope, shift = scipy.optimize.minimize(objective, [1.0, 0.0], jac=True, bounds=[(0.05, None), (None, None)]).x
    return Calibration(float(slope), float(shift), cross_entropy(slope * x + shift, targets))
