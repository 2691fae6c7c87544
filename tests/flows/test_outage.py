"""Flows against a real MLflow server that is stopped, frozen and started again."""

import json
import signal
import socket
import time

import pytest

from branchwise.flows import evaluate
from branchwise.flows import sweep as sweeping
from branchwise.flows.cli import main
from branchwise.flows.process.home import home
from branchwise.flows.tracking.tracker import client, outbox
from branchwise.flows.train_prm import flow as train_prm
from support.labels import learnable, write_rows
from support.mlflow_server import Server

pytestmark = pytest.mark.process


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    yield (server := Server(tmp_path_factory.mktemp("server")))
    server.stop()


@pytest.fixture
def server(shared_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_server.url.replace("://", "://ann:hunter2@"))
    return shared_server


def before(patch, module, name, action):
    original = getattr(module, name)
    patch.setattr(module, name, lambda *arguments: (action(), original(*arguments))[1])


def sweep(small, folder, *overrides):
    main(["evaluate", *small, "-m", "seed=0,1", f"output={folder}", f"experiment={folder.name}", *overrides])


def assert_logged_once(server, folder):
    store, runs = server.runs(folder.name)
    whole = json.loads((folder / "summary.json").read_text())
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 3
    for seed, row in enumerate(whole["evaluations"]):
        data = runs[row["mlflow_run_id"]].data
        assert (data.tags["mlflow.parentRunId"], data.params["seed"]) == (whole["mlflow_run_id"], str(seed))
        assert [point.value for point in store.get_metric_history(row["mlflow_run_id"], "flops")] == [row["flops"]]
    for part in (folder, folder / "0", folder / "1"):
        run_id = json.loads((part / "run.json").read_text())["mlflow_run_id"]
        assert json.loads((part / "summary.json").read_text())["mlflow_run_id"] == run_id
        (copy := folder.parent / run_id).mkdir(exist_ok=True)
        store.download_artifacts(run_id, "", str(copy))
        for name in ("summary.json", "config.yaml", "scaling.png" if part == folder else "predictions.jsonl"):
            assert (copy / name).read_bytes() == (part / name).read_bytes()
    traces = store.search_traces(locations=[runs[run_id].info.experiment_id], run_id=run_id, include_spans=False)
    assert (len(traces), outbox.waiting()) == (4, [])


def test_a_sweep_that_starts_with_no_server_is_logged_by_the_next_command(server, small, run, tmp_path, capsys):
    server.stop()
    sweep(small, folder := tmp_path / "absent", "run_name=absent")
    printed, logged = capsys.readouterr()
    assert ("95% interval" in printed, "not all logged yet" in printed, logged.count("is away")) == (True, True, 1)
    kept = b"".join(file.read_bytes() for file in (home() / "stores").rglob("*") if file.is_file())
    assert b"hunter2" not in kept + (printed + logged).encode()
    with pytest.raises(SystemExit, match=r"Cannot resolve models:.*@champion\. MLflow at .* is away"):
        run("evaluate", "alias", "verifier=head")

    server.start()
    main(["compare", "absent"])
    assert_logged_once(server, folder)
    sweep(small, folder, "run_name=absent")
    assert_logged_once(server, folder)


def test_registration_is_resumed_and_a_sweep_outlasts_a_server_that_hangs(
    server, small, run, tmp_path, monkeypatch, capsys
):
    server.start()
    training = [f"labels.path={write_rows(tmp_path / 'labels.jsonl', learnable())}", "experiment=head"]
    with monkeypatch.context() as patch:
        before(patch, train_prm, "train", server.stop)
        with pytest.raises(SystemExit, match=r"is away \(no connection\)\. This step needs it"):
            run("train-prm", "head", *training)
    assert "To resume, repeat the command" in capsys.readouterr().err
    server.start()
    head = run("train-prm", "head", *training)
    statuses = {run_id: found.info.status for run_id, found in server.runs("head")[1].items()}
    assert (head["version"], head["promoted"], statuses) == (1, True, {head["mlflow_run_id"]: "FINISHED"})

    times = []

    def freeze():
        times.append(time.monotonic())
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
        server.signal(signal.SIGSTOP)

    def thaw():
        times.append(time.monotonic())
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
        server.signal(signal.SIGCONT)

    before(monkeypatch, evaluate, "publish", freeze)
    before(monkeypatch, sweeping, "publish", thaw)
    sweep(small, folder := tmp_path / "frozen", "verifier=head")
    assert times[-1] - times[0] < 45  # a timeout for each of its calls would take longer
    assert capsys.readouterr().err.count("is away (no answer in time)") == 1
    assert_logged_once(server, folder)


def test_a_run_that_waits_for_a_mistyped_server_is_published_to_the_right_one(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        first = run("evaluate", "out")
    again = run("evaluate", "out")
    assert first["mlflow_run_id"].startswith("pending-")
    assert client().get_run(again["mlflow_run_id"]).data.metrics["flops"] == first["flops"]
