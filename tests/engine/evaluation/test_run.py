from dataclasses import replace
from itertools import combinations

import pytest

from branchwise.engine import BestOfN, Engine, Greedy, InputError, Math, Prompt, Strategy, Text
from branchwise.engine.evaluation.run import read_predictions
from branchwise.engine.evaluation.summary import pass_at
from branchwise.engine.files import atomic_write
from branchwise.engine.problem import Problem
from branchwise.engine.statistics import proportion
from support.evaluation import evaluate
from support.fakes import scripted_engine
from support.reports import read_rows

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


@pytest.mark.parametrize("killed_at", [1, 7])
def test_flops_do_not_depend_on_where_a_run_was_resumed(tmp_path, killed_at):
    solutions, strategy = ["add them\nso 1", "add them\nso 2", "guess\nso 1"], Strategy(BestOfN(), budget=300)
    problems = [replace(each, question=f"The same long instruction. {each.question}") for each in PROBLEMS]
    with pytest.raises(ZeroDivisionError):
        evaluate(scripted_engine(solutions), problems, strategy, tmp_path, 3, lambda done, _: 1 / (done - killed_at))
    evaluate(scripted_engine(solutions), problems, strategy, tmp_path, 3)
    warm = scripted_engine(solutions)
    measured = [warm.solve(problem.question, strategy).usage.flops for problem in problems]
    assert [row["flops"] for row in read_predictions(tmp_path)] == measured


def test_a_reply_with_no_answer_is_counted_apart(tmp_path):
    engine = scripted_engine(["so 1", "Hmm, I would rather not say anything at all.", "x" * 200], context=200)
    summary = evaluate(
        engine, [*PROBLEMS, Problem("long", "?" * 500, "1")], Strategy(BestOfN(1), task=Math()), tmp_path
    )
    starts = [row["response"][:1] for row in read_predictions(tmp_path)]
    counts = summary.unanswered_problems, summary.unfinished_problems, summary.failed_problems
    assert counts == (starts.count("H"), starts.count("x"), 1)
    assert (min(counts), summary.constant_accuracy) == (1, 6 / 11)


@pytest.mark.model
def test_a_cued_answer_is_graded_and_kept_out_of_the_response(smol, tmp_path):
    engine = Engine(smol.generator, Prompt(max_tokens=64, max_step_tokens=64, cue=True))
    problem = Problem("0", "What is the capital of France?", "Paris")
    summary = evaluate(engine, [problem], Strategy(Greedy(), task=Text()), tmp_path)
    (row,), (tree,) = read_predictions(tmp_path), read_rows(tmp_path / "trees.jsonl")
    assert (row["correct"], tree["nodes"][-1]["correct"], row["cue"] in row["response"]) == (True, True, False)
    assert 0 < summary.cue_tokens == row["cue_tokens"] < summary.generated_tokens


def test_accuracy_is_broken_down_by_difficulty(tmp_path):
    problems = [replace(problem, difficulty=["easy", "hard", None][int(problem.id) % 3]) for problem in PROBLEMS]
    levels = evaluate(scripted_engine(["so 1"]), problems, Strategy(Greedy()), tmp_path).by_difficulty
    assert {name: (level["problems"], level["accuracy"]) for name, level in levels.items()} == {
        "easy": (4, 2 / 4),
        "hard": (3, 1 / 3),
    }


@pytest.mark.parametrize(
    ("k", "solutions", "right"), [(1, 5, 2), (2, 5, 2), (4, 5, 2), (4, 3, 1), (2, 4, 0), (1, 0, 0)]
)
def test_pass_at_k_is_the_share_of_subsets_with_a_right_solution(k, solutions, right):
    subsets = list(combinations(range(solutions), min(k, solutions)))
    assert pass_at(k, solutions, right) == pytest.approx(
        sum(min(s, default=99) < right for s in subsets) / len(subsets)
    )


def test_pass_at_k_counts_every_finished_solution(tmp_path):
    summary = evaluate(scripted_engine(["so 1", "so 2"]), PROBLEMS, Strategy(BestOfN(4)), tmp_path)
    right = [row["correct_solutions"] for row in read_predictions(tmp_path)]
    assert list(summary.pass_at) == ["1", "2", "4"]
    assert 0 < summary.pass_at["1"] == pytest.approx(sum(right) / 40)
    assert summary.pass_at["1"] < summary.pass_at["4"] == sum(map(bool, right)) / 10


def test_a_solution_that_runs_on_is_a_wrong_attempt_and_one_cut_by_the_budget_is_none(tmp_path):
    evaluate(scripted_engine(["x" * 99], max_tokens=10), PROBLEMS[:1], Strategy(BestOfN(), budget=25), tmp_path)
    assert [(row["attempts"], row["correct_solutions"]) for row in read_predictions(tmp_path)] == [(2, 0)]


def test_a_users_grader_decides_and_its_mistakes_name_the_problem(tmp_path):
    def run(name, grader):
        return evaluate(
            scripted_engine(["yes it is so indeed"]), PROBLEMS, Strategy(Greedy()), tmp_path / name, 1, grader=grader
        )

    assert run("good", lambda problem, response: "yes" in response and problem.id < "3").accuracy == 0.3
    with pytest.raises(InputError, match="problem 0: division by zero"):
        run("raises", lambda problem, response: 1 / 0)
    with pytest.raises(InputError, match="on problem 0: It gave None"):
        run("forgets", lambda problem, response: None)


def test_the_interval_is_wilsons():
    assert proportion(20, 40) == pytest.approx((0.5, 0.352, 0.648), abs=1e-3)


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def write_half():
        with atomic_write(tmp_path / "file") as scratch:
            scratch.write_text("ne")
            raise RuntimeError

    (tmp_path / "file").write_text("old")
    with pytest.raises(RuntimeError):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
