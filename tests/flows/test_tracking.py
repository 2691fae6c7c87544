"""The tracker and its outbox, with the failures that a real server cannot be made to show at will."""

import json
import math
import socket
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import mlflow
import pytest
import requests
from filelock import FileLock

from branchwise.engine.errors import InputError
from branchwise.flows.process.logs import log_to_stderr
from branchwise.flows.tracking import connection as store
from branchwise.flows.tracking.tracker import Tracker, client, outbox


@pytest.fixture
def tracker():
    log_to_stderr()
    client()
    yield (tracker := Tracker(uuid.uuid4().hex))
    for entry in outbox.waiting(tracker.key):
        outbox.drop(entry)


@pytest.fixture
def answering(monkeypatch):
    """Makes the store a server on loopback that gives one answer to everything."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(server.status)

        do_GET = do_POST

    def answer(status):
        server.status = status
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{server.server_port}")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield answer
        server.shutdown()


def start(tracker):
    tracker.start(tracker.key, "name", {"team": "a"}, {"search": {"width": 4}}, None)


def next_command():
    outbox._refused.clear()
    return client()


@pytest.mark.parametrize(
    ("status", "away"), [(401, False), (403, False), (404, False), (500, True), (502, True), (503, True)]
)
def test_a_wrong_address_or_password_is_not_taken_for_an_outage(answering, status, away):
    answering(status)
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI") as caught:
        client()
    assert isinstance(caught.value, store.MlflowUnavailableError) == away
    assert "hunter2" not in str(caught.value)


def test_a_host_that_does_not_resolve_is_away_only_if_it_has_answered_before(answering, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    answering(200)
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(InputError, match="Cannot use the MLflow store"):
        outbox.reach()
    (store.store_folder() / "answered").touch()
    with pytest.raises(store.MlflowUnavailableError, match=r"does not resolve\)\. This step"):
        client()


@pytest.mark.parametrize("method", ["create_run", "log_batch", "log_artifact", "set_terminated"])
def test_calls_whose_answers_are_lost_take_effect_once(tracker, method, tmp_path, monkeypatch):
    original = getattr(mlflow.MlflowClient, method)

    def unanswered(*arguments, **options):
        for _ in range(2):  # MLflow's client tries again
            original(*arguments, **options)
        raise requests.ReadTimeout

    (file := tmp_path / "notes.txt").write_text("then")
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, method, unanswered)
        start(tracker)
        for step, loss in enumerate([0.5, math.nan]):
            tracker.log_metrics({"loss": loss}, step)
        tracker.log_files(file)
        tracker.set_status("FINISHED")
    assert outbox.waiting()
    file.write_text("later")

    (run,) = client().search_runs([tracker.ids().experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params) == (tracker.run_id, "FINISHED", {"search.width": "4"})
    assert [str(point.value) for point in client().get_metric_history(tracker.run_id, "loss")] == ["0.5", "nan"]
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/notes.txt") == "then"
    assert outbox.waiting() == []


def test_a_refused_call_is_kept_and_holds_up_no_other(tracker, tmp_path, monkeypatch, capsys):
    start(tracker)
    (file := tmp_path / "notes.txt").write_text("kept")
    with monkeypatch.context() as patch:
        for method in ("log_artifact", "update_run"):
            patch.setattr(mlflow.MlflowClient, method, lambda *_: 1 / 0)
        tracker.set_status("RUNNING")
        tracker.log_files(file)
        tracker.set_status("FINISHED")
    assert capsys.readouterr().err.count("Part of a run is not in MLflow") == 1
    assert (client().get_run(tracker.run_id).info.status, client().list_artifacts(tracker.run_id)) == ("FINISHED", [])
    assert [artifact.path for artifact in next_command().list_artifacts(tracker.run_id)] == ["notes.txt"]
    assert client().get_run(tracker.run_id).info.status == "FINISHED"


def test_calls_queue_behind_those_that_another_process_is_delivering(tracker, monkeypatch):
    start(tracker)
    with monkeypatch.context() as patch:
        patch.setattr("branchwise.flows.tracking.outbox.is_unavailable", lambda: True)
        tracker.set_tags(verdict="first")
    with FileLock(outbox.folder / ".lock"):
        tracker.set_tags(verdict="second")
    assert client().get_run(tracker.run_id).data.tags["verdict"] == "second"


def test_a_call_of_a_later_release_is_left_for_it(tracker, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("branchwise.flows.tracking.outbox.is_unavailable", lambda: True)
        start(tracker)
    (entry,) = outbox.waiting()
    (entry / "call.json").write_text(json.dumps({"format_version": 2}))
    client()
    assert ("Upgrade Branchwise" in capsys.readouterr().err, outbox.waiting()) == (True, [entry])
