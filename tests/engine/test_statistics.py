import numpy as np
import pytest
from scipy.stats import binomtest

from branchwise.engine.statistics import against_constant, mean, paired_difference, proportion


@pytest.mark.parametrize(("right", "trials"), [(0, 1), (1, 1), (0, 40), (13, 40), (40, 40), (9999, 10000)])
def test_a_proportion_has_scipys_wilson_interval(right, trials):
    interval = binomtest(right, trials).proportion_ci(method="wilson")
    assert proportion(right, trials) == pytest.approx((right / trials, *interval), abs=1e-12)


def test_ties_leave_doubt():
    assert paired_difference([0] * 31) == pytest.approx((0, -0.084, 0.084), abs=1e-3)
    assert mean([1.0] * 8) == pytest.approx((1, 0.714, 1), abs=1e-3)


@pytest.mark.parametrize(("problems", "gains", "losses"), [(10, 0.1, 0), (31, 0.03, 0), (31, 0.2, 0.1), (200, 0, 0.01)])
def test_a_paired_interval_covers_the_truth_even_when_few_problems_flip(problems, gains, losses):
    samples = np.random.default_rng(0).choice([1, -1, 0], (1000, problems), p=[gains, losses, 1 - gains - losses])
    assert np.mean([low <= gains - losses <= high for _, low, high in map(paired_difference, samples)]) > 0.93


@pytest.mark.parametrize(
    ("right", "problems", "constant", "verdict"),
    [
        (10, 31, 10 / 31, "no better"),
        (0, 16, 0, "no better"),
        (5, 5, 1, "no better"),
        (11, 31, 10 / 31, "doubtful"),
        (16, 31, 10 / 31, "better"),
        (4, 16, 1 / 16, "better"),
        (1, 16, 0, "better"),
    ],
)
def test_a_score_must_beat_the_constant_answer_by_more_than_luck(right, problems, constant, verdict):
    assert against_constant(right, problems, constant) == verdict
