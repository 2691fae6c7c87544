"""What `record_registered.py` has recorded opens, whole, in this release."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pytest

from branchwise.flows.tracking.connection import store_folder
from branchwise.flows.tracking.tracker import Tracker, client

HERE = Path(__file__).parent


@pytest.fixture(autouse=True, params=sorted(HERE.glob("registered-*")), ids=lambda path: path.name)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    shutil.copytree(HERE / "version-1/generator", "generator")


def test_mlflow_loads_the_head_and_it_gives_the_scores_that_it_gave():
    rows = json.loads(Path("scores.json").read_text())
    found = mlflow.pyfunc.load_model("model").predict(
        [{key: row[key] for key in ("question", "steps")} for row in rows]
    )
    for key in "step_scores", "score":
        np.testing.assert_allclose([row[key] for row in found], [row[key] for row in rows], atol=5e-3)


def test_inputs_that_waited_for_mlflow_are_delivered():
    shutil.copytree("outbox", store_folder() / "outbox", dirs_exist_ok=True)
    inputs = client().get_run(Tracker("1" * 32).run_id).inputs
    assert [each.dataset.name for each in inputs.dataset_inputs] == ["problems"]
    assert [each.model_id for each in inputs.model_inputs] == ["m-" + "2" * 32]
