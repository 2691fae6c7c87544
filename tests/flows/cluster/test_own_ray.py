"""A deployment on a Ray that it starts for itself."""

import ipaddress
from contextlib import suppress

import psutil
import pytest

from support.processes import processes_using, start
from support.reward_models import save_trl
from support.servers import TINY_PROMPT, Server, chat
from support.waiting import free_port, until

pytestmark = pytest.mark.process


def running(home, module):
    return [process for process in processes_using(home) if module in process.cmdline()]


def test_ray_places_and_restarts_the_workers_on_loopback_and_ends_with_a_killed_gateway(tmp_path, tiny):
    home = tmp_path / "home"
    server, verifier = Server(home, free_port()), f"verifier.uri={save_trl(tmp_path / 'prm')}"
    settings = [f"model.name={tiny}", *TINY_PROMPT, "budget=48", f"serve.port={server.port}", "deploy.canaries=2"]
    process = start(home, "deploy", "cluster=ray", verifier, *settings)
    try:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
        answer = server.post(chat()).json()["choices"]
        (gateway,) = running(home, "branchwise.flows.resources.gateway_main")
        workers, family = running(home, "branchwise.flows.resources.worker_main"), gateway.children(recursive=True)
        assert [worker.parent().cmdline()[0].split(".")[0] for worker in workers] == ["ray::WorkerActor"] * 2

        sockets = [each for member in family for each in member.net_connections()]
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 2
        for host in {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}:
            assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
        assert not any(word.endswith("dashboard.py") for member in family for word in member.cmdline())
        assert not any("/ray/" in each.path or "/torch/" in each.path for each in gateway.memory_maps())

        for worker in workers:
            worker.kill()
        server.wait_for("worker_restarts_total", 2)
        until(server.ready, pause=0.3)
        assert server.post(chat()).json()["choices"] == answer
        family = gateway.children(recursive=True)
    finally:
        for gateway in running(home, "branchwise.flows.resources.gateway_main"):
            gateway.kill()
    until(lambda: not any(map(alive, family)), seconds=30, pause=0.2)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
