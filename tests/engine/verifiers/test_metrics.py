from dataclasses import replace
from random import Random

import pytest

from branchwise.engine import Choice, Math
from branchwise.engine.verifiers.gate import GateConfig, agreement, judge, judge_perfect, judge_quantized
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import Scored
from branchwise.engine.verifiers.threshold import calibrate_threshold, first_error
from support.labels import learnable


def measured(rows, scores):
    return measure(rows, [Scored(steps, steps[-1]) for steps in scores], Math())


def report(signal, problems=40):
    rng, rows = Random(0), learnable(problems)
    return measured(rows, [[(signal * label + rng.random()) / (1 + signal) for label in row.labels] for row in rows])


def test_auroc_within_a_problem_gives_nothing_for_knowing_which_problems_are_hard():
    verdicts = {"easy": [True, True, True, False], "hard": [True, False, False, False]}
    rows = [Labelled(name, (f"so {int(v)}",), (v,), correct=v) for name, found in verdicts.items() for v in found]
    metrics = measured(rows, [[0.75]] * 4 + [[0.25]] * 4).metrics
    assert (metrics["auroc_within"], metrics["step_auroc"], metrics["calibration_error"]) == (0.5, 0.75, 0)


def test_an_orm_gets_no_credit_for_the_unfinished_solutions_that_it_cannot_score():
    rows = [Labelled("q", ("so 1",), (right,), correct=right, finished=right) for right in (True, False)]
    assert "auroc_within" not in measured(rows, [[0.5], [None]]).metrics


def test_variants_of_one_question_are_one_piece_of_evidence():
    rows = [
        Labelled(f"add {n} and 1", ("so 1",), (right,), correct=right) for n in range(20) for right in (True, False)
    ]
    metrics = measured(rows, [[0.9], [0.1]] * 20).metrics
    assert (metrics["mixed_problems"], metrics["auroc_within"]) == (1, 1)
    assert metrics["auroc_within_low"] < 0.5


def test_lift_is_weighted_voting_minus_majority_voting():
    rows = [Labelled("q", (f"so {answer}",), (answer == 7,), correct=answer == 7) for answer in (1, 1, 7)]
    metrics = measured(rows, [[0.2], [0.2], [0.9]]).metrics
    assert (metrics["majority_accuracy"], metrics["weighted_accuracy"], metrics["lift"]) == (0, 1, 1)


@pytest.mark.parametrize("answers", [(7, 1), (7, 7)], ids=["two answers", "one answer with a faulty solution"])
@pytest.mark.parametrize("order", [1, -1], ids=["right first", "wrong first"])
def test_a_tied_vote_is_worth_the_same_in_any_order_of_the_rows(answers, order):
    rows = [Labelled("q", (f"so {n}",), (v,), correct=v) for n, v in zip(answers, (True, False), strict=True)][::order]
    blind, seeing = (measured(rows, scores[::order]).metrics for scores in ([[0.5], [0.5]], [[0.9], [0.1]]))
    assert (blind["majority_accuracy"], blind["weighted_accuracy"], blind["lift"]) == (0.5, 0.5, 0)
    assert seeing["lift"] == 0.5


@pytest.mark.parametrize(("kind", "mixed"), [("value", 0), ("step", 1)])
def test_an_unfinished_solution_counts_only_where_its_steps_are_labelled(kind, mixed):
    rows = [Labelled("q", ("so 1",), (right,), kind, correct=right, finished=right) for right in (True, False)]
    assert measured(rows, [[0.9], [0.1]]).metrics["mixed_problems"] == mixed


def test_first_error_f1_is_the_harmonic_mean_over_faulty_and_clean_solutions():
    faulty, clean = Labelled("q", ("a", "b", "c"), (True, False, None)), Labelled("q", ("a",), (True,))
    scores = [[0.9, 0.1, 0.9], [0.1, 0.1, 0.1], [0.9, 0.9, 0.1], [0.9, 0.9, 0.9], [0.9]]
    assert measured([faulty] * 4 + [clean], scores).metrics["first_error_f1"] == pytest.approx(2 * 0.25 / 1.25)


