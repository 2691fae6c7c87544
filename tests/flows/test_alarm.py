"""The nightly alarm, on simulated systems: each problem has a chance of being solved, drawn anew every night."""

import numpy as np
import pytest

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.flows.schedule.alarm import _chance_of_so_few, judge


def verdicts(chances, seed=0, pinned=False):
    """Yields a verdict for each night, or row of `chances`, but the first. It keeps nights as a schedule does."""
    nights = []
    for row in np.random.default_rng(seed).random(np.shape(chances)) < chances:
        tonight = Evaluation("", {"data_digest": ""}, dict(enumerate(row.tolist())))
        if nights:
            yield (verdict := judge(tonight, nights, lambda run: run, pinned).verdict)
            if verdict == "worse":
                continue
            if verdict == "better" and not pinned:
                nights = []
        nights.append(tonight)


def first_alarm(chances, seed=0):
    return next((night for night, verdict in enumerate(verdicts(chances, seed), 1) if verdict == "worse"), None)


def solving(*counts):
    """A system that always solves the first so many of 40 problems."""
    return np.arange(40) < np.array(counts)[:, None]


def mixed(seed, nights, problems=40):
    """An unchanged system with easy, hard and doubtful problems."""
    return np.tile(np.random.default_rng([seed, 1]).beta(0.7, 0.5, problems), (nights, 1))


@pytest.mark.parametrize("pinned", [False, True])
def test_losing_five_of_forty_a_night_raises_it_on_the_second_night_and_keeps_it_up(pinned):
    assert list(verdicts(solving(*range(40, -1, -5)), pinned=pinned)) == ["within noise"] + ["worse"] * 7


@pytest.mark.parametrize("every", [1, 7, 30])
def test_losing_one_problem_at_a_time_raises_it_at_the_sixth_however_slowly(every):
    assert first_alarm(solving(*np.repeat(range(40, 30, -1), every))) == 6 * every


def test_it_stays_up_until_the_system_recovers_and_then_works_as_before():
    found = list(verdicts(solving(*[40] * 3, *[33] * 50, 40, 33)))
    assert found == ["within noise"] * 2 + ["worse"] * 50 + ["within noise", "worse"]


def test_a_gain_raises_the_baseline_and_a_small_one_hides_no_drop():
    assert list(verdicts(solving(20, 35, 31, 27))) == ["better", "within noise", "worse"]
    assert list(verdicts(solving(*[20] * 9, *[24] * 9, 17)))[-2:] == ["within noise", "worse"]


def test_a_problem_that_a_run_left_out_is_left_out_of_the_comparison():
    before = Evaluation("", {"data_digest": ""}, dict.fromkeys(range(40), True))
    after = Evaluation("", {"data_digest": "", "left_out_problems": 10}, dict.fromkeys(range(30), False))
    assert judge(after, [before], lambda run: run, False).verdict == "worse"


def test_an_unchanged_system_is_quiet():
    assert first_alarm(solving(*[25] * 100)) is None
    assert sum(first_alarm(mixed(seed, 60), seed) is not None for seed in range(60)) <= 3


def test_a_slow_decline_under_noise_is_caught_before_a_third_of_the_accuracy_is_gone():
    decline = 1 - 0.01 * np.arange(67)[:, None]
    nights = [first_alarm(mixed(seed, 67) * decline, seed) for seed in range(30)]
    assert None not in nights
    assert np.median(nights) < 33


def test_the_chance_is_exact():
    right = np.array([[1, 1, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0]], bool)
    assert _chance_of_so_few(right, 1) == pytest.approx(1 / 4 * 1 / 2)
    assert _chance_of_so_few(right, 2) == pytest.approx(1 / 2 * 1 / 6)
