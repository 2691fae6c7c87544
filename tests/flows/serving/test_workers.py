"""Verifier workers with no gateway."""

import stat
import subprocess
import sys

import psutil
import pytest

from branchwise.engine import Beam, Strategy, load_verifier
from branchwise.engine.errors import WorkerError
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources import models as loading
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier
from support.fakes import scripted_engine
from support.reward_models import save_trl
from support.waiting import until

pytestmark = pytest.mark.process


def solve(verifier):
    verifier.forget()
    return scripted_engine(["Add 3.\nSo 3", "Add 3.\nAnd 4.\nSo 7", "So 5"]).solve("Sum?", Strategy(Beam(), verifier))


def test_workers_give_the_tree_and_the_cost_of_one_process_and_end_when_dropped(tmp_path):
    settings = Settings.parse(compose_all([f"verifier.uri={save_trl(tmp_path)}", "verifier.workers=1"])[0])
    remote = open_verifier(settings, locate_verifier(settings))

    assert solve(remote) == solve(remote) == solve(load_verifier(tmp_path))
    pid = remote.scorers.workers[0].pid
    del remote
    loading.unload()
    until(lambda: not psutil.pid_exists(pid), seconds=30, pause=0.1)


def test_a_host_starts_workers_for_its_own_user_and_can_be_replaced(tmp_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "s"
    overrides = [f"verifier.uri={save_trl(tmp_path)}", "verifier.workers=1", f"verifier.socket={path}"]
    settings, command = Settings.parse(compose_all(overrides)[0]), [sys.executable, "-m", "branchwise.flows"]
    with pytest.raises(WorkerError, match="branchwise host-verifiers"):
        open_verifier(settings, locate_verifier(settings))
    remote = None
    for _ in range(2):  # the second finds the socket of one that was killed
        with subprocess.Popen([*command, "host-verifiers", path], stdout=subprocess.PIPE, cwd=tmp_path) as host:
            try:
                assert b"Hosting" in host.stdout.readline()
                assert stat.S_IMODE(path.stat().st_mode) == 0o600
                remote = remote or open_verifier(settings, locate_verifier(settings))
                until(lambda: remote.scorers.workers[0].up, seconds=120, pause=0.2)  # noqa: B023
                assert solve(remote) == solve(load_verifier(tmp_path))
                (worker,) = psutil.Process(host.pid).children()
            finally:
                host.kill()
        until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, seconds=30, pause=0.1)  # noqa: B023
        until(lambda: not remote.scorers.workers[0].up, seconds=30, pause=0.1)  # noqa: B023
    loading.unload()
