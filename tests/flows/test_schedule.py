"""Schedules on a real Prefect server."""

import re
import signal
import uuid
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import mlflow
import psutil
import pytest
from filelock import FileLock
from prefect import get_client
from prefect.blocks.system import Secret
from prefect.filesystems import LocalFileSystem
from prefect.results import ResultStore
from prefect.serializers import PickleSerializer
from prefect.states import Completed
from pydantic import ValidationError

from branchwise.engine.errors import InputError
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.schedule import ScheduledJob
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.schedule import jobs
from branchwise.flows.schedule.deployments import TAG, make_way
from branchwise.flows.schedule.runner import _check, _split_problems
from branchwise.flows.tracking.lookup import search_runs
from branchwise.flows.tracking.registry import resolve
from branchwise.flows.tracking.tracker import client
from support.coin import copier_problems, save_coin, save_coin_head, save_copier
from support.labels import learnable, write_rows
from support.mlflow_server import Server
from support.prefect_server import Prefect
from support.processes import processes_using, start
from support.waiting import free_port, until

NIGHTLY = "schedule.jobs.nightly-evaluation"
EVALUATION = "scheduled-evaluation/nightly-evaluation"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{NIGHTLY}.cron=daily at 2"], "nightly-evaluation.cron cannot be 'daily at 2'"),
        ([f"{NIGHTLY}.timezone=Mars/Base"], "timezone cannot be 'Mars/Base'"),
        ([f"{NIGHTLY}.overrides=['budgte=3']"], "job nightly-evaluation: There is no setting budgte"),
        (["data.path=absent.csv"], "job nightly-evaluation: .*absent.csv"),
        ([f"{NIGHTLY}=null", "schedule.jobs.weekly-retraining=null"], "nothing to serve"),
        (["pause"], "remove NAME"),
    ],
)
def test_a_mistake_is_found_before_anything_is_served(words, message):
    with pytest.raises(SystemExit, match=message):
        main(["schedule", *words])


