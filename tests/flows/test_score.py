import json

import pytest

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
