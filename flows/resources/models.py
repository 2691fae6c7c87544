"""Loads what the settings name. The last generator and verifier stay loaded, so checks and stages share them."""

import atexit
import gc
import json
import os
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path

import torch

from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.generators import identify, load_generator
from branchwise.engine.kv.store import KVConfig
from branchwise.engine.marks import loaded
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.pools import leave_room
from branchwise.engine.search.decision import require_fit
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.verifiers.loader import load_verifier
from branchwise.engine.workers.batch_pool import BatchPool
from branchwise.engine.workers.config import ClusterConfig
from branchwise.engine.workers.ray.client import leave
from branchwise.engine.workers.verifier_client import VerifierWorkers
from branchwise.flows.config.reference import VerifierRef, locate
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.verifier import VerifierSettings
from branchwise.flows.resources.launch import launch

_pools: dict[str, BatchPool] = {}  # the last one, by all that its workers have loaded

atexit.register(gc.unfreeze)  # or native libraries report what is frozen as leaked


@lru_cache(maxsize=1)
def _generator(model: ModelConfig, kv: KVConfig, ranks: int, identity: str) -> Generator:
    gc.unfreeze()
    generator = load_generator(model, kv, ranks)
    # The libraries have made a million objects by now. Walking them again would stall a search at each full collection.
    gc.collect()
    gc.freeze()
    return generator


def _files_of(model: ModelConfig) -> str:
    """Tells a loaded model from one whose files have changed. A server, which may be restarting, is not asked."""
    return "" if model.url else identify(model)


def load_engine(settings: Settings) -> Engine:
    if settings.verifier.workers:
        leave_room()
    generator = _generator(settings.model, settings.kv, settings.tensor_parallel, _files_of(settings.model))
    return Engine(generator, settings.prompt)


def load_pool(settings: Settings) -> BatchPool:
    config = asdict(settings)
    key = json.dumps([loaded(settings), settings.replicas, str(Path.cwd()), _identity_here(settings)])
    if key not in _pools:
        _close_pool()
        _pools[key] = BatchPool(
            settings.replicas, launch(config, (settings.replicas or 1) + (settings.verifier.workers or 0))
        )
    return _pools[key]


def _identity_here(settings: Settings) -> str | None:
    """With Ray, this machine need not have the model."""
    return _files_of(settings.model) if settings.cluster.kind == "local" else None


def _close_pool() -> None:
    while _pools:
        _pools.popitem()[1].close()


def load_replica(settings: Settings, replica: int) -> Generator:
    """In a worker. On one machine each replica takes the GPUs after the one before, while Ray shows it only its own."""
    device, ranks = settings.model.placement()[0], settings.tensor_parallel
    if device.type == "cuda" and settings.cluster.kind == "local" and not settings.model.url:
        first, gpus = (device.index or 0) + replica * ranks, torch.cuda.device_count()
        if first + ranks > gpus:
            raise InputError(
                f"Replica {replica} needs GPUs up to cuda:{first + ranks - 1}, and this machine has {gpus}. "
                "Lower replicas or tensor_parallel."
            )
        torch.cuda.set_device(first)  # for a verifier in this process too
        settings = replace(settings, model=replace(settings.model, devices=f"cuda:{first}"))
    return load_engine(settings).generator


def locate_verifier(settings: Settings) -> VerifierRef | None:
    if not settings.verifier.stored:
        return None
    found = locate(settings.verifier.uri or f"models:/{settings.registered_name}@champion", settings.model)
    require_fit(settings.task, asdict(settings.prompt), found.training)  # the alias may have moved
    return found


def open_verifier_workers(settings: Settings, stored: VerifierRef | None) -> VerifierWorkers | None:
    if not (settings.verifier.workers and stored and stored.separate):
        return None
    options = replace(settings.verifier, uri=stored.source)
    return _workers(options, stored.digest, settings.cluster, settings.replicas or 1)


def load_referenced(stored: VerifierRef, options: VerifierSettings) -> Verifier:
    return _verifier(stored.source, stored.digest, options)


def load_judge(options: VerifierSettings) -> Generator:
    return _judge(model := judge_model(options), options.kv, _files_of(model))


@lru_cache(maxsize=1)
def _judge(model: ModelConfig, kv: KVConfig, identity: str) -> Generator:
    return load_generator(model, kv)


def judge_model(options: VerifierSettings) -> ModelConfig:
    return options.model(os.path.expanduser(str(options.uri)))  # noqa: PTH111 (keeps "./")


@lru_cache(maxsize=1)
def _verifier(source: str, identity: str, options: VerifierSettings) -> Verifier:
    return load_verifier(source, options, None if options.kind == "confidence" else options.kind)


@lru_cache(maxsize=1)
def _workers(options: VerifierSettings, identity: str, cluster: ClusterConfig, replicas: int) -> VerifierWorkers:
    assert options.workers
    config = {"verifier": asdict(options), "cluster": asdict(cluster)}
    return VerifierWorkers(options.workers, launch(config, options.workers + replicas))


def unload() -> None:
    """Leaves the memory to other processes."""
    _close_pool()
    _generator.cache_clear()
    _verifier.cache_clear()
    _judge.cache_clear()
    _workers.cache_clear()
    gc.unfreeze()
    gc.collect()
    leave()
    torch.cuda.empty_cache()