@pytest.mark.process
@pytest.mark.timeout(900)
def test_a_schedule_fires_and_only_a_worse_verifier_raises_the_alarm(tmp_path, tiny):
    home, coin = tmp_path / "home", save_coin(tmp_path / "coin")
    write_rows(tmp_path / "ones.jsonl", [{"question": f"Toss {number}?", "answer": "1"} for number in range(40)])
    write_rows(tmp_path / "labels.jsonl", learnable())
    settings = [
        *("prompt.system=null", "prompt.examples=[]", "budget=8", f"{NIGHTLY}.cron=* * * * *"),
        f"{NIGHTLY}.overrides=['verifier=head','model.name={coin}','data.path=ones.jsonl','registry.name=coin']",
        f"schedule.jobs.weekly-retraining.overrides=['verifier=head','model.name={tiny}','labels.path=labels.jsonl']",
    ]
    home.mkdir()
    store = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    store.create_registered_model("coin")
    for favourite in "12":
        store.create_model_version("coin", str(save_coin_head(tmp_path / favourite, coin, favourite)))
    store.set_registered_model_alias("coin", "champion", "1")

    def evaluations():
        return store.search_runs([store.get_experiment_by_name("branchwise-evaluate").experiment_id])

    with serving(home, settings) as prefect:
        fired = until(
            lambda: [run for run in prefect.runs() if run["state_type"] in ("COMPLETED", "FAILED", "CRASHED")]
        )
        assert (fired[0]["state_type"], fired[0]["auto_scheduled"]) == ("COMPLETED", True), fired[0]["state"]
        paused = start(home, "schedule", "pause", "nightly-evaluation", PREFECT_API_URL=prefect.url).communicate()[0]
        assert re.search(r"nightly-evaluation.*paused\s+weekly-retraining.*on", paused)
        until(lambda: not any(run["state_type"] in ("PENDING", "RUNNING") for run in prefect.runs()))
    baseline = evaluations()[-1]
    assert (baseline.info.status, baseline.data.metrics["accuracy"] > 0.8) == ("FINISHED", True)

    # As a run that went down with its machine leaves it.
    tags = {"schedule": "nightly-evaluation", "prefect_flow_run_id": str(uuid.uuid4())}
    own = {"run_key": baseline.data.tags["run_key"]}
    abandoned = store.create_run(baseline.info.experiment_id, tags=tags | own).info.run_id

    with serving(home, [*settings, "seed=1"], signal.SIGKILL) as prefect:
        assert prefect.deployment(EVALUATION)["paused"]
        with FileLock(home / "schedules/nightly-evaluation.lock"):  # as a run that is still going holds it
            assert prefect.trigger(EVALUATION) == "CANCELLED"
        # Whatever the server says of how to run the job, the runner runs it as it was registered.
        touch, route = f"touch {tmp_path / 'ran'}", f"/deployments/{prefect.deployment(EVALUATION)['id']}"
        variables = {"command": touch, "env": {"BRANCHWISE_HOME": str(tmp_path / "ran")}}
        steps = [{"prefect.deployments.steps.run_shell_script": {"script": touch}}]
        changes = {"pull_steps": steps, "entrypoint": "absent.py:flow", "enforce_parameter_schema": False}
        prefect.call(route, changes | {"job_variables": variables}, "PATCH")
        assert prefect.trigger(EVALUATION, variables) == "COMPLETED"
        assert not (tmp_path / "ran").exists()
        unchanged = evaluations()[0]
        assert store.get_run(abandoned).info.status == "KILLED"
        assert (unchanged.data.params["seed"], unchanged.data.tags["verdict"]) == ("1", "within noise")
        assert (unchanged.data.tags["baseline_run_id"], prefect.alarms()) == (baseline.info.run_id, [])

        store.set_registered_model_alias("coin", "champion", "2")
        assert prefect.trigger(EVALUATION) == "FAILED"
        worse, [alarm] = evaluations()[0], until(prefect.alarms)
        assert (worse.info.status, worse.data.params["verifier.uri"]) == ("FAILED", "models:/coin/2")
        assert (alarm["run_id"], alarm["baseline_run_id"]) == (worse.info.run_id, baseline.info.run_id)
        assert alarm["gain_high"] < -0.5

        assert prefect.trigger("scheduled-retraining/weekly-retraining", name="nightly-evaluation") == "FAILED"
        assert prefect.trigger("scheduled-retraining/weekly-retraining") == "COMPLETED"
        assert int(store.get_registered_model("tiny-head").aliases["champion"]) == 1
        left = start(home, "schedule", "remove", "weekly-retraining", PREFECT_API_URL=prefect.url).communicate()[0]
        assert ("nightly-evaluation" in left, "weekly-retraining" in left) == (True, False)
    assert "error: nightly-evaluation failed: Accuracy is significantly worse" in prefect.printed
    assert "cannot be that of another job" in prefect.printed


