"""`bench`: one workload, beside the peers in the same run."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial

from prefect import flow

from branchwise.engine.benchmark.config import OURS, Measurement
from branchwise.engine.benchmark.workloads.beam_searches import Searches, untrained_reward_model
from branchwise.engine.benchmark.workloads.bookkeeping import measure_bookkeeping
from branchwise.engine.benchmark.workloads.bus import measure_bus
from branchwise.engine.benchmark.workloads.decode import measure_decoding
from branchwise.engine.benchmark.workloads.features import measure_features
from branchwise.engine.benchmark.workloads.gateway import measure_gateway
from branchwise.engine.benchmark.workloads.host import measure_host
from branchwise.engine.benchmark.workloads.interference import measure_interference
from branchwise.engine.benchmark.workloads.memory import measure_memory
from branchwise.engine.benchmark.workloads.replicas import measure_replicas
from branchwise.engine.benchmark.workloads.rounding import measure_rounding
from branchwise.engine.benchmark.workloads.search import measure_searching
from branchwise.engine.benchmark.workloads.solve import measure_solving
from branchwise.engine.concurrency import Progress, run_sync
from branchwise.engine.errors import InputError
from branchwise.engine.files import write_json
from branchwise.engine.generators import load_generator
from branchwise.engine.problem import Problem
from branchwise.engine.serving.client import Client
from branchwise.engine.verifiers.loader import load_verifier
from branchwise.engine.verifiers.reward_model import RewardModel
from branchwise.engine.workers.batch_pool import BatchPool
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources import deployment
from branchwise.flows.resources.inputs import load_problems
from branchwise.flows.resources.launch import launch
from branchwise.flows.resources.models import load_engine
from branchwise.flows.resources.release import make_release
from branchwise.flows.resources.replicas import submit_to_pool
from branchwise.flows.resources.verifiers import locate_verifier, open_verifier
from branchwise.flows.runs.prefect_api import stage
from branchwise.flows.runs.run import FORMAT_VERSION, Run, open_run


@flow(name="bench", validate_parameters=False)
def bench_flow(settings: Settings) -> Run:
    with open_run("bench", f"{settings.workload} on {settings.model_name}", settings) as run:
        if not run.finished:
            publish(run, settings.workload, measure(settings))
    return run


@stage
def measure(settings: Settings) -> list[Measurement]:
    workload, config, model, sampling = settings.workload, settings.bench, settings.model, settings.sampling
    with showing_progress("Measuring") as progress:
        if workload in ("decode", "long-prefix"):
            length = config.prompt_tokens if workload == "decode" else config.long_prompt_tokens
            return measure_decoding(load_engine(settings).generator, model, sampling, config, length, progress)
        if workload == "host":
            return measure_host(load_engine(settings).generator, config, progress)
        if workload == "features":
            return measure_features(model.name, config, progress)
        if workload == "bus":
            return measure_bus(model, settings.kv, config, progress)
        count = min(config.problems, settings.data.limit or config.problems)
        problems = load_problems(settings, limit=count)
        questions = [problem.question for problem in problems]
        if workload == "bookkeeping":
            return measure_bookkeeping(load_engine(settings), questions, sampling, config, progress)
        if workload == "solve":
            engine, verifier = load_engine(settings), open_verifier(settings, locate_verifier(settings))
            return measure_solving(engine, settings.strategy(verifier), questions, config, progress)
        if workload == "gateway":
            return _measure_gateway(settings, questions, progress)
        if workload == "interference":
            with _serving(settings) as url:
                return run_sync(measure_interference(url, questions[0], config, progress))
        if workload == "replicas":
            return _measure_replicas(settings, problems, progress)
        if workload == "rounding":
            rounded = load_generator(replace(model, quantize="int8"), settings.kv)
            exact = load_engine(
                replace(
                    settings,
                    model=replace(model, quantize=None, dtype="float32"),
                    kv=replace(settings.kv, dtype="auto"),
                )
            )
            return measure_rounding(exact, rounded, questions, progress)
        return _measure_searches(settings, questions, progress)


def _measure_gateway(settings: Settings, questions: list[str], progress: Progress) -> list[Measurement]:
    stored, engine = locate_verifier(settings), load_engine(settings)
    alone = partial(engine.search, strategy=settings.strategy(open_verifier(settings, stored)))
    clients, bits = min(settings.concurrency, len(questions)), engine.generator.weight_bits

    with _serving(settings) as url:
        return measure_gateway(alone, Client(url).search, questions, clients, bits, settings.bench.repeats, progress)


@contextmanager
def _serving(settings: Settings) -> Iterator[str]:
    """Yields the URL of a temporary gateway."""

    async def release() -> None:
        made = make_release(replace(settings, serve=own.config), locate_verifier(settings))
        async with own.connected() as channel:
            await channel.call("prepare", release=asdict(made))
            await channel.call("switch", note={})

    with deployment.temporary(settings.serve) as own:
        run_sync(release())
        yield own.config.url


def _measure_replicas(settings: Settings, problems: list[Problem], progress: Progress) -> list[Measurement]:
    """Every worker has the same cores, however many there are."""
    settings = replace(settings, cluster=replace(settings.cluster, threads=settings.cluster.threads or 1))
    stored, workers = locate_verifier(settings), launch(asdict(settings), 1)
    with ExitStack() as stack:
        pools = {
            size: stack.enter_context(closing(BatchPool(size, workers))) for size in sorted({1, settings.replicas or 2})
        }
        spreads = {size: submit_to_pool("evaluate", settings, problems, stored, pool) for size, pool in pools.items()}
        bits = pools[1].facts["weight_bits"]
        return measure_replicas(spreads, problems, settings.concurrency, bits, settings.bench.repeats, progress)


def _measure_searches(settings: Settings, questions: list[str], progress: Progress) -> list[Measurement]:
    with ExitStack() as stack:
        stored, options = locate_verifier(settings), settings.verifier
        source = stored.source if stored else stack.enter_context(untrained_reward_model(settings.model.name))
        verifier = load_verifier(source, options)
        if not (isinstance(verifier, RewardModel) and verifier.scores_steps):
            raise InputError("This workload needs a separate model that scores steps. Set verifier=prm.")
        searches = Searches(load_engine(settings), verifier, questions, settings.sampling, settings.bench)
        if settings.workload == "memory":
            return measure_memory(searches)
        return measure_searching(searches, settings.model, options.model(source), progress)


@stage
def publish(run: Run, workload: str, measurements: list[Measurement]) -> None:
    rows = [{"format_version": FORMAT_VERSION, "workload": workload, **each.to_row()} for each in measurements]
    write_json(run.folder / "bench.json", rows)
    run.tracker.log_files(run.folder / "bench.json")
    for each in measurements:  # by branches, so that MLflow draws each figure as a curve
        name = re.sub(r"\W+", "_", each.case if each.system == OURS and each.case else each.system)
        run.tracker.log_metrics(each.figures, step=each.branches, prefix=f"{name}/")
    run.finish({"rows": rows})
