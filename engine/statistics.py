"""95% intervals, and tests at the 5% level. The problem is always the unit of evidence."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy

SIGNIFICANCE = 0.05
_Z = 1.959963984540054  # the normal distribution's 97.5th percentile


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def proportion(successes: int, trials: int) -> Estimate:
    """Returns the share with Wilson's interval, which holds up for few trials and near 0 or 1."""
    # Written out, since `scipy.stats` takes longer to import than a small evaluation takes to run.
    centre, margin = successes + _Z**2 / 2, _Z * (successes * (1 - successes / trials) + _Z**2 / 4) ** 0.5
    low, high = (centre - margin) / (trials + _Z**2), (centre + margin) / (trials + _Z**2)
    return Estimate(successes / trials, low if successes else 0.0, high if successes < trials else 1.0)


def mean(values: Sequence[float], lowest: float = 0.0, highest: float = 1.0) -> Estimate:
    """Returns the mean of values that must lie between two bounds.

    The interval is the normal one after one observation is added at each bound, so values that happen to be all
    alike still leave doubt, where a bootstrap would leave none.
    """
    padded = np.array([*values, lowest, highest], float)
    value, margin = float(padded[:-2].mean()), _Z * padded.std() / np.sqrt(len(padded))
    low, high = np.clip([padded.mean() - margin, padded.mean() + margin], lowest, highest).tolist()
    return Estimate(value, min(low, value), max(high, value))


def paired_difference(changes: Sequence[float]) -> Estimate:
    """Returns the mean of changes from -1 to 1. For right and wrong, this is Bonett and Price's interval."""
    return mean(changes, lowest=-1.0)


def against_constant(right: int, problems: int, constant: float) -> Literal["better", "doubtful", "no better"]:
    """Judges a score against the accuracy of a constant answer, by the exact one-sided binomial test.

    No way of answering that ignores the question can expect more than `constant`. A score above it that luck could
    explain is "doubtful", which more problems would settle.
    """
    if right / problems <= constant:
        return "no better"
    return "better" if scipy.special.bdtrc(right - 1, problems, constant) < SIGNIFICANCE else "doubtful"
