"""`evaluate`: the accuracy and cost of one strategy on a set of problems."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from branchwise.engine.data.dataset import digest
from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.report import REPORT, Source, write_report
from branchwise.engine.evaluation.run import PREDICTIONS, TRACES, TREES, evaluate, read_predictions
from branchwise.engine.evaluation.summary import RunSummary
from branchwise.engine.problem import Problem, family
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.inputs import load_problems, rows_digest
from branchwise.flows.resources.solvers import Subject, open_subject, trained_on
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run

log = logging.getLogger(__name__)

_TABLE = "id", "question", "answer", "predicted", "correct", "score", "response", "generated_tokens", "flops"

Families = Callable[[], frozenset[str]]  # a function, since Prefect stores a flow's parameters and limits their size


@run_flow("evaluate")
def evaluate_flow(
    settings: Settings, earlier: Sequence[Run] = (), label: str = "", others_trained_on: Families | None = None
) -> Run:
    """Replays what steps it can from the `earlier` evaluations. `label` tells it from the others of a sweep.

    It leaves out what its verifier was trained on, and what those of the runs that it will be compared with were.
    """
    problems, subject, leave_out = stage(prepare)(settings, others_trained_on)
    if subject.stored:  # the logged config names the version, since an alias moves on
        settings = settings.with_verifier(uri=subject.stored.uri)
    name = f"{subject.description.strategy}, budget {settings.budget}, {subject.model} on {settings.data.name}"
    name = f"{label}: {name}" if label else name
    digests = {"data_digest": digest(problems), "rows_digest": rows_digest(settings, problems)}
    with open_run("evaluate", name, settings, **digests, **subject.contents) as run:
        if not run.finished:
            reuse = _replayable(earlier, subject, digest(problems)) if settings.reuse and _can_replay(settings) else []
            if subject.stored and subject.stored.version and subject.stored.version.model_id:
                run.tracker.log_model_used(subject.stored.version.model_id)
            summary = search(run.folder, subject, problems, reuse, leave_out)
            publish(run, replace(summary, concurrency=min(settings.concurrency, summary.problems)))
    return run


def prepare(
    settings: Settings, others_trained_on: Families | None = None
) -> tuple[list[Problem], Subject, frozenset[str]]:
    """Returns the problems, what solves them, and the families among them to leave out."""
    if settings.cascade.stages:
        raise InputError("A cascade is evaluated by itself: not in a sweep, a schedule or through a url.")
    problems = load_problems(settings)
    subject = open_subject(settings, problems)
    others = others_trained_on() if others_trained_on else frozenset()
    return problems, subject, _to_leave_out(settings, subject, problems, others)


def trained_on_by_any(jobs: Iterable[Settings], more: Families | None = None) -> Families:
    """Returns what runs must all leave out, to be on the same problems."""
    return cache(
        lambda: (more() if more else frozenset[str]()).union(*(trained_on(job) for job in jobs if not job.url))
    )


def _to_leave_out(
    settings: Settings, subject: Subject, problems: Sequence[Problem], others: frozenset[str]
) -> frozenset[str]:
    families = others.union(subject.solver.trained_on or ())
    if not families or settings.data.split in ("all", "train"):
        return frozenset()
    if (present := {family(problem.question) for problem in problems}) <= families:
        raise InputError(
            f"A verifier was trained on all {len(problems)} of these problems, or on variants of them, so none is left "
            "to measure it on. Give other problems or raise data.limit, or set data.split=all to count them anyway."
        )
    return families & present


@stage
def search(
    folder: Path, subject: Subject, problems: Sequence[Problem], reuse: Sequence[Path], leave_out: frozenset[str]
) -> RunSummary:
    for warning in subject.warnings:
        log.warning("%s", warning)
    with showing_progress(subject.description.strategy) as progress:
        summary = evaluate(subject.solver, problems, folder, progress, reuse, leave_out)
    if failed := summary.failed_problems:
        log.warning("%d problems failed, and count as wrong. %s gives the reasons.", failed, PREDICTIONS)
    if (unfinished := summary.unfinished_problems) > summary.problems / 10:
        log.warning("%d problems got no finished solution. Raise budget or prompt.max_tokens.", unfinished)
    cut_short = subject.client.cut_short if subject.client else 0
    return RunSummary(**vars(subject.description), **vars(summary), cut_short_problems=cut_short)


@stage
def publish(run: Run, summary: RunSummary) -> None:
    write_report(run.folder / REPORT, run.name, [Source.unpublished(run.folder, run.name, asdict(summary))])
    run.tracker.log_files(run.folder / PREDICTIONS, run.folder / TREES, run.folder / REPORT)
    run.tracker.log_table("predictions_table.json", _TABLE, read_predictions(run.folder))
    run.tracker.log_traces(run.folder / TRACES)
    run.tracker.log_metrics({f"pass_at_{k}": value for k, value in summary.pass_at.items()})
    run.tracker.log_metrics({f"guessing_pass_at_{k}": value for k, value in summary.guessing_pass_at.items()})
    for level, figures in summary.by_difficulty.items():
        run.tracker.log_metrics(figures, prefix=f"difficulty/{level}/")
    if summary.verifier:
        run.tracker.set_tags(verifier=summary.verifier)
    run.finish(asdict(summary))


def _can_replay(settings: Settings) -> bool:
    """Any other verifier might read hidden states, which a replay lacks. A server need not repeat its samples."""
    return not (settings.model.url or settings.verifier._target_ or settings.verifier.times)


def _replayable(earlier: Sequence[Run], subject: Subject, data_digest: str) -> list[Path]:
    """Finds the runs that sampled the same tokens at each path, with any scores that a replay cannot compute again."""
    head = ("verifier_",) if subject.stored and not subject.stored.separate else ()
    deciding = ("model.", "kv.", "prompt.", "sampling.", "generator_", *head)

    def draws(summary: Mapping[str, Any]) -> tuple[Any, ...]:
        setup = {key: value for key, value in summary["setup"].items() if key.startswith(deciding)}
        return summary["data_digest"], summary["seed"], setup

    wanted = draws(vars(subject.description) | {"data_digest": data_digest})
    return [] if subject.client else [run.folder for run in earlier if draws(run.summary) == wanted]
