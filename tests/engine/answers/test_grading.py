import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from branchwise.engine.answers import equivalent, is_correct
from branchwise.engine.evaluation.data import DataConfig


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("1200", "It costs $1,200.", True),
        ("12", "The answer is 12.\nThat took 3 steps.", True),
        ("3", "The answer is 12.\nThat took 3 steps.", False),
        ("-4", "The answer is 4.", False),
        ("4", "7-4", True),
        ("0.6666666667", "The answer is 2/3.", True),
        ("0.67", "The answer is 2/3.", False),
        (r"2\sqrt{2}", r"So \boxed{\sqrt{8}}.", True),
        (r"2\sqrt{2}", r"So \boxed{2}.", False),
        (r"\text{east}", r"\boxed{\text{seat}}", False),
        ("0", "I do not know.", False),
    ],
)
def test_verdicts(gold, response, correct):
    assert is_correct(gold, response) == correct


@pytest.mark.timeout(120)
def test_a_tower_of_powers_gets_a_verdict_on_a_worker_thread_and_grading_goes_on():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_correct, "1", r"\boxed{9^{9^{9^{9^9}}}}").result()
        assert pool.submit(equivalent, "x+1", "1+x").result()


def test_every_gold_answer_of_math500_equals_itself(public_data):
    problems = DataConfig(path=str(public_data / "math500/test.jsonl")).load("all")
    assert len(problems) == 500
    assert [p.answer for p in problems if not is_correct(p.answer, rf"So it is $\boxed{{{p.answer}}}$.")] == []


def test_verdicts_agree_with_those_published_for_gsm8k_solutions(public_data):
    with (public_data / "gsm8k/example_model_solutions.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    pairs = [
        (is_correct(row["ground_truth"].rpartition("A:")[2].strip(), attempt["solution"]), attempt["is_correct"])
        for row in rows
        for attempt in row.values()
        if isinstance(attempt, dict) and "\nA:" in attempt["solution"]
    ]
    assert len(pairs) > 5000
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
