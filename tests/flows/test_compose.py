"""The containers' scripts and settings, without Docker."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.process.home import home
from support.waiting import free_port, until

DOCKER = Path(__file__).parents[2] / "docker"


def test_the_health_check_waits_longer_than_a_release_may_take_to_start():
    count, unit = re.search(r"HEALTHCHECK --start-period=(\d+)([smh])", (DOCKER / "Dockerfile").read_text()).groups()
    assert int(count) * 60 ** "smh".index(unit) > 2 * compose_all([])[0]["deploy"]["start_seconds"]


def test_the_servers_are_behind_logins_that_their_clients_can_read():
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    for name in ("mlflow", "prefect"):
        assert services[name]["command"][:3] == ["branchwise", "ui", name]
    for name in ("mlflow", "prefect", "gateway", "schedule"):
        folder = services[name]["environment"]["BRANCHWISE_LOGINS"]
        assert any(volume.startswith(f"logins:{folder}") for volume in services[name]["volumes"])


@pytest.mark.process
@pytest.mark.timeout(900)
def test_a_restarted_gateway_serves_what_it_served_last_and_can_still_roll_back(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-key-for-workers")
    script = (DOCKER / "deploy.sh").read_text().replace("8000", str(port := free_port()))
    folder, path = home() / f"deployments/{port}", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    settings = [*small, f"serve.port={port}", "deploy.canaries=1"]

    def served(action="status"):
        capsys.readouterr()
        main(["deploy", action, f"serve.port={port}"])
        return re.search(r"verifier: (\w+)", capsys.readouterr().out)[1]

    @contextmanager
    def container():
        command = ["/bin/sh", "-c", script, "deploy.sh", *settings, "verifier=confidence"]
        with (log := tmp_path / "container.log").open("w") as output:
            process = subprocess.Popen(command, env=os.environ | {"PATH": path}, stdout=output)
        try:
            until(lambda: process.poll() is not None or re.search("Serving|ready: True", log.read_text()), pause=0.2)
            yield
        finally:
            process.terminate()
            process.wait(120)

    with container():
        assert served() == "confidence"
        main(["deploy", *settings, "verifier=none"])
    with container():
        assert (served(), served("rollback")) == ("none", "confidence")
    with pytest.raises(SystemExit, match="Nothing is deployed"):
        served()
    try:
        assert served("resume") == "confidence"
    finally:
        main(["deploy", "stop", f"serve.port={port}"])
    assert "a-key-for-workers" not in (folder / "releases.json").read_text()
