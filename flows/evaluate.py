"""`evaluate`: the accuracy and cost of one strategy on a set of problems."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from branchwise.engine.data.dataset import digest
from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.report import REPORT, Source, write_report
from branchwise.engine.evaluation.run import PREDICTIONS, TRACES, TREES, evaluate, read_predictions
from branchwise.engine.evaluation.summary import Description, RunSummary
from branchwise.engine.problem import Problem
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.solvers import Subject, open_subject
from branchwise.flows.runs.prefect_api import run_flow, stage
from branchwise.flows.runs.run import Run, open_run

log = logging.getLogger(__name__)

_TABLE = "id", "question", "answer", "predicted", "correct", "score", "response", "generated_tokens", "flops"


@run_flow("evaluate")
def evaluate_flow(settings: Settings, earlier: Sequence[Run] = (), label: str = "") -> Run:
    """Replays what steps it can from the `earlier` evaluations. `label` tells it from the others of a sweep."""
    problems, subject = stage(prepare)(settings)
    if subject.stored:  # the logged config names the version, since an alias moves on
        settings = settings.with_verifier(uri=subject.stored.uri)
    name = f"{subject.description.strategy}, budget {settings.budget}, {subject.model} on {settings.data.name}"
    name = f"{label}: {name}" if label else name
    digests = {"data_digest": digest(problems), "rows_digest": settings.rows_digest(problems)}
    with open_run("evaluate", name, settings, **digests, **subject.contents) as run:
        if not run.finished:
            reuse = _replayable(earlier, subject, digest(problems)) if settings.reuse and _can_replay(settings) else []
            if subject.stored and subject.stored.version and subject.stored.version.model_id:
                run.tracker.log_model_used(subject.stored.version.model_id)
            summary = search(run.folder, subject, problems, reuse)
            publish(run, replace(summary, concurrency=min(settings.concurrency, len(problems))))
    return run


def prepare(settings: Settings) -> tuple[list[Problem], Subject]:
    if settings.cascade.stages:
        raise InputError("A cascade is evaluated by itself: not in a sweep, a schedule or through a url.")
    problems = settings.problems()
    return problems, open_subject(settings, problems)


@stage
def search(folder: Path, subject: Subject, problems: Sequence[Problem], reuse: Sequence[Path]) -> RunSummary:
    if seen := subject.solver.count_seen(problems):
        log.warning("The verifier was trained on %d of these %d problems. Try data.split=test.", seen, len(problems))
    for warning in subject.warnings:
        log.warning("%s", warning)
    with showing_progress(subject.description.strategy) as progress:
        summary = evaluate(subject.solver, problems, folder, progress, reuse)
    if subject.client and (cut_short := subject.client.cut_short):
        log.warning("%d searches reached the server's deadline. Lower concurrency or budget.", cut_short)
    if failed := summary.failed_problems:
        log.warning("%d problems failed, and count as wrong. %s gives the reasons.", failed, PREDICTIONS)
    if (unfinished := summary.unfinished_problems) > summary.problems / 10:
        log.warning("%d problems got no finished solution. Raise budget or prompt.max_tokens.", unfinished)
    if partly := summary.partly_scored_problems:
        log.warning("In %d problems, some steps lay beyond the verifier's context and have no score.", partly)
    return RunSummary(**vars(subject.description), **vars(summary))


@stage
def publish(run: Run, summary: RunSummary) -> None:
    write_report(run.folder / REPORT, run.name, [Source.unpublished(run.folder, run.name, asdict(summary))])
    run.tracker.log_files(run.folder / PREDICTIONS, run.folder / TREES, run.folder / REPORT)
    run.tracker.log_table("predictions_table.json", _TABLE, read_predictions(run.folder))
    run.tracker.log_traces(run.folder / TRACES)
    run.tracker.log_metrics({f"pass_at_{k}": value for k, value in summary.pass_at.items()})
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

    def draws(described: Description) -> tuple[int, dict[str, str | None]]:
        return described.seed, {key: value for key, value in described.setup.items() if key.startswith(deciding)}

    summaries = {} if subject.client else {run.folder: RunSummary.of(run.summary) for run in earlier}
    wanted = data_digest, draws(subject.description)
    return [folder for folder, summary in summaries.items() if (summary.data_digest, draws(summary)) == wanted]
