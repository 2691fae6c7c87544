"""`evaluate`: the accuracy and cost of one strategy on a set of problems."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from branchwise.engine.data.dataset import digest
from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.report import REPORT, Source, write_report
from branchwise.engine.evaluation.run import (
    PREDICTIONS,
    TRACES,
    TREES,
    evaluate,
    evaluate_over,
    evaluate_served,
    seen_in_training,
)
from branchwise.engine.evaluation.summary import Summary
from branchwise.engine.files import short_digest
from branchwise.engine.problem import Problem
from branchwise.engine.serving.client import Client
from branchwise.flows.config import plugins
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import print_table, showing_progress
from branchwise.flows.resources.models import (
    VerifierRef,
    load_engine,
    load_pool,
    locate_verifier,
    open_verifier,
    warn_of_other_steps,
)
from branchwise.flows.resources.replicas import submit_to_pool
from branchwise.flows.runs.prefect_api import connect, stage
from branchwise.flows.runs.run import Run, open_run
from branchwise.flows.tracking.tracker import flatten

log = logging.getLogger(__name__)

HEADER = ("strategy", "problems", "accuracy", "95% interval", "tokens/problem", "TFLOP", "seconds")
_SPEED_ONLY = (".fill_rows", ".cuda_graphs", ".speculate", "verifier.workers", "verifier.socket")
_SENT = ("sampling.temperature", "sampling.top_p")  # to a server, which has the last word on the rest


@dataclass(frozen=True)
class _Prepared:
    problems: list[Problem]
    stored: VerifierRef | None
    fingerprint: str  # of the generator
    evaluate: Callable[..., Summary]  # into a folder, with `progress` and `reuse`


def main(settings: Settings) -> None:
    check(settings)
    connect()
    run = evaluate_flow(settings)
    print_table(HEADER, [cells(run.summary)])
    run.print_whereabouts()


@flow(name="evaluate", validate_parameters=False)
def evaluate_flow(settings: Settings, earlier: Sequence[Run] = ()) -> Run:
    """It takes what steps it can from the `earlier` evaluations."""
    if settings.url:
        return _evaluate_served(settings)
    prepared = stage(prepare)(settings)
    problems, stored = prepared.problems, prepared.stored
    if stored:  # the logged config names the version, since an alias moves on
        settings = settings.with_verifier(uri=stored.uri)
    warn_of_other_steps(settings, stored)
    label = _describe(settings, stored)
    name = f"{label}, budget {settings.budget}, {settings.model_name} on {settings.data.name}"
    contents = {
        "generator_fingerprint": prepared.fingerprint,
        "verifier_id": stored.identity if stored else None,
        "plugins": plugins.digest(settings.search, settings.grader),
    }
    with open_run("evaluate", name, settings, data_digest=digest(problems), **contents) as run:
        if not run.finished:
            what: dict[str, Any] = {
                "strategy": label,
                "verifier": stored and stored.uri,
                "setup": _setup(settings) | contents,
            }
            what |= {"budget": settings.budget, "seed": settings.seed, "data_digest": digest(problems)}
            alike = [other.folder for other in earlier if _draws(other.summary, stored) == _draws(what, stored)]
            summary = search(run, prepared, settings, label, alike if settings.reuse else [])
            publish(run, what | asdict(summary))
    return run


def _evaluate_served(settings: Settings) -> Run:
    problems, client = stage(prepare_served)(settings)
    card, label = client.card, f"{settings.search_name}, served"
    name = f"{label}, budget {settings.budget}, {card['id']} on {settings.data.name}"
    contents = {"generator_fingerprint": card["fingerprint"], "verifier_id": card["verifier"]}
    contents |= {"release": card["release"], "plugins": plugins.digest(settings.grader)}
    with open_run("evaluate", name, settings, data_digest=digest(problems), **contents) as run:
        if not run.finished:
            sent = {key: x for key, x in _setup(settings).items() if key.startswith(("search.", "grader.", *_SENT))}
            setup = sent | contents | {"served.url": client.url, "served.verifier": card["verifier"]}
            what = {"strategy": label, "verifier": card["verifier"], "setup": setup}
            what |= {"budget": settings.budget, "seed": settings.seed}
            publish(run, what | asdict(ask(run, client, problems, settings, label)))
    return run


def check(settings: Settings) -> None:
    (prepare_served if settings.url else prepare)(settings)


def prepare_served(settings: Settings) -> tuple[list[Problem], Client]:
    """A request names a strategy, and cannot change its settings."""
    assert settings.url
    problems, client = settings.data.load(settings.data.evaluation_split), Client(settings.url)
    strategies, name = client.card["strategies"], settings.search_name
    if name not in strategies:
        raise InputError(f"{client.url} does not offer search={name}. Choose from {', '.join(strategies)}.")
    for key, value in strategies[name].items():
        if settings.search.get(key, value) != value:
            raise InputError(f"{client.url} runs {name} with search.{key}={value}. Set that, or deploy yours.")
    return problems, client


def prepare(settings: Settings) -> _Prepared:
    """Raises whatever the settings would make the search raise. The quickest checks come first."""
    problems = settings.data.load(settings.data.evaluation_split)
    stored = locate_verifier(settings)
    if settings.pooled:
        map_tasks, facts = submit_to_pool("evaluate", settings, problems, stored), load_pool(settings).facts
        known = {"page_size": facts["page_size"], "kv_heads_per_rank": facts["kv_heads"]}
        known["problems_seen_in_training"] = _seen(problems, stored)
        over = partial(evaluate_over, map_tasks, problems, generator=facts["name"], **known)
        return _Prepared(problems, stored, facts["fingerprint"], over)
    strategy = settings.strategy(open_verifier(settings, stored))
    engine = load_engine(settings)
    engine.check((problem.question for problem in problems), strategy)
    here = partial(evaluate, engine, problems, strategy, concurrency=settings.concurrency, grader=settings.own_grader)
    return _Prepared(problems, stored, engine.generator.fingerprint, here)


@stage
def search(run: Run, prepared: _Prepared, settings: Settings, label: str, reuse: Sequence[Path]) -> Summary:
    problems, guided = prepared.problems, getattr(settings.algorithm, "needs_verifier", False)
    if seen := _seen(problems, prepared.stored):
        log.warning("The verifier was trained on %d of these %d problems. Try data.split=test.", seen, len(problems))
    if guided and settings.budget < 2 * settings.prompt.max_step_tokens:
        log.warning("The budget is under twice prompt.max_step_tokens, so this search has few steps to choose from.")
    if settings.kv.bus:
        log.warning("Pages from kv.bus count as cached, so this run's FLOPs depend on what the bus holds.")
    with showing_progress(label) as progress:
        summary = prepared.evaluate(run.folder, progress=progress, reuse=reuse)
    return _with_warnings(summary)


def _seen(problems: Sequence[Problem], stored: VerifierRef | None) -> int:
    return seen_in_training(problems, stored.trained_on if stored else ())


@stage
def ask(run: Run, client: Client, problems: Sequence[Problem], settings: Settings, label: str) -> Summary:
    fields: dict[str, Any] = {"strategy": settings.search_name, "budget": settings.budget, "seed": settings.seed}
    solve = partial(client.search, **fields, temperature=settings.sampling.temperature, top_p=settings.sampling.top_p)
    facts = {key: client.card[key] for key in ("page_size", "kv_heads_per_rank")} | {"problems_seen_in_training": None}
    with showing_progress(label) as progress:
        summary = evaluate_served(
            solve, problems, run.folder, client.card["id"], settings.concurrency, progress, settings.own_grader, **facts
        )
    if client.cut_short:
        log.warning("%d searches reached the server's deadline. Lower concurrency or budget.", client.cut_short)
    return _with_warnings(summary)


def _with_warnings(summary: Summary) -> Summary:
    if failed := summary.failed_problems:
        log.warning("%d problems failed, and count as wrong. %s gives the reasons.", failed, PREDICTIONS)
    if (unfinished := summary.unfinished_problems) > summary.problems / 10:
        log.warning("%d problems got no finished solution. Raise budget or prompt.max_tokens.", unfinished)
    if partly := summary.partly_scored_problems:
        log.warning("In %d problems, some steps lay beyond the verifier's context and have no score.", partly)
    return summary


@stage
def publish(run: Run, summary: Mapping[str, Any]) -> None:
    write_report(run.folder / REPORT, run.name, [Source.unpublished(run.folder, run.name, summary)])
    run.tracker.log_files(run.folder / PREDICTIONS, run.folder / TREES, run.folder / REPORT)
    run.tracker.log_traces(run.folder / TRACES)
    run.tracker.log_metrics({f"pass_at_{k}": value for k, value in summary["pass_at"].items()})
    for level, figures in summary["by_difficulty"].items():
        run.tracker.log_metrics(figures, prefix=f"difficulty/{level}/")
    run.finish(summary)


def cells(summary: Mapping[str, Any]) -> list[str]:
    return [
        summary["strategy"],
        str(summary["problems"]),
        f"{summary['accuracy']:.1%}",
        f"{summary['accuracy_low']:.1%} to {summary['accuracy_high']:.1%}",
        f"{summary['generated_tokens'] / summary['problems']:.0f}",
        f"{summary['flops'] / 1e12:.1f}",
        f"{summary['seconds']:.0f}",
    ]


def _setup(settings: Settings) -> dict[str, str | None]:
    """The settings of the search, but for its budget and seed. Long ones are cut, and told apart by a digest."""
    config = asdict(settings)
    sections = {key: config[key] for key in ("model", "prompt", "sampling", "search", "verifier", "grader")}
    sections["verifier"] = {key: value for key, value in config["verifier"].items() if key != "kv"}
    caches = {"kv": settings.kv, "verifier.kv": settings.verifier.kv}
    sections |= {name: {"dtype": kv.dtype} for name, kv in caches.items() if kv.dtype != "auto"}
    sections["voting"] = {"rule": settings.vote, "aggregation": settings.aggregation}
    return {
        key: value if len(value) <= 60 else f"...{value[-30:]} [{short_digest(value.encode())[:6]}]"
        for key, value in flatten(sections)
        if not key.endswith(_SPEED_ONLY)
    }


def _draws(summary: Mapping[str, Any], stored: VerifierRef | None) -> list[Any]:
    """All that decides the tokens at a path of a tree, and the scores that a replay cannot compute again."""
    deciding = ("model.", "kv.", "prompt.", "sampling.", "generator_fingerprint")
    setup = {key: value for key, value in summary["setup"].items() if key.startswith(deciding)}
    head = summary["setup"]["verifier_id"] if stored and not stored.separate else None
    return [summary["data_digest"], summary["seed"], setup, head]


def _describe(settings: Settings, stored: VerifierRef | None) -> str:
    kind = stored.card.kind if stored and stored.card else settings.verifier.kind
    if settings.search_name == "greedy":
        return "greedy"
    if kind == "none":
        return "majority" if settings.search_name == "best_of_n" else settings.search_name
    return f"{settings.search_name} + {kind}{'-fp8' if stored and stored.quantized else ''}"
