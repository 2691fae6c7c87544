from dataclasses import asdict

import pytest

from branchwise.engine import Greedy, InputError, Problem, Strategy
from branchwise.engine.evaluation.comparison import Evaluation, Point, cost_of, curves, difference
from branchwise.engine.evaluation.decision import Limits, best_within
from branchwise.engine.files import write_document
from support.evaluation import evaluate
from support.fakes import scripted_engine


def evaluation(right, problems=200, **summary):
    summary = {
        "data_digest": "d",
        "setup": {"search.width": "4", "verifier_id": "a"},
        "strategy": "beam",
        "budget": 1,
        "flops": problems,
        **summary,
    }
    return Evaluation("run", summary, {str(number): number in right for number in range(problems)})


@pytest.mark.parametrize(
    ("gained", "lost", "verdict"),
    [(0, 0, "within noise"), (5, 0, "within noise"), (6, 0, "better"), (30, 25, "within noise"), (3, 20, "worse")],
)
def test_a_difference_counts_only_beyond_noise(gained, lost, verdict):
    found = difference(evaluation(range(lost, 100 + gained)), evaluation(range(100)))
    assert (found.verdict, found.gain.value) == (verdict, pytest.approx((gained - lost) / 200))
    assert (found.gained, found.lost) == ([str(100 + n) for n in range(gained)], [str(n) for n in range(lost)])


@pytest.mark.parametrize("other", [{"data_digest": "e"}, {"problems": 199}])
def test_runs_on_different_problems_are_refused(other):
    with pytest.raises(InputError, match="different problems"):
        difference(evaluation([1], **other), evaluation([1]))


def test_a_run_with_a_part_missing_is_an_error_and_not_an_accuracy_over_the_rest(tmp_path):
    problems = [Problem(str(number), f"q{number}", "1") for number in range(4)]
    summary = evaluate(scripted_engine(["so 1"]), problems, Strategy(Greedy()), tmp_path)
    write_document(tmp_path / "summary.json", 1, asdict(summary))
    assert Evaluation.read(tmp_path, "run").accuracy == 1
    lines = (tmp_path / "predictions.jsonl").read_text().splitlines(keepends=True)
    for text, message in [("".join(lines[:3]), "3 of its 4"), (lines[0][:20], "damaged")]:
        (tmp_path / "predictions.jsonl").write_text(text)
        with pytest.raises(InputError, match=message):
            Evaluation.read(tmp_path, "run")


def test_seeds_are_averaged_and_other_settings_are_kept_apart():
    runs = [evaluation(range(n), budget=budget, flops=200 * budget) for n, budget in [(120, 4), (80, 1), (100, 1)]]
    assert curves([*runs, evaluation(range(50), setup={"search.width": "8", "verifier_id": "b"})]) == {
        "beam, search.width=4": [(1, pytest.approx(0.45)), (4, 0.6)],
        "beam, search.width=8": [(1, 0.25)],
    }
    retrained = evaluation([], setup={"search.width": "4", "verifier_id": "b"})
    assert list(curves([*runs, retrained])) == ["beam, verifier_id=a", "beam, verifier_id=b"]


def test_runs_on_different_problems_are_not_averaged_as_if_they_were_seeds():
    runs = [evaluation(range(180), data_digest="easy"), evaluation(range(20), data_digest="hard")]
    assert curves(runs) == {"beam, data easy": [(1, 0.9)], "beam, data hard": [(1, 0.1)]}


def test_the_cost_of_an_accuracy_is_interpolated_and_never_extrapolated():
    curve = [Point(1, 0.4), Point(4, 0.6), Point(16, 0.55)]
    assert [cost_of(accuracy, curve) for accuracy in (0.3, 0.5, 0.7)] == [
        (1, "at most"),
        (pytest.approx(2), "about"),
        (16, "over"),
    ]


def test_with_several_models_every_curve_names_its_own():
    runs = [
        evaluation([], strategy=strategy, setup={"model.name": model})
        for strategy, model in [("beam", "small"), ("greedy", "small"), ("greedy", "large")]
    ]
    assert list(curves(runs)) == ["beam, model.name=small", "greedy, model.name=small", "greedy, model.name=large"]
    assert list(curves(runs[:2])) == ["beam", "greedy"]


def test_a_curve_says_that_it_thinks_and_lists_no_settings_against_another_model():
    runs = [
        evaluation(
            [], strategy="majority", setup={"model.name": model, "prompt.thinking": thinks, "prompt.system": text}
        )
        for model, thinks, text in [("small", "false", "Solve it."), ("large", "true", "null")]
    ]
    assert list(curves(runs)) == ["majority, model.name=small", "majority, model.name=large, prompt.thinking=true"]


@pytest.mark.parametrize(("flops", "best"), [(999, 0), (1001, 0), (900, 1)])
def test_a_tie_is_not_decided_by_the_flops_that_timing_can_move(flops, best):
    figures = {"constant_accuracy": 0.1, "generated_tokens": 50}
    runs = [evaluation(range(100), flops=each, **figures) for each in (1000, flops)]
    assert best_within(runs, Limits()) == best
