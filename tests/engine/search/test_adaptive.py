from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from branchwise.engine import Adaptive, BestOfN, Confidence, InputError
from support.arithmetic import math_strategy
from support.fakes import Rule, scripted_engine

FORK = ["start\ngood\nso 1", "start\nbad\nand on\nso 2", "other\ngood\nso 3"]
JUDGE = Rule(lambda node: 0.02 if "bad" in node.response else 0.3)


def texts(result):
    return {step.path: step.text for step in result.tree}


def test_a_greedy_solution_that_convinces_the_verifier_is_all_that_is_sampled():
    result = scripted_engine(FORK).solve("?", math_strategy(Adaptive(), Rule(lambda node: 0.95), 400))
    assert (result.answer, result.usage.generated_tokens) == ("1", len(FORK[0]) + 1)


def test_an_answer_that_is_as_likely_wrong_as_right_is_checked():
    result = scripted_engine(["so 1"]).solve("?", math_strategy(Adaptive(), Rule(lambda node: 0.5), 28))
    assert result.solutions == 2


@pytest.mark.parametrize(("verifier", "solutions"), [(None, 3), (Confidence(), 6)])
def test_scores_that_are_no_probabilities_do_not_settle_it_at_once(verifier, solutions):
    result = scripted_engine(["so 1"]).solve("?", math_strategy(Adaptive(), verifier, 100))
    assert result.solutions == solutions


def test_a_problem_with_no_convincing_answer_gets_the_whole_budget():
    engine = scripted_engine([f"so {number}" for number in range(100, 999)])
    assert engine.solve("?", math_strategy(Adaptive(), Rule(lambda node: 0.01), 300)).usage.generated_tokens == 300


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_a_bad_step_is_dropped_unfinished_and_drawn_again_from_the_step_before(retries):
    result = scripted_engine(FORK).solve("?", math_strategy(Adaptive(margin=9, retries=retries), JUDGE, 900))
    bad = [step for step in result.tree if step.text == "bad\n"]
    assert bad
    assert all(step.pruned for step in bad)
    assert "and on\n" not in texts(result).values()
    assert max(step.path[1] for step in result.tree if len(step.path) > 1) == retries


def test_nothing_is_dropped_for_being_weak_when_the_best_solution_is_weak_too():
    result = scripted_engine(FORK[1::-1]).solve("?", math_strategy(Adaptive(margin=9), Rule(lambda node: 0.02), 300))
    assert not any(step.pruned for step in result.tree)


@given(st.integers(0, 99), st.integers(1, 4))
def test_each_distinct_prefix_is_computed_once(seed, wave):
    solutions = ["\n".join([*steps, "so 7"]) for steps in product(["abc", "abdd", "e"], repeat=3)]
    result = scripted_engine(solutions).solve("?", math_strategy(Adaptive(margin=9, wave=wave), None, 400, seed=seed))
    steps, fed = texts(result), set()
    for step in result.tree:
        text = "".join(steps[step.path[:depth]] for depth in range(1, len(step.path) + 1))
        fed |= {text[:length] for length in range(1, len(text) + (step.stop != "budget"))}  # a last token is not fed
    assert result.usage.flops == 2 * 1000 * (result.usage.prompt_tokens + len(fed))
    assert result.usage.recomputed_tokens == 0


@given(st.integers(0, 99), st.sampled_from([14, 4096]))
def test_remembering_changes_no_tree(seed, pages):
    solutions = ["\n".join([*steps, f"so {len(steps[0])}"]) for steps in product(["abc", "abdd", "e"], repeat=3)]

    async def remembering(tree):
        tree.remember()
        await BestOfN()(tree)

    plain, frugal = (
        scripted_engine(solutions, pages, max_tokens=48).solve("?", math_strategy(search, budget=200, seed=seed))
        for search in (BestOfN(), remembering)
    )
    assert frugal.tree == plain.tree
    assert frugal.usage.flops < plain.usage.flops


@pytest.mark.parametrize("settings", [{"margin": 0}, {"keep": 1.5}, {"retries": -1}, {"wave": 0}])
def test_a_setting_out_of_range_is_named(settings):
    with pytest.raises(InputError, match=f"search.{next(iter(settings))}"):
        Adaptive(**settings)
