"""The labels that a verifier is trained on: from the user's file, or sampled by the generator."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from branchwise.engine.data.dataset import digest
from branchwise.engine.problem import Problem, family
from branchwise.engine.verifiers.gate import MIN_MIXED_PROBLEMS
from branchwise.engine.verifiers.holdout import hold_out
from branchwise.engine.verifiers.labels.labelled import LabelSource, write_labels
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.sampling import sample_labels, sample_labels_over
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.models import load_engine, load_pool
from branchwise.flows.resources.replicas import strategy_for_labels, submit_to_pool
from branchwise.flows.runs.prefect_api import stage
from branchwise.flows.runs.run import Run

log = logging.getLogger(__name__)

LABELS = "labels.jsonl"


def check_labels(settings: Settings) -> dict[str, str | None]:
    """Refuses a source that cannot give labels, and returns its digests."""
    if settings.labels.path:
        path = Path(settings.labels.path).expanduser()
        if path.is_dir():  # a gateway's record, which grows. The run keeps a copy
            return {"data_digest": None}
        next(read_labels(path), None)
        with path.open("rb") as file:
            return {"data_digest": hashlib.file_digest(file, "sha256").hexdigest()[:16]}
    problems = _problems(settings)
    _sampler(settings, problems)
    identity = load_pool(settings).facts["identity"] if settings.pooled else load_engine(settings).generator.identity
    return {
        "data_digest": digest(problems),
        "rows_digest": settings.rows_digest(problems),
        "generator_identity": identity,
    }


@stage
def collect_labels(run: Run, settings: Settings) -> LabelSource:
    if settings.labels.path:
        if (path := Path(settings.labels.path).expanduser()).is_dir():
            if not (run.folder / LABELS).exists():  # clients' text: for its owner only, and not sent to MLflow
                run.folder.chmod(0o700)
                write_labels(run.folder / LABELS, read_labels(path))
            path = run.folder / LABELS
        return partial(read_labels, path)
    sample = _sampler(settings, _problems(settings))
    with showing_progress("Labelling problems") as progress:
        labels = sample(run.folder / "labels.db", progress=progress)
    write_labels(run.folder / LABELS, labels())
    run.tracker.log_files(run.folder / LABELS)
    return labels


def warn_of_small_gate(settings: Settings) -> None:
    """Before any sampling. Only families with both right and wrong solutions count, and not all will have both."""
    if settings.labels.path:
        return
    families = {family(problem.question) for problem in _problems(settings)}
    if (held := len(hold_out(families, settings.gate.fraction, "gate"))) < 1.5 * MIN_MIXED_PROBLEMS:
        log.warning(
            "The gate gets %d of these %d families of problems, and needs %d with both right and wrong solutions. "
            "That is too few problems to count on a promotion: raise train.problems or gate.fraction.",
            *(held, len(families), MIN_MIXED_PROBLEMS),
        )


def count_overlap(settings: Settings, trained_on: frozenset[str]) -> int:
    """Warns of the problems that would be both trained and evaluated on."""
    data = replace(settings.data, limit=None)
    was_split = data.split == "train" or not (data.split or settings.labels.path)
    problems = data.load("test" if was_split else data.evaluation_split, allow_none=True, task=settings.active_task)
    if overlap := sum(family(problem.question) in trained_on for problem in problems):
        log.warning("%d of the %d evaluation problems of %s are also trained on.", overlap, len(problems), data.name)
    return overlap


def _problems(settings: Settings) -> list[Problem]:
    return settings.problems(settings.data.split or "train", settings.train.problems)


def _sampler(settings: Settings, problems: list[Problem]) -> Callable[..., LabelSource]:
    """Raises now what sampling would raise."""
    if settings.pooled:
        return partial(sample_labels_over, submit_to_pool("label", settings, problems), problems)
    engine = load_engine(settings)
    strategy = strategy_for_labels(settings, engine.generator)
    engine.check((problem.question for problem in problems), strategy)
    how = settings.labels, strategy
    return partial(sample_labels, engine, problems, *how, concurrency=settings.concurrency)
