"""`train-prm` stops before it trains, and says why, when no verifier could pass the gate."""

from dataclasses import replace

import pytest

from branchwise.engine.errors import CannotPassError
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.train_prm.gate import check_gate_size
from branchwise.flows.train_prm.labels import training_problems
from support.labels import learnable, write_rows


def check(*overrides):
    settings = Settings.parse(compose_all(["task=math", *overrides])[0])
    check_gate_size(settings, [problem.question for problem in training_problems(settings)])


def test_too_few_problems_are_refused_before_any_sampling():
    check()
    check("train.problems=12", "gate.required=false")
    with pytest.raises(CannotPassError, match=r"only 6 of the 12"):
        check("train.problems=12")


def graded(verdict, **changes):
    rows = enumerate(learnable(40))
    return [replace(row, kind="value", labels=(verdict(at),) * 3, correct=verdict(at), **changes) for at, row in rows]


@pytest.mark.process
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (graded(lambda at: at == 0), "Only 1 of 240 solutions are right: the task or the prompt may not fit"),
        (graded(lambda at: at != 0), "too easy"),
        (graded(lambda at: False, finished=False), "240 of 240 solutions were cut off"),
        (learnable(constant=True), "how common each answer is"),
    ],
    ids=["hard", "easy", "cut off", "one answer"],
)
def test_labels_that_cannot_pass_stop_the_run_before_training(run, tmp_path, rows, cause):
    with pytest.raises(SystemExit, match=cause):
        run("train-prm", "out", "task=math", f"labels.path={write_rows(tmp_path / 'labels.jsonl', rows)}")
    assert not (tmp_path / "out/model").exists()


@pytest.mark.process
def test_a_gate_that_is_too_small_takes_half_of_the_labels(run, tmp_path):
    summary = run("train-prm", "out", "task=math", f"labels.path={write_rows(tmp_path / 'few.jsonl', learnable(24))}")
    assert (summary["promoted"], summary["metrics"]["gate"]["mixed_problems"]) == (True, 12)
    with pytest.raises(SystemExit, match=r"learned the task math.*registry\.name"):
        run("train-prm", "other", "task=text", f"labels.path={tmp_path / 'few.jsonl'}")