def test_a_position_with_no_label_counts_in_no_step_metric():
    rows = [replace(row, labels=(None, *row.labels[1:])) for row in learnable(3)]
    low, high = (measured(rows, [[first, 0.4, 0.6]] * len(rows)) for first in (0.0, 1.0))
    assert (low, low.metrics["steps"]) == (high, 2 * len(rows))


@pytest.mark.parametrize(
    ("candidate", "champion", "passed", "reason"),
    [
        ((0.5,), None, True, "no champion"),
        ((0.0,), None, False, "not significantly above chance"),
        ((0.5,), (0.5,), True, "no worse"),
        ((0.3,), (0.5,), False, "below the champion"),
        ((5.0, 3), None, False, "Only 3"),
    ],
)
def test_the_gate(candidate, champion, passed, reason):
    verdict = judge(report(*candidate), champion and report(*champion))
    assert verdict.passed == passed
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("quantized", "passed"), [([0.48, 0.5, 0.53], True), ([0.5, 0.5, 0.5], False), ([0.1, 0.2, 0.3], False)]
)
def test_fp8_passes_only_with_the_same_ranks_and_little_drift(quantized, passed):
    assert judge_quantized(agreement([[0.49, 0.5, 0.51]], [quantized]), GateConfig()).passed == passed


def test_the_first_error_is_found_under_a_given_threshold():
    rows = [Labelled("q", ("a", "b"), labels) for labels in [(True, False), (True, True)]]
    scored = [Scored(scores, None) for scores in [(0.9, 0.695), (0.9, 0.9)]]
    usual, given = (measure(rows, scored, Math(), threshold).metrics for threshold in (0.5, 0.8))
    assert (usual["first_error_f1"], usual["best_threshold"], given["first_error_f1"]) == (0, 0.7, 1)


def choices(problems, rng, start=0):
    """B is right in most problems, and each sample picks a letter at random."""
    rows = []
    for row in learnable(problems, 1, start=start):
        gold = rng.choices("ABCD", [2, 6, 1, 1])[0]
        for letter in rng.choices("ABCD", k=6):
            right = letter == gold
            rows.append(Labelled(row.question, (f"The answer is {letter}.",), (right,), "value", correct=right))
    return rows


@pytest.mark.parametrize("seed", range(5))
def test_a_fixed_ranking_of_the_letters_is_refused_and_a_verifier_that_knows_more_passes(seed):
    rng = Random(seed)
    gate, training = choices(60, rng), choices(180, rng, start=60)

    def verdict(score):
        return judge(measure(gate, [Scored([s], s) for s in map(score, gate)], Choice(), trained_on=training), None)

    fixed = verdict(lambda row: {"B": 0.6, "A": 0.2}.get(row.steps[0][-2], 0.1) + rng.random() / 20)
    assert (fixed.passed, "how common each answer is" in fixed.reason) == (False, True)
    assert verdict(lambda row: (row.correct + rng.random()) / 2).passed


def test_no_verifier_can_pass_where_one_answer_is_always_right():
    assert judge_perfect(learnable(8), Math(), []).passed
    assert "no room to beat it" in judge_perfect(learnable(30, constant=True), Math(), []).reason


@pytest.mark.parametrize("kind", ["step", "value"])
def test_the_threshold_lies_midway_between_right_and_wrong_steps(kind):
    rows = [Labelled("q", ("a", "b"), (True, right), kind, correct=right) for right in (True, False)]
    clean, faulty = Scored((0.95, 0.9), None), Scored((0.95, 0.7), None)
    assert (threshold := calibrate_threshold(rows, [clean, faulty])) == 0.81
    assert [first_error(each, threshold)["first_error"] for each in (clean, faulty)] == [None, 1]
    assert calibrate_threshold(rows, [clean, clean]) is None


def test_the_ranking_by_answer_does_not_know_how_an_answer_is_spelt():
    rows = [
        replace(row, steps=(row.steps[-1][-1] + ".0" * row.correct,), labels=(row.correct,)) for row in learnable(20)
    ]
    assert measured(rows, [[0.5]] * len(rows)).metrics["answers_auroc_within"] <= 0.5
