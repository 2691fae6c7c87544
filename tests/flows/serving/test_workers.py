"""Verifier workers with no gateway."""

import psutil
import pytest

from branchwise.engine import Beam, Strategy, load_verifier
from branchwise.flows import loading
from branchwise.flows.composition import compose_all
from branchwise.flows.settings import Settings
from support.fakes import scripted_engine
from support.reward_models import save_trl
from support.waiting import until

pytestmark = pytest.mark.process


def test_workers_give_the_tree_and_the_cost_of_one_process_and_end_when_dropped(tmp_path):
    settings = Settings.parse(compose_all([f"verifier.uri={save_trl(tmp_path)}", "verifier.workers=1"])[0])
    remote = loading.open_verifier(settings, loading.locate_verifier(settings))

    def solve(verifier):
        verifier.forget()
        return scripted_engine(["Add 3.\nSo 3", "Add 3.\nAnd 4.\nSo 7", "So 5"]).solve(
            "Sum?", Strategy(Beam(), verifier)
        )

    assert solve(remote) == solve(remote) == solve(load_verifier(tmp_path))
    pid = remote.scorers.workers[0].pid
    del remote
    loading.unload()
    until(lambda: not psutil.pid_exists(pid), seconds=30, pause=0.1)
