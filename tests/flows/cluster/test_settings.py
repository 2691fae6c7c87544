import sys
from unittest.mock import Mock

import pytest
import torch

from branchwise.engine.errors import InputError
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources import models, replicas
from branchwise.flows.runs.run import fingerprint


def parse(*overrides):
    return Settings.parse(compose_all(overrides)[0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster=ray", "cluster.address=ann:hunter2@127.0.0.1:6379"], "HOST:PORT"),
        (["cluster=ray", "cluster.address=ray://127.0.0.1:10001?token=hunter2"], "HOST:PORT"),
        (["cluster.address=127.0.0.1:6379"], "Set cluster=ray"),
        (["cluster=ray", "model.devices=cuda:1"], "Ray chooses the GPUs"),
        (["cluster.threads=0"], "above 0"),
        (["replicas=0"], "from 1 to"),
    ],
)
def test_a_mistake_is_refused_and_no_password_is_shown(overrides, message):
    with pytest.raises(InputError, match=message) as refusal:
        parse(*overrides)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"pip install 'branchwise\[ray\]'"):
        parse("cluster=ray")
    assert parse("replicas=2").pooled


def test_a_sweep_can_be_resumed_on_other_workers_but_not_with_other_jobs():
    first = fingerprint(parse(), parse("budget=9"))
    elsewhere = ["cluster=ray", "replicas=3", "verifier.workers=2", "kv.pages=64"]
    assert fingerprint(parse(), parse("budget=9", *elsewhere)) == first
    assert fingerprint(parse(), parse("budget=9", "verifier.kv.pages=64")) != first  # longer paths get no score
    assert fingerprint(parse(), parse("budget=10")) != first != fingerprint(parse(), parse("budget=9"), parse())
    # What all jobs share is the run's own config, which may gain settings in a later release.
    assert fingerprint(parse("seed=1"), parse("seed=1", "budget=9")) == first


def test_local_replicas_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(models, "cached", lambda role, key, load: load())
    monkeypatch.setattr(models, "load_generator", lambda model, *_: Mock(devices=model.devices))
    settings = parse("model.devices=cuda:1", "tensor_parallel=2", "replicas=3")
    assert [replicas.load_replica(settings, replica).devices for replica in range(2)] == ["cuda:1", "cuda:3"]
    with pytest.raises(InputError, match="up to cuda:6, and this machine has 6"):
        replicas.load_replica(settings, 2)