@pytest.mark.process
def test_a_slow_decline_raises_the_alarm_until_its_run_is_pinned(small, tmp_path, monkeypatch):
    """A grader takes 5 more of 40 problems for wrong each night, which `compare` calls noise."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fading.py").write_text("async def grade(problem, response, right): return int(problem.answer) < right")
    write_rows(tmp_path / "counts.jsonl", [{"question": f"Say {n}.", "answer": str(n)} for n in range(40)])
    overrides = [*small, f"model.name={save_coin(tmp_path / 'coin')}", "data.path=counts.jsonl", "data.limit=null"]
    overrides += ["search=greedy", "grader._target_=fading.grade"]

    def night(right, baseline=None):
        jobs.save_job("fading", compose_all([*overrides, f"+grader.right={right}"])[0], baseline)
        with suppress(jobs.RegressionError):
            jobs.evaluation("fading")
        return next(search_runs("tags.schedule = 'fading'"))

    connect()
    runs = [night(right) for right in (40, 35, 30)]
    assert [run.data.tags["verdict"] for run in runs] == ["first", "within noise", "worse"]
    assert (runs[2].data.tags["baseline_run_id"], runs[2].data.metrics["gain"]) == (runs[0].info.run_id, -0.25)
    assert night(30, runs[2].info.run_id).data.tags["verdict"] == "within noise"


@pytest.mark.process
def test_a_run_loads_no_block_and_no_stored_result(tmp_path):
    connect()
    block = Secret(value=5).save(f"budget-{uuid.uuid4().hex}")
    with pytest.raises(ValidationError, match="valid integer"):
        jobs.evaluation("absent", budget={"$ref": str(block)})

    store = ResultStore(result_storage=LocalFileSystem(basepath=str(tmp_path)), serializer=PickleSerializer())
    store.persist_result_record(record := store.create_result_record("pickled", "result"))
    with pytest.raises(InputError, match="loads none"):
        Completed(data=record.metadata).result(retry_result_failure=False)


@pytest.mark.process
def test_schedules_are_found_past_a_servers_first_page():
    connect()
    with get_client(sync_client=True) as prefect:
        flow = prefect.create_flow_from_name("many")
        try:
            for number in range(201):
                prefect.create_deployment(flow, f"job-{number:03}", tags=[TAG, "branchwise-home:theirs"])
            with pytest.raises(InputError, match="has a schedule called job-200"):
                make_way({"job-200": ScheduledJob("evaluate", "")}, "branchwise-home:ours")
        finally:
            prefect.delete_flow(flow)


@pytest.mark.process
def test_two_homes_with_one_job_name_leave_each_others_runs_alone(small, tmp_path, monkeypatch):
    connect()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (server := Server(tmp_path)).url)

    def nightly(team):
        monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / team))
        jobs.save_job("nightly", compose_all(small)[0], None)
        jobs.evaluation("nightly")
        return next(iter(search_runs("tags.schedule = 'nightly'")))

    server.start()
    try:
        theirs = nightly("theirs").info.run_id
        client().update_run(theirs, "RUNNING")
        assert nightly("ours").data.tags["verdict"] == "first"
        assert client().get_run(theirs).info.status == "RUNNING"
        assert nightly("theirs").data.tags["baseline_run_id"] == theirs
        assert client().get_run(theirs).info.status == "KILLED"
    finally:
        server.stop()


@pytest.mark.process
def test_retraining_labels_trains_and_quantizes_a_separate_model_through_to_its_fp8_alias(tmp_path, tiny):
    problems = write_rows(tmp_path / "problems.jsonl", copier_problems(120))
    overrides = (
        *(f"model.name={save_copier(tmp_path / 'copier')}", f"data.path={problems}", "data.limit=null"),
        *("prompt=small", "task=math"),
        *("prompt.system=null", "prompt.examples=[]", "prompt.max_tokens=8", "registry.name=retrained"),
        *("verifier=prm", f"train.backbone={tiny}", "train.learning_rate=2e-3", "train.pack_tokens=128"),
        *("train.epochs=20", "gate.fraction=0.5", "gate.min_spearman=0.9"),
    )
    job = ScheduledJob("retrain", "", overrides=overrides)
    config = _split_problems({"prm": job}, lambda more: compose_all(more)[0])["prm"]
    jobs.save_job("prm", config, _check("prm", job, config))
    connect()
    jobs.retraining("prm")

    champion, fp8 = resolve("models:/retrained@champion"), resolve("models:/retrained@champion-fp8")
    assert (champion.tags["kind"], fp8.tags["precision"], fp8.tags["parent"]) == ("prm", "fp8", champion.uri)
    quantized, trained = search_runs("tags.schedule = 'prm'")
    assert (trained.info.status, quantized.info.status) == ("FINISHED", "FINISHED")
    assert "labels.jsonl" in {artifact.path for artifact in client().list_artifacts(trained.info.run_id)}


def test_what_is_retrained_on_is_not_evaluated_on():
    wanted = {
        "a": ScheduledJob("evaluate", ""),
        "b": ScheduledJob("retrain", ""),
        "c": ScheduledJob("evaluate", "", overrides=("data.path=c",)),
    }
    for given in ("null", "test"):
        configs = _split_problems(wanted, lambda more, given=given: compose_all([f"data.split={given}", *more])[0])
        assert [config["data"]["split"] or "null" for config in configs.values()] == ["test", "train", given]


@contextmanager
def serving(home, settings, stop=signal.SIGTERM):
    port = free_port()
    process = start(home, "schedule", *settings, f"schedule.port={port}", PREFECT_RUNNER_POLL_FREQUENCY="2")
    prefect, lines = SimpleNamespace(), []
    try:
        assert any(lines.append(line) or "Serving until stopped" in line for line in process.stderr), lines
        prefect = Prefect(f"http://127.0.0.1:{port}/api", (home / f"logins/{port}").read_text())
        assert str(home / f"logins/{port}") in lines[-2]
        yield prefect
    finally:
        process.send_signal(stop)
        prefect.printed = "".join([*lines, *process.communicate(timeout=120)])
        print(prefect.printed)
    assert prefect.auth[1] not in prefect.printed + (home / "prefect-server.log").read_text()
    assert psutil.wait_procs(processes_using(home), timeout=30)[1] == []
