"""95% intervals. The problem is always the unit that is resampled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def proportion(successes: int, trials: int) -> Estimate:
    """With Wilson's interval, which holds up for few trials and near 0 or 1."""
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci(method="wilson")
    return Estimate(successes / trials, float(low), float(high))


def mean(values: Sequence[float]) -> Estimate:
    """With a seeded percentile bootstrap. For a paired comparison, pass the difference on each problem."""
    sample = np.asarray(values, float)
    if np.ptp(sample) == 0:
        return Estimate(*[float(sample[0])] * 3)
    options = {"n_resamples": 4000, "batch": max(1, 2**22 // len(sample)), "method": "percentile"}
    low, high = scipy.stats.bootstrap((sample,), np.mean, rng=np.random.default_rng(0), **options).confidence_interval
    return Estimate(float(sample.mean()), float(low), float(high))
