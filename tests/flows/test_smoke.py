"""`pipeline=smoke` as a user runs it: a real model, a new home, and its own process."""

import json
import os
import subprocess
import sys

import mlflow
import psutil
import pytest


@pytest.mark.model
@pytest.mark.process
@pytest.mark.timeout(1200)
def test_the_smoke_pipeline_runs_every_stage_and_leaves_no_process(tmp_path):
    home = str(tmp_path / "home")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT_", "MLFLOW_"))}
    command = [sys.executable, "-m", "branchwise.flows", "pipeline", "pipeline=smoke", "output=out"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment | {"BRANCHWISE_HOME": home}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    left = [process for process in psutil.process_iter() if _uses(process, home)]
    assert left == []

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert list(summary["verifiers"]) == ["head", "prm", "prm-fp8"]
    assert list(summary["evaluations"]) == ["greedy", "majority", "head", "prm", "prm-fp8"]
    assert len({row["data_digest"] for row in summary["evaluations"].values()}) == 1
    assert not any(row["problems_seen_in_training"] for row in summary["evaluations"].values())
    assert "95% interval" in done.stdout
    store = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    experiment = store.get_experiment_by_name("branchwise-pipeline").experiment_id
    nested = store.search_runs([experiment], f"tags.mlflow.parentRunId = '{summary['mlflow_run_id']}'")
    assert [run.info.status for run in nested] == ["FINISHED"] * 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "out"]


def _uses(process, home):
    try:
        return process.environ().get("BRANCHWISE_HOME") == home
    except psutil.Error:
        return False
