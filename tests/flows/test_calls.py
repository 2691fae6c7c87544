"""Problems with tools go through train-prm and evaluate, with no setting but the file."""

import json

from branchwise.flows.cli import main
from support.labels import learnable, write_rows


def test_a_head_is_trained_and_evaluated_on_calls(tiny, tmp_path):
    parameters = {"type": "dict", "properties": {"side": {"enum": [1, 2]}}, "required": ["side"]}
    offered = {"function": [{"name": "pick", "parameters": parameters}], "tool_choice": "required"}
    rows = [
        {"question": [[{"role": "user", "content": row.question}]], "ground_truth": [{"pick": {"side": [2]}}]} | offered
        for row in learnable(24, 1)
    ]
    common = [f"model.name={tiny}", f"data.path={write_rows(tmp_path / 'calls.jsonl', rows)}", "prompt.max_tokens=80"]
    training = ["verifier=head", "labels.solutions=4", "gate.required=false", "sampling.temperature=2"]
    main(["train-prm", *common, *training, f"output={tmp_path / 'head'}"])
    searching = ["verifier=head", f"verifier.uri={tmp_path / 'head/model'}", "search=best_of_n", "search.n=6"]
    searching += ["vote=best", "budget=600", "sampling.temperature=2", "data.split=test"]
    main(["evaluate", *common, *searching, f"output={tmp_path / 'run'}"])
    predictions = list(map(json.loads, (tmp_path / "run/predictions.jsonl").read_text().splitlines()))
    assert {row["solutions"] for row in predictions} == {6}
    assert any(row["correct_solutions"] < 6 for row in predictions)
    assert {row["predicted"] for row in predictions} == {'[{"arguments": {"side": 2}, "name": "pick"}]'}
    assert all(row["correct"] for row in predictions)
