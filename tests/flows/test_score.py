import json
from pathlib import Path

import pytest

from branchwise.engine import Math
from branchwise.engine.problem import family
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.fit import misfit
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.flows.cli import main
from support.labels import learnable, write_rows
from support.reward_models import save_trl, trl_scores


def scored(capsys, *arguments):
    capsys.readouterr()
    main(["score", *map(str, arguments)])
    output, log = capsys.readouterr()
    return [json.loads(line) for line in output.splitlines()], log


def test_each_solution_gets_the_reward_models_scores_and_the_metrics_are_logged(tmp_path, capsys):
    rows, prm = learnable(3), save_trl(tmp_path / "prm")
    found, log = scored(capsys, write_rows(tmp_path / "labels.jsonl", rows), f"verifier.uri={prm}")
    assert [(row["prompt"], tuple(row["labels"])) for row in found] == [(row.question, row.labels) for row in rows]
    assert found[-1]["step_scores"] == pytest.approx(trl_scores(prm, rows[-1].question, rows[-1].steps), abs=1e-4)
    assert found[-1]["score"] == min(found[-1]["step_scores"])
    assert "step_auroc: " in log


def test_a_judge_and_a_users_verifier_read_the_steps_apart(tmp_path, tiny, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "by_lines.py").write_text(
        "from branchwise.engine import Verifier\n"
        "class Lines(Verifier):\n"
        "    async def score(self, node):\n"
        "        return 1 / len(node.response.splitlines())\n"
    )
    path = write_rows(tmp_path / "labels.jsonl", [{"prompt": "?", "completions": ["a", "b"], "labels": [True, False]}])
    assert scored(capsys, path, "verifier._target_=by_lines.Lines")[0][0]["step_scores"] == [1, 0.5]
    first, second = scored(capsys, path, "verifier=judge", f"model.name={tiny}")[0][0]["step_scores"]
    assert 0 < first != second < 1
    with pytest.raises(SystemExit, match="verifier=confidence cannot score"):
        scored(capsys, path)


@pytest.fixture
def arithmetic(tmp_path):
    prm, task = save_trl(tmp_path / "prm"), {"_target_": "branchwise.engine.Math"}
    Card("prm", "step", "\n", (family("count the baba"),), "trl", task=task, threshold=0.99).save(Path(prm))
    return f"verifier.uri={prm}"


def test_the_cards_threshold_finds_the_first_error_unless_another_is_given(arithmetic, tmp_path, capsys):
    path = write_rows(tmp_path / "labels.jsonl", learnable(3))
    found, log = scored(capsys, path, arithmetic)
    assert {(row["threshold"], row["first_error"]) for row in found} == {(0.99, 0)}
    assert "leave out 6 of the 18 solutions" in log
    assert {row["first_error"] for row in scored(capsys, path, "--threshold", 0.0001, arithmetic)[0]} == {None}


@pytest.mark.parametrize(
    ("question", "step", "reason"),
    [
        ("What is the capital of France?", "The answer is Paris.", "do not end in a number"),
        ("Which is even?\nA. 3\nB. 4", "The answer is B.", "multiple-choice"),
        ("Write a function.", "```python\ndef one(): return 1\n```", "are programs"),
    ],
)
def test_solutions_of_another_task_are_refused(arithmetic, tmp_path, capsys, question, step, reason):
    path = write_rows(tmp_path / "labels.jsonl", [{"prompt": question, "completions": [step], "labels": [True]}])
    with pytest.raises(SystemExit, match=f"trained on the task math.*{reason}"):
        scored(capsys, path, arithmetic)
    assert len(scored(capsys, path, "--any-task", arithmetic)[0]) == 1


@pytest.mark.parametrize("name", ["processbench/gsm8k.json", "prm800k/phase1_test.jsonl"])
def test_public_solutions_in_mathematics_fit_it(public_data, name):
    assert misfit(list(read_labels(public_data / name)), Math()) is None
