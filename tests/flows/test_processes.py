"""Commands as a user runs them: with a new home, in a process of their own."""

import json
import re
import sqlite3
from contextlib import closing

import mlflow
import psutil
import pytest

from support.processes import journal_size, processes_using, start
from support.waiting import until
from support.wheel import install_wheel


@pytest.mark.model
@pytest.mark.process
@pytest.mark.timeout(1200)
def test_the_smoke_pipeline_runs_every_stage_from_the_wheel_and_leaves_no_process(tmp_path, tmp_path_factory):
    home = tmp_path / "home"
    process = start(home, "pipeline", "pipeline=smoke", program=[install_wheel(tmp_path_factory.mktemp("wheel"))])
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert processes_using(home) == []

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert list(summary["verifiers"]) == ["head", "prm", "prm-fp8"]
    assert list(summary["evaluations"]) == ["greedy", "majority", "head", "prm", "prm-fp8", "deployed"]
    assert len({row["data_digest"] for row in summary["evaluations"].values()}) == 1
    assert not any(row["problems_seen_in_training"] for row in summary["evaluations"].values())
    assert "95% interval" in output
    store = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    experiment = store.get_experiment_by_name("branchwise-pipeline").experiment_id
    nested = store.search_runs([experiment], f"tags.mlflow.parentRunId = '{summary['mlflow_run_id']}'")
    assert [run.info.status for run in nested] == ["FINISHED"] * 10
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


@pytest.mark.process
def test_a_killed_sweep_leaves_nothing_running_and_goes_on_to_the_predictions_of_an_unbroken_run(tmp_path, small):
    home, command = tmp_path / "home", ["evaluate", *small, "data.limit=80", "concurrency=2"]
    process = start(home, *command, "-m", "seed=1,0")
    finished = until(lambda: (size := journal_size(tmp_path / "out/1/progress.db")) >= 20 and size, pause=0.02)
    assert len(processes_using(home)) > 1
    process.kill()
    process.communicate(timeout=60)
    assert psutil.wait_procs(processes_using(home), timeout=30)[1] == []
    assert "another budget" in start(home, *command, "budget=50", output="out/1").communicate()[1]

    outputs = []
    for words, output, folder in [(["-m", "seed=1,0"], "out", "out/1"), ([], "whole", "whole")]:
        process = start(home, *command, *words, output=output)
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
        rows = map(json.loads, (tmp_path / folder / "predictions.jsonl").read_text().splitlines())
        outputs.append([(row["id"], row["response"], row["correct"], row["generated_tokens"]) for row in rows])
    assert outputs[0] == outputs[1]
    assert finished <= json.loads((tmp_path / "out/1/summary.json").read_text())["resumed_problems"] < 80
    store = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    runs = store.search_runs([store.get_experiment_by_name("branchwise-evaluate").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    with closing(sqlite3.connect(home / "prefect/prefect.db")) as prefect:
        states = prefect.execute("SELECT state_type FROM flow_run UNION SELECT state_type FROM task_run").fetchall()
    assert ("CRASHED",) in states
    assert ("RUNNING",) not in states
