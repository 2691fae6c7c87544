"""A replay on a pool gives what `evaluate` gives."""

from dataclasses import replace

import pytest

from branchwise.engine.evaluation.run import read_predictions
from branchwise.engine.tuning.candidates import searches_of
from branchwise.engine.tuning.outcomes import Replays
from support.evaluation import evaluate
from support.tuning import KNOWS_SEVEN, problems_with, scripted_pool

SOLUTIONS = ["add them\nso 8", "add them\nso 7", "guess\nso 9", "think it all over\nonce more\nso 7", "no idea"]
PROBLEMS = problems_with("7778")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = scripted_pool(tmp_path_factory.mktemp("pools"), "one", SOLUTIONS, PROBLEMS, KNOWS_SEVEN)
    pool.add_greedy(len(PROBLEMS), 10_000)
    pool.budget = 128
    pool.add_samples(len(PROBLEMS))
    return pool


@pytest.mark.parametrize("search", ["best_of_n", "early_stop", "adaptive"])
def test_the_first_order_is_the_real_search(pool, tmp_path, search):
    candidates = [each for each in searches_of(pool, None) if each.search == search and each.budget <= 64]
    assert candidates
    for number, outcome in enumerate(Replays().outcomes(pool, candidates, len(PROBLEMS))):
        (own,) = outcome.stages
        verifier = KNOWS_SEVEN if own.verifier == "given" else None
        strategy = replace(pool.setup.strategy, search=own.algorithm, verifier=verifier, budget=own.budget)
        evaluate(pool.engine, PROBLEMS, strategy, folder := tmp_path / str(number))
        rows = list(read_predictions(folder))
        assert outcome.right[:, 0].tolist() == [row["correct"] for row in rows]
        assert outcome.tokens[:, 0].tolist() == [row["generated_tokens"] for row in rows]
        assert outcome.flops[:, 0].sum() == pytest.approx(sum(row["flops"] for row in rows), rel=0.05)


def test_other_orders_take_other_samples_first(pool):
    (smallest, *_) = Replays().outcomes(pool, list(searches_of(pool, None)), len(PROBLEMS))
    assert (smallest.right.min(1) != smallest.right.max(1)).any()


def test_a_question_that_is_too_long_counts_as_wrong(tmp_path):
    problems = [*PROBLEMS[:1], replace(PROBLEMS[1], question="x" * 5000)]
    pool = scripted_pool(tmp_path, "one", ["so 7"], problems)
    pool.add_greedy(2, 10_000)
    pool.budget = 16
    pool.add_samples(2)
    outcomes = Replays().outcomes(pool, list(searches_of(pool, None)), 2)
    assert {tuple(each.by_problem) for each in outcomes} == {(1, 0)}
