"""The servers that we start take their owner's login, and nothing from another site's pages."""

import json
import re
import shlex
import stat
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
from prefect import get_client
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as open_socket

from branchwise.flows.process.home import home, own_login
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.tracking.tracker import Tracker
from support.prefect_server import Prefect
from support.waiting import free_port

FOREIGN = "https://example.com", "http://127.0.0.1:1", "null"
SOCKETS = "events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled", "work_pools/a/workers/connect"


@contextmanager
def running(command):
    """Yields the address and the login's file that a shell command's `branchwise ui` prints."""
    process = subprocess.Popen(["/bin/sh", "-c", f"exec env {command}"], stdout=subprocess.PIPE, text=True)
    try:
        url, file = (process.stdout.readline().split()[-1] for _ in range(2))
        yield url, home() / file
        [server, *_] = family = psutil.Process(process.pid).children()
        assert not any((home() / file).read_text().strip() in " ".join(each.cmdline()) for each in family)
    finally:
        process.terminate()
        process.communicate(timeout=60)
    assert not server.is_running()


def assert_closed_to_others(url, auth, route):
    assert httpx.post(url + route, json={"max_results": 1}).status_code == 401
    assert httpx.post(url + route, json={"max_results": 1}, auth=(auth[0], "wrong")).status_code == 401
    for origin in FOREIGN:
        for method in ("POST", "OPTIONS"):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            reply = httpx.request(method, url + route, json={}, auth=auth, headers=headers)
            assert (reply.status_code, reply.headers.get("Access-Control-Allow-Origin")) == (403, None)


def assert_prefect_is_closed_to_others(url, auth):
    assert_closed_to_others(url, auth, "/api/flows/filter")
    assert httpx.post(f"{url}/api/flows/filter", json={}, auth=auth, headers={"Origin": url}).status_code == 200

    def sign_in(route, token, origin=None):
        address = f"{url.replace('http', 'ws')}/api/{route}"
        with open_socket(address, subprotocols=["prefect"], origin=origin, open_timeout=60) as socket:
            socket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(socket.recv(60))["type"]

    assert sign_in("events/out", ":".join(auth), url) == "auth_success"
    for route in SOCKETS:
        with pytest.raises(ConnectionClosed):
            sign_in(route, None)
        with pytest.raises(InvalidStatus, match="403"):
            sign_in(route, ":".join(auth), FOREIGN[0])


@pytest.mark.process
def test_the_temporary_prefect_server_is_closed_to_others():
    connect()
    with get_client(sync_client=True) as prefect:
        url = str(prefect.api_url).removesuffix("/api/")
    assert httpx.post(f"{url}/api/flows/filter", json={}).status_code == 401
    assert_prefect_is_closed_to_others(url, Prefect(url).auth)


@pytest.mark.process
def test_a_lasting_prefect_server_is_closed_to_others_and_keeps_a_shared_login(tmp_path):
    (shared := tmp_path / str(port := free_port())).write_text("branchwise:from-its-last-start\n")
    program = f"BRANCHWISE_LOGINS={tmp_path} {sys.executable} -m branchwise.flows"
    with running(f"{program} ui prefect --port {port}") as (url, file):
        assert file == shared
        assert_prefect_is_closed_to_others(url, ("branchwise", "from-its-last-start"))
        settings = httpx.get(f"{url}/ui-settings").json()
        assert (settings["auth"], settings["api_url"]) == ("BASIC", "/api")
    assert shared.exists()


@pytest.mark.process
def test_the_printed_command_serves_mlflow_to_its_owner_alone(tmp_path):
    (tracker := Tracker("1" * 32)).start("logins", "a run", {}, {}, None)
    (note := tmp_path / "note.txt").write_text("an artifact")
    tracker.log_files(note)
    printed = tracker.how_to_open.splitlines()[0]
    with running(f"{printed} --port {free_port()}") as (url, file):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        auth = tuple(own_login(url).split(":"))
        assert len(auth[1]) >= 32
        assert_closed_to_others(url, auth, "/api/2.0/mlflow/experiments/search")
        artifact = f"/get-artifact?run_id={tracker.run_id}&path=note.txt"
        assert [httpx.get(url + path).status_code for path in ("/", artifact, "/health")] == [401, 401, 200]
        assert httpx.get(url + artifact, auth=auth).text == "an artifact"

        # A client of the same home finds the login, as the services of Docker Compose do.
        script = (
            "from branchwise.flows.process.home import prepare_environment; prepare_environment(); import mlflow; "
            "mlflow.set_experiment('through'); mlflow.log_text('sent', 'a.txt'); "
            "print(mlflow.get_artifact_uri(), mlflow.artifacts.load_text(mlflow.get_artifact_uri('a.txt')))"
        )
        command = f"MLFLOW_TRACKING_URI={url} {shlex.join([sys.executable, '-P', '-c', script])}"
        assert re.match(r"mlflow-artifacts:/.* sent", subprocess.check_output(command, shell=True, text=True))
    assert not file.exists()


def test_a_login_is_sent_only_to_the_port_that_it_is_for(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path))
    (tmp_path / "logins").mkdir()
    (tmp_path / "logins/4200").write_text("a:b\n")
    urls = "http://localhost:4200/api", "http://127.0.0.1:4201/api", "http://example.com:4200/api", "http://[", ""
    assert [own_login(url) for url in urls] == ["a:b", None, None, None, None]
