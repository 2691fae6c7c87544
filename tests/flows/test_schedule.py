"""Schedules on a real Prefect server."""

import re
import socket
import time
from contextlib import contextmanager

import httpx
import mlflow
import pytest

from branchwise.flows.cli import main
from support.coin import save_coin, save_coin_head
from support.labels import learnable, write_rows
from support.processes import processes_using, start

NIGHTLY = "schedule.jobs.nightly-evaluation"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([f"{NIGHTLY}.cron=daily at 2"], "nightly-evaluation.cron cannot be 'daily at 2'"),
        ([f"{NIGHTLY}.timezone=Mars/Base"], "timezone cannot be 'Mars/Base'"),
        ([f"{NIGHTLY}.overrides=['budgte=3']"], "job nightly-evaluation: There is no setting budgte"),
        (["data.path=absent.csv"], "job nightly-evaluation: .*absent.csv"),
        ([f"{NIGHTLY}=null", "schedule.jobs.weekly-retraining=null"], "nothing to serve"),
        (["pause"], "pause|resume|remove NAME"),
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

    def newest():
        return store.search_runs([store.get_experiment_by_name("branchwise-evaluate").experiment_id])[0]

    with serving(home, settings) as prefect:
        fired = until(
            lambda: [run for run in prefect.runs() if run["state_type"] in ("COMPLETED", "FAILED", "CRASHED")]
        )
        assert (fired[0]["state_type"], fired[0]["auto_scheduled"]) == ("COMPLETED", True), fired[0]["state"]
        paused = start(home, "schedule", "pause", "nightly-evaluation", PREFECT_API_URL=prefect.url).communicate()[0]
        assert re.search(r"nightly-evaluation.*paused\s+weekly-retraining.*on", paused)
        until(lambda: not any(run["state_type"] in ("PENDING", "RUNNING") for run in prefect.runs()))
    baseline = newest()
    assert (baseline.info.status, baseline.data.metrics["accuracy"] > 0.8) == ("FINISHED", True)

    with serving(home, [*settings, "seed=1"]) as prefect:
        assert prefect.deployment("scheduled-evaluation/nightly-evaluation")["paused"]
        assert prefect.trigger("scheduled-evaluation/nightly-evaluation", times=2) == ["CANCELLED", "COMPLETED"]
        unchanged = newest()
        assert (unchanged.data.params["seed"], unchanged.data.tags["verdict"]) == ("1", "within noise")
        assert (unchanged.data.tags["baseline_run_id"], prefect.alarms()) == (baseline.info.run_id, [])

        store.set_registered_model_alias("coin", "champion", "2")
        assert prefect.trigger("scheduled-evaluation/nightly-evaluation") == ["FAILED"]
        worse, [alarm] = newest(), until(prefect.alarms)
        assert (worse.info.status, worse.data.params["verifier.uri"]) == ("FAILED", "models:/coin/2")
        assert (alarm["run_id"], alarm["baseline_run_id"]) == (worse.info.run_id, unchanged.info.run_id)
        assert alarm["gain_high"] < -0.5

        assert prefect.trigger("scheduled-retraining/weekly-retraining") == ["COMPLETED"]
        assert int(store.get_registered_model("tiny-head").aliases["champion"]) == 1
        left = start(home, "schedule", "remove", "weekly-retraining", PREFECT_API_URL=prefect.url).communicate()[0]
        assert ("nightly-evaluation" in left, "weekly-retraining" in left) == (True, False)


class Prefect:
    def __init__(self, url):
        self.url = url

    def post(self, route, **body):
        return httpx.post(self.url + route, json=body, timeout=60).raise_for_status().json()

    def deployment(self, name):
        return httpx.get(f"{self.url}/deployments/name/{name}", timeout=60).raise_for_status().json()

    def runs(self):
        return [run for run in self.post("/flow_runs/filter") if run["deployment_id"]]

    def trigger(self, name, times=1):
        """The states that the runs end in."""
        route = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        ids = {self.post(route)["id"] for _ in range(times)}

        def states():
            found = sorted(run["state_type"] for run in self.runs() if run["id"] in ids)
            return not {"SCHEDULED", "PENDING", "RUNNING"} & set(found) and found

        return until(states)

    def alarms(self):
        events = self.post("/events/filter", filter={"event": {"name": ["branchwise.evaluation.regressed"]}})["events"]
        return [event["payload"] for event in events]


@contextmanager
def serving(home, settings):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    process = start(home, "schedule", *settings, f"schedule.port={port}", PREFECT_RUNNER_POLL_FREQUENCY="2")
    try:
        lines = []
        assert any(lines.append(line) or "Serving until stopped" in line for line in process.stderr), lines
        yield Prefect(f"http://127.0.0.1:{port}/api")
    finally:
        process.terminate()
        print(*process.communicate(timeout=120))
    assert processes_using(home) == []


def until(found, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := found()):
        assert time.monotonic() < deadline
        time.sleep(1)
    return result
