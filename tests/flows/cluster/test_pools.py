"""Evaluation and labelling on several workers give what one process gives."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from branchwise.engine.evaluation.run import read_predictions
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources import models as loading
from branchwise.flows.train_prm import labels as labelling
from support.cluster import cluster, kill
from support.coin import save_coin, save_coin_head
from support.processes import journal_size
from support.reward_models import save_trl
from support.waiting import until

pytestmark = pytest.mark.process

OWN = """
import asyncio, os, pathlib

async def twice(tree):
    for _ in range(2):
        await tree.rollout(tree.root)
    # Waits for a second process, since one worker could do all these problems while the other warms up.
    folder = pathlib.Path(__file__).parent
    (folder / f"{os.getpid()}.searched").touch()
    while len(list(folder.glob("*.searched"))) < 2:
        await asyncio.sleep(0.05)

def is_one(problem, response):
    return response == "1"

def broken(problem, response):
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def no_workers_left():
    loading.unload()
    yield
    loading.unload()


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef")
    with cluster() as started:
        yield started
        loading.unload()


def predictions(folder):
    """Without the costs that depend on what else a worker has computed."""
    rows = list(read_predictions(folder))
    kept = ("id", "response", "correct", "chosen", "steps", "solutions", "generated_tokens", "error")
    return [{key: row[key] for key in kept} for row in rows], [row["worker"] for row in rows]


def pool():
    return loading._cache["batch workers"][1]


def one_is_down():
    """Which may be noticed only after the run, since the other worker takes over its problems unasked."""
    return sorted(worker.up for worker in pool().workers) == [False, True]


@contextmanager
def killing_midway(node, journal):
    def strike():
        until(lambda: journal_size(journal) >= 10, pause=0.01)
        kill(node)

    with ThreadPoolExecutor(1) as thread:
        struck = thread.submit(strike)
        yield
        struck.result()


def test_two_ray_nodes_give_the_predictions_and_labels_of_one_process_also_when_one_is_killed(
    ray, run, small, tmp_path
):
    node, search = ray.add_node(), ["search=beam", "data.limit=60", "concurrency=2"]
    run("evaluate", "warm", *search, *ray.overrides)  # or the first worker to load its kernels may do it all
    run("evaluate", "both", *search, *ray.overrides)
    assert "generator" not in loading._cache
    assert len({worker.node for worker in pool().workers}) == 2
    pids = [worker.pid for worker in pool().workers]
    with killing_midway(node, tmp_path / "killed/progress.db"):
        summary = run("evaluate", "killed", *search, *ray.overrides)
    assert [worker.pid for worker in pool().workers] == pids
    until(one_is_down)
    node = ray.add_node()
    assert summary["accuracy"] == run("evaluate", "alone", *search)["accuracy"]
    for name in ("both", "killed"):
        rows, workers = predictions(tmp_path / name)
        assert (rows, set(workers)) == (predictions(tmp_path / "alone")[0], {0, 1})

    def label(name, *overrides):
        settings = Settings.parse(
            compose_all([*small, "verifier=head", "data.limit=60", "concurrency=2", *overrides])[0]
        )
        sample = labelling._sampler(settings, labelling.training_problems(settings))
        return list(sample(tmp_path / name, progress=lambda *_: None)())

    alone = label("alone.db")
    until(lambda: all(worker.up for worker in pool().workers), pause=0.2)
    with killing_midway(node, tmp_path / "killed.db"):
        shared = label("killed.db", *ray.overrides)
    assert shared == alone
    until(one_is_down)
    for ours, theirs in zip(shared, alone, strict=True):
        np.testing.assert_allclose(ours.encodings, theirs.encodings, atol=1e-5)


def test_local_replicas_run_a_sweep_with_a_users_own_code_and_any_verifier(run, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pooled_own.py").write_text(OWN)
    coin, prm = save_coin(tmp_path / "coin"), save_trl(tmp_path / "prm")
    own = [f"model.name={coin}", "search=greedy", "search._target_=pooled_own.twice", "data.limit=16", "vote=best"]
    own.append("grader._target_=pooled_own.is_one")
    verifiers = f"verifier.uri={prm},{save_coin_head(tmp_path / 'head', coin, '1')}"
    main(["evaluate", *small, *own, "-m", verifiers, "budget=96,64", "output=out", "replicas=2", "verifier.workers=1"])
    assert [worker.restarts for worker in pool().workers] == [0, 0]
    assert {worker.pid for worker in pool().workers} <= {int(file.stem) for file in tmp_path.glob("*.searched")}
    for part, verifier in {"1": prm, "3": tmp_path / "head"}.items():
        summary = json.loads((tmp_path / "out" / part / "summary.json").read_text())
        alone = run("evaluate", f"alone-{part}", *own, f"verifier.uri={verifier}", "budget=64")
        assert predictions(tmp_path / "out" / part)[0] == predictions(tmp_path / f"alone-{part}")[0]
        assert (summary["reused_problems"], summary["scored_tokens"] > 0) == (16, verifier == prm)
        assert summary["accuracy"] == alone["accuracy"] > 0
    with pytest.raises(SystemExit, match="The grader failed on problem"):
        run("evaluate", "broken", *own, "grader._target_=pooled_own.broken", "replicas=2")


def test_a_cluster_with_no_room_or_another_version_gets_one_message(ray, run, tmp_path):
    with pytest.raises(SystemExit, match=r"needs 2 CPUs on one node.*Lower cluster\.threads"):
        run("evaluate", "out", *ray.overrides, "cluster.threads=2")
    with pytest.raises(SystemExit, match=r"no room for a worker with 1 CPU in 3 seconds\. Lower replicas"):
        run("evaluate", "out", *ray.overrides, "replicas=2", "cluster.wait_seconds=3")
    (tmp_path / "branchwise-99.dist-info").mkdir()
    (tmp_path / "branchwise-99.dist-info/METADATA").write_text("Name: branchwise\nVersion: 99\n")
    ray.add_node(PYTHONPATH=str(tmp_path))
    with pytest.raises(SystemExit, match=r"The node \S+ has Branchwise 99"):
        run("evaluate", "out", *ray.overrides, "replicas=2")


@pytest.mark.parametrize("listening", [False, True])
def test_an_address_that_is_not_rays_is_refused_soon(run, listening):
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if listening:
            other.listen()
        started, address = time.monotonic(), f"127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(SystemExit, match=rf"Cannot join Ray at {address}: .*Check cluster\.address"):
            run("evaluate", "out", "cluster=ray", f"cluster.address={address}")
    assert time.monotonic() - started < 45
