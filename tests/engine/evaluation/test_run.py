import pytest

from branchwise.engine import BestOfN, Greedy, Strategy
from branchwise.engine.evaluation.run import difference, evaluate, read_predictions
from branchwise.engine.files import replacing
from branchwise.engine.problem import Problem
from branchwise.engine.statistics import proportion
from support.fakes import scripted_engine

PROBLEMS = [Problem(str(number), f"q{number}", str(1 + number % 2)) for number in range(10)]


def test_a_problem_that_is_too_long_fails_alone_and_counts_as_wrong(tmp_path):
    problems = [*PROBLEMS[:3], Problem("long", "?" * 500, "1")]
    summary = evaluate(scripted_engine(["so 1"], context=100), problems, Strategy(Greedy()), tmp_path)
    rows = list(read_predictions(tmp_path))
    assert [row["correct"] for row in rows] == [True, False, True, False]
    assert "too long" in rows[3]["error"]
    assert (summary.accuracy, summary.failed_problems, summary.generated_tokens) == (0.5, 1, 15)
    assert summary.flops == 2 * 1000 * 3 * (3 + 4)  # the prompt, and every sampled token but the last


def test_an_interrupted_run_leaves_no_accuracy_and_resumes_to_the_same_predictions(tmp_path):
    engine, strategy = scripted_engine(["so 1", "so 2"]), Strategy(BestOfN(3))

    def interrupt(done, total):
        if done == 4:
            raise RuntimeError

    with pytest.raises(RuntimeError):
        evaluate(engine, PROBLEMS, strategy, tmp_path / "cut", 1, interrupt)
    assert not (tmp_path / "cut/predictions.jsonl").exists()
    assert evaluate(engine, PROBLEMS, strategy, tmp_path / "cut").resumed_problems == 4
    evaluate(engine, PROBLEMS, strategy, tmp_path / "whole")
    assert list(read_predictions(tmp_path / "cut")) == list(read_predictions(tmp_path / "whole"))


def test_a_difference_is_paired_by_problem(tmp_path):
    for name in "12":
        evaluate(scripted_engine([f"so {name}"]), PROBLEMS[:9], Strategy(Greedy()), tmp_path / name)
    gain = difference(tmp_path / "1", tmp_path / "2")
    assert gain.low < 0 < gain.value == pytest.approx(1 / 9)
    assert difference(tmp_path / "1", tmp_path / "1") == (0, 0, 0)


def test_the_interval_is_wilsons():
    assert proportion(20, 40) == pytest.approx((0.5, 0.352, 0.648), abs=1e-3)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as scratch:
            scratch.write_text("ne")
            raise RuntimeError

    (tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
