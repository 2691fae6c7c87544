"""The public flows, in a team's own Prefect."""

import os
import subprocess
import sys

import pytest
from prefect import flow, get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from branchwise.engine.errors import InputError
from branchwise.flows import api
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.run_options import RunOptions
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.schedule.server import prefect_server
from branchwise.flows.tracking.lookup import search_runs
from branchwise.flows.tracking.tracker import client
from support.labels import learnable, shuffled, write_rows
from support.prefect_server import Prefect
from support.waiting import free_port, until


def test_an_alias_names_a_version_of_the_settings_own_verifier():
    config = compose_all(["verifier=prm", "verifier.uri=models:/ours/3"])[0]
    assert RunOptions(alias="next").apply(config).verifier.uri == "models:/ours@next"
    with pytest.raises(InputError, match="these settings use none"):
        RunOptions(alias="next").apply(compose_all([])[0])


@pytest.mark.process
def test_a_teams_flow_calls_ours_and_sees_edges_artifacts_and_a_refusal(small, tmp_path):
    noise = write_rows(tmp_path / "noise.jsonl", shuffled(learnable(30)))

    @flow
    def team():
        return api.evaluate(small, budget=24), api.train_prm([*small, f"labels.path={noise}"], return_state=True)

    connect()
    summary, trained = team()
    assert (summary["budget"], trained.name, trained.result()["promoted"]) == (24, "Refused", False)
    run_id = client().get_run(summary["mlflow_run_id"]).data.tags["prefect_flow_run_id"]
    with get_client(sync_client=True) as prefect:
        (ours,) = prefect.read_flow_runs(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
        table, link = sorted(
            prefect.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run_id]})),
            key=lambda artifact: artifact.type != "table",
        )
        rest = Prefect(str(prefect.api_url).rstrip("/"))
    assert ours.parent_task_run_id
    assert ("accuracy" in table.data, summary["mlflow_run_id"] in link.data) == (True, True)

    def edges():
        names = {task["id"]: task["name"].split("-")[0] for task in rest.call(f"/flow_runs/{run_id}/graph")}
        graph = rest.call(f"/flow_runs/{run_id}/graph")
        return {(names.get(up["id"]), names.get(task["id"])) for task in graph for up in task["upstream_dependencies"]}

    until(lambda: edges() == {("prepare", "search"), ("search", "publish")}, 60)


@pytest.mark.process
@pytest.mark.timeout(600)
def test_on_a_work_pool_a_run_takes_a_budget_and_no_code(small, tmp_path):
    command = [sys.executable, "-P", "-m", "prefect", "worker", "start", "--pool", "pool", "--type", "process"]
    with prefect_server(free_port()) as url:
        rest, fixed = Prefect(url), [*small, "+tags.pool=api"]
        rest.call(
            "/work_pools/",
            {"name": "pool", "type": "process", "base_job_template": ProcessWorker.get_default_base_job_template()},
        )
        api.evaluate.to_deployment(
            "ours", parameters={"overrides": fixed}, entrypoint_type=EntrypointType.MODULE_PATH
        ).apply(work_pool_name="pool")
        jobs = "schedule.jobs.weekly-retraining=null", "schedule.work_pool=pool"
        main(["schedule", *small, "verifier=none", "search=greedy", "+tags.pool=schedule", *jobs])
        worker = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PREFECT_WORKER_QUERY_SECONDS": "1"})
        try:
            assert rest.trigger("branchwise-evaluate/ours", budget=24) == "COMPLETED"
            assert rest.trigger("branchwise-evaluate/ours", overrides=[*fixed, "grader._target_=a.b"]) == "FAILED"
            assert (
                "keeps its overrides" in max(rest.runs(), key=lambda run: run["start_time"] or "")["state"]["message"]
            )
            assert rest.trigger("scheduled-evaluation/nightly-evaluation", budget=16) == "COMPLETED"
        finally:
            worker.kill()  # Prefect's worker does not always end on SIGTERM
            worker.wait(60)
    for tag, budget in {"api": "24", "schedule": "16"}.items():
        assert [run.data.params["budget"] for run in search_runs(f"tags.pool = '{tag}'")] == [budget]
