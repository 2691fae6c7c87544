"""Decides whether a scheduled evaluation has got worse. Two tests must agree.

The problems: tonight is compared as `compare` would, with a baseline that stays put, so that small losses add up.
The nights: the latest ones differ from the earlier ones by more than sampling explains. The first test alone, repeated
every night, would soon be wrong. This one spends a single error rate over all the nights that a baseline will ever see.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import scipy
from numpy.typing import NDArray

from branchwise.engine.evaluation.comparison import Evaluation, difference, shared_problems

Night = TypeVar("Night")

_FALSE_ALARMS = 0.05  # the chance of any at all, on an unchanged system
_WINDOWS = (1, 2, 4, 8, 16)  # of latest nights: a short one sees a large drop at once, and a long one a small drop


class Judgement(NamedTuple):
    verdict: Literal["better", "worse", "within noise"]
    against: Evaluation


def judge(tonight: Evaluation, nights: Sequence[Night], read: Callable[[Night], Evaluation], pinned: bool) -> Judgement:
    """`nights` are the baseline and the good runs since, oldest first. Only the first and the last few are read."""
    ends = _WINDOWS[-1]
    earlier = [read(night) for night in (*nights[:ends], *nights[ends:][-ends:])]
    baseline, level = earlier[0], _FALSE_ALARMS / (len(nights) * (len(nights) + 1))  # these levels add up to the whole
    shared = shared_problems([*earlier, tonight])
    right = np.array([[run.correct[key] for key in shared] for run in (*earlier, tonight)], bool)
    if _has_fallen(right, level):
        # Against last night too, since a drop may follow a gain that was too small to move the baseline.
        for against in [baseline] if pinned else [baseline, earlier[-1]]:
            if difference(tonight, against).verdict == "worse":
                return Judgement("worse", against)
    # A lucky night must not become the baseline.
    if (pinned or _has_fallen(~right, level)) and difference(tonight, baseline).verdict == "better":
        return Judgement("better", baseline)
    return Judgement("within noise", baseline)


def _has_fallen(right: NDArray[np.bool_], level: float) -> bool:
    """`right` has a row for each night, and a column for each problem."""
    windows = [window for window in _WINDOWS if window < len(right)]
    return any(_chance_of_so_few(right, window) < level / len(windows) for window in windows)


def _chance_of_so_few(right: NDArray[np.bool_], window: int) -> float:
    """Returns the chance that the last nights get so few right, if each problem's results came in any order.

    This is the exact Mantel-Haenszel test: a sum of one hypergeometric count for each problem, convolved by FFT.
    """
    nights, size = len(right), window * right.shape[1] + 1
    totals, problems = np.unique(right.sum(0), return_counts=True)
    inside, comb = np.arange(window + 1), scipy.special.binom
    counts = comb(totals[:, None], inside) * comb(nights - totals[:, None], window - inside) / comb(nights, window)
    sums = np.fft.irfft(np.prod(np.fft.rfft(counts, size) ** problems[:, None], axis=0), size)
    return float(sums[: right[-window:].sum() + 1].sum())
