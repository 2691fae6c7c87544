from dataclasses import replace

import numpy as np
import pytest

from branchwise.engine import BestOfN, Greedy, InputError
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.tuning.candidates import Candidate
from branchwise.engine.tuning.choice import choose
from branchwise.engine.tuning.outcomes import Outcome
from branchwise.engine.tuning.race import Race, Rules
from branchwise.engine.tuning.selection import best_buy, frontier, picks
from support.fakes import Rule
from support.tuning import KNOWS_SEVEN, problems_with, scripted_pool

PROBLEMS = problems_with("7778" * 8)
LARGE = 10**9  # parameters, so that a token takes 2 GFLOP. A greedy answer runs about 9 tokens


def tuned(pools, cap=10**6, search=None, **limits):
    race = Race(pools, Rules(Limits(**limits), 4, cap, search))
    race.decode_greedily()
    race.sample()
    return choose(race)


def test_a_search_is_picked_where_it_gains_and_a_setup_that_is_behind_or_too_dear_gets_no_pool(tmp_path):
    def pools():
        return [
            scripted_pool(tmp_path, "unsure", ["so 8", "so 7"], PROBLEMS, KNOWS_SEVEN, LARGE),
            scripted_pool(tmp_path, "wrong", ["so 1", "so 2"], PROBLEMS, parameters=LARGE),
            scripted_pool(tmp_path, "dear", ["so 7"], PROBLEMS, parameters=100 * LARGE),
        ]

    choice = tuned(first := pools(), max_gflop=60)
    (pick,) = choice.picks[0].stages
    assert (pick.setup, pick.verifier, choice.greedy.stages[0].setup) == ("unsure", "given", "unsure")
    assert choice.picks[0].accuracy > 0.6 > 0.25 == choice.greedy.accuracy
    assert all(each.gflop <= 60 for each in choice.picks)
    assert [(len(pool.greedy), len(pool.samples)) for pool in first] == [(32, 32), (16, 0), (16, 0)]
    assert choice.sampled_tokens == sum(sum(pool.sampled) for pool in first)

    assert tuned(again := pools(), max_gflop=60) == choice
    assert not any(pool.sampled for pool in again)


def test_greedy_is_picked_where_no_search_gains(tmp_path):
    choice = tuned([scripted_pool(tmp_path, "sure", ["so 7"], PROBLEMS, KNOWS_SEVEN)])
    assert choice.picks == (choice.greedy,)
    assert choice.greedy.stages[0].search == "greedy"


def test_a_budget_cuts_the_few_greedy_solutions_that_break_the_limit(tmp_path):
    pool = scripted_pool(tmp_path, "loops", ["so 7"], PROBLEMS)
    pool.add_greedy(32, 10**6)
    (solution,) = pool.greedy[0].solutions
    pool.greedy[0] = replace(pool.greedy[0], solutions=[replace(solution, tokens=[0] * 96)])
    pick = tuned([pool], max_tokens=6).picks[0]
    assert (pick.label, pick.tokens) == ("loops with greedy decoding, budget 32", (31 * 5 + 32) / 32)


def test_nothing_is_picked_where_nothing_fits(tmp_path):
    pools = [
        scripted_pool(tmp_path, name, [text], PROBLEMS) for name, text in [("long", "so it is 7"), ("short", "so 7")]
    ]
    choice = tuned(pools, max_tokens=2)
    assert (choice.picks, choice.greedy.stages[0].setup, choice.problems) == ((), "short", 16)


@pytest.mark.parametrize(("limits", "stages"), [({}, ["small", "large"]), ({"max_latency": 1000}, ["small"])])
def test_a_model_that_is_over_the_limit_answers_what_a_cheap_one_is_unsure_of(tmp_path, limits, stages):
    knows = Rule(lambda node: 0.9 if int(node.root.text.split()[-1]) % 4 == 3 else 0.1)
    small = scripted_pool(tmp_path, "small", ["so 8"], PROBLEMS, knows, LARGE)
    large = scripted_pool(tmp_path, "large", ["so 7"], PROBLEMS, parameters=20 * LARGE)
    pick = tuned([small, large], search=Greedy(), max_gflop=300, **limits).picks[0]
    assert [each.setup for each in pick.stages] == stages
    assert limits or (pick.accuracy, pick.stages[0].threshold, pick.tokens) == (1, 0.9, 5 * 1.75)


@pytest.mark.parametrize("cap", [500, 900, 1400])
def test_the_training_side_keeps_within_its_share_of_the_cap(tmp_path, cap):
    pools = [scripted_pool(tmp_path, name, ["so 8", "so 7"], PROBLEMS, KNOWS_SEVEN, max_tokens=12) for name in "ab"]
    choice = tuned(pools, cap)
    assert 0 < sum(sum(pool.sampled) for pool in pools) == choice.sampled_tokens <= 0.6 * cap


def test_a_setup_that_has_stopped_does_not_hold_the_others_to_its_few_problems(tmp_path):
    short = scripted_pool(tmp_path, "short", ["so 7"], PROBLEMS, max_tokens=8)
    long = scripted_pool(tmp_path, "long", ["so it may well be that it is 1"], PROBLEMS, max_tokens=960)
    long.setup = replace(long.setup, strategy=replace(long.setup.strategy, budget=960))
    choice = tuned([long, short], cap=4400, search=Greedy(), max_tokens=8)
    assert 8 <= len(long.greedy) < 16
    assert choice.problems == 32


def test_the_baseline_of_a_vote_of_n_takes_n_too(tmp_path):
    pool = scripted_pool(tmp_path, "one", ["so 8", "so 7", "so 7"], problems_with("7" * 32))
    pick = tuned([pool], search=BestOfN(3)).picks[0]
    assert (pick.majority,) == pick.stages
    assert "majority voting, n 3" in pick.label


def test_a_cap_that_leaves_no_room_is_refused_before_any_sampling(tmp_path):
    pool = scripted_pool(tmp_path, "one", ["so 7"], PROBLEMS)
    with pytest.raises(InputError, match=r"tune\.max_tokens=100 is too few"):
        tuned([pool], cap=100)
    assert not pool.sampled


def outcome(name, right, tokens):
    arrays = [np.array([[at in right] for at in range(400)], float), *np.full((4, 400, 1), float(tokens))]
    return Outcome((Candidate(name, "greedy", 1),), *arrays)


@pytest.mark.parametrize(
    ("dear", "best"),
    [(range(20, 223), "cheap"), (range(20, 230), "dear"), (range(203), "dear")],
    ids=["a lucky lead", "a lead worth having", "a small lead beyond noise"],
)
def test_a_lead_within_noise_is_not_paid_for(dear, best):
    assert best_buy([outcome("dear", dear, 9), outcome("cheap", range(200), 1)]).stages[0].setup == best


def test_fallbacks_are_ever_cheaper_and_on_the_frontier():
    outcomes = [outcome(str(cost), range(right), cost) for cost, right in [(1, 100), (2, 90), (3, 200), (9, 300)]]
    assert [each.costs[2] for each in frontier(outcomes)] == [1, 3, 9]
    assert [each.costs[2] for each in picks(outcomes, Limits(max_tokens=8))] == [3, 1]
