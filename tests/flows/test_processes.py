"""Commands as a user runs them: with a new home, in a process of their own."""

import json
import os
import re
import subprocess
import sys

import mlflow
import psutil
import pytest


@pytest.mark.model
@pytest.mark.process
@pytest.mark.timeout(1200)
def test_the_smoke_pipeline_runs_every_stage_and_leaves_no_process(tmp_path):
    home = tmp_path / "home"
    process = start(home, "pipeline", "pipeline=smoke")
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert processes_using(home) == []

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert list(summary["verifiers"]) == ["head", "prm", "prm-fp8"]
    assert list(summary["evaluations"]) == ["greedy", "majority", "head", "prm", "prm-fp8"]
    assert len({row["data_digest"] for row in summary["evaluations"].values()}) == 1
    assert not any(row["problems_seen_in_training"] for row in summary["evaluations"].values())
    assert "95% interval" in output
    store = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    experiment = store.get_experiment_by_name("branchwise-pipeline").experiment_id
    nested = store.search_runs([experiment], f"tags.mlflow.parentRunId = '{summary['mlflow_run_id']}'")
    assert [run.info.status for run in nested] == ["FINISHED"] * 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "out"]


@pytest.mark.process
def test_sigterm_closes_the_run_and_leaves_no_process(tmp_path, small):
    process = start(home := tmp_path / "home", "evaluate", *small, "data.limit=5000", "concurrency=2")
    next(line for line in process.stderr if re.search(r"[1-9]\d* of 5000", line))
    process.terminate()
    assert "To resume" in process.communicate(timeout=120)[1]
    assert (process.returncode, processes_using(home)) == (143, [])
    run_id = json.loads((tmp_path / "out/run.json").read_text())["mlflow_run_id"]
    assert mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db").get_run(run_id).info.status == "KILLED"


def start(home, *arguments):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT_", "MLFLOW_"))}
    command = [sys.executable, "-m", "branchwise.flows", *arguments, "output=out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=home.parent, env=environment | {"BRANCHWISE_HOME": str(home)}, **pipes)


def processes_using(home):
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get("BRANCHWISE_HOME") == str(home)]
