"""Evaluation, labelling and sampling as jobs for workers: how this process describes one, and how they read it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch

from branchwise.engine.concurrency import MapTasks
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.prediction import Predictor
from branchwise.engine.marks import loaded
from branchwise.engine.problem import Problem
from branchwise.engine.search.generator import Capability, Generator
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.tuning.sampler import Sampler
from branchwise.engine.verifiers.head import choose_layers
from branchwise.engine.verifiers.judge import Judge
from branchwise.engine.verifiers.labels.sampling import label_as_entry, labelling_strategy
from branchwise.engine.workers.batch_pool import BatchPool
from branchwise.engine.workers.batch_worker import BatchJob
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.resources.inputs import plugin_digest
from branchwise.flows.resources.launch import launch
from branchwise.flows.resources.models import cached, files_of, load_engine, load_judge
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier, open_verifier_workers

Kind = Literal["evaluate", "label", "sample"]


def load_pool(settings: Settings) -> BatchPool:
    files = files_of(settings.model) if settings.cluster.kind == "local" else None  # with Ray, they may be elsewhere
    start = launch(asdict(settings), (settings.replicas or 1) + (settings.verifier.workers or 0))
    key = loaded(settings), files, settings.replicas, start.folder
    return cached("batch workers", key, lambda: BatchPool(settings.replicas, start))


def load_replica(settings: Settings, replica: int) -> Generator:
    """Loads a worker's generator. On one machine the replicas take consecutive GPUs. Ray shows each only its own."""
    device, ranks = settings.model.placement()[0], settings.layout.ranks
    if device.type == "cuda" and settings.cluster.kind == "local" and not settings.model.url:
        first, gpus = (device.index or 0) + replica * ranks, torch.cuda.device_count()
        if first + ranks > gpus:
            raise InputError(
                f"Replica {replica} needs GPUs up to cuda:{first + ranks - 1}, and this machine has {gpus}. "
                "Lower replicas, tensor_parallel or pipeline_parallel."
            )
        torch.cuda.set_device(first)  # for a verifier in this process too
        settings = replace(settings, model=replace(settings.model, devices=f"cuda:{first}"))
    return load_engine(settings).generator


def submit_to_pool(
    kind: Kind,
    settings: Settings,
    problems: Sequence[Problem],
    stored: VerifierRef | None = None,
    pool: BatchPool | None = None,
) -> MapTasks:
    """Raises now what the settings would make any worker raise."""
    verifier = open_verifier_workers(settings, stored)  # first, since a pool may take all the room that there is
    pool = pool or load_pool(settings)
    config = asdict(settings.with_verifier(uri=stored.source) if stored else settings)
    job = {"kind": kind, "config": config, "contents": _contents(settings, stored)}
    questions, count = [problem.question for problem in problems], len(pool.workers)
    pool.map_tasks("check", job, verifier, 1, ((n, questions[n::count]) for n in range(count)), lambda *_: None)
    max_in_flight = settings.labels.max_in_flight(settings.concurrency) if kind == "label" else settings.concurrency
    return partial(pool.map_tasks, "work", job, verifier, max_in_flight)


def read_job(generator: Generator, job: Any, remote: Verifier | None) -> BatchJob:
    settings = Settings.parse(job["config"])
    engine, stored = (
        Engine(generator, settings.prompt),
        locate_verifier(settings) if job["kind"] != "label" else None,
    )
    for name, found in _contents(settings, stored).items():
        if found != job["contents"][name]:
            raise InputError(f"A worker finds another {name} than this machine has. Give every node the same files.")
    if job["kind"] == "label":
        strategy = strategy_for_labels(settings, generator)
        return BatchJob(engine, strategy, partial(label_as_entry, engine, settings.labels, strategy))
    verifier = remote or open_verifier(settings, stored)
    if job["kind"] == "sample":
        sampler = sampler_for(settings, engine, verifier)
        return BatchJob(engine, sampler.strategy, sampler.sample)
    strategy = settings.strategy(verifier)
    return BatchJob(engine, strategy, Predictor(engine, strategy).predict)


def sampler_for(settings: Settings, engine: Engine, verifier: Verifier | None) -> Sampler:
    layers = choose_layers(engine.generator, settings.train.layers) if "head" in settings.tune.verifiers else ()
    given = None if settings.verifier.is_plain_confidence else verifier  # a server may have no confidence to give
    strategy = replace(settings.strategy(verifier), verifier=given, vote="weighted")
    return Sampler(engine, strategy, layers)


def strategy_for_labels(settings: Settings, generator: Generator) -> Strategy:
    if settings.verifier.kind == "prm":
        generator.require(Capability.STEPS, "verifier=prm")
    layers = choose_layers(generator, settings.train.layers) if settings.verifier.kind == "head" else ()
    section = settings.labels.judge_section
    judge = Judge(load_judge(section), section.criteria) if section else None
    return labelling_strategy(settings.sampling, settings.seed, settings.active_task, layers, judge)


def _contents(settings: Settings, stored: VerifierRef | None) -> dict[str, str | None]:
    """Returns the digests of the files that the config only points to."""
    return {
        "verifier": stored.digest if stored else None,
        "algorithm, task or grader": plugin_digest(settings, "search", "grader"),
    }
