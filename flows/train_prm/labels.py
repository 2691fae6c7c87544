"""The labels that a verifier is trained on: from the user's file, or sampled by the generator."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from branchwise.engine.data.dataset import Split, digest
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem, family
from branchwise.engine.verifiers.labels.labelled import LabelSource, write_labels
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.record import is_record
from branchwise.engine.verifiers.labels.sampling import sample_labels, sample_labels_over
from branchwise.engine.verifiers.labels.survey import within
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.inputs import load_problems, rows_digest
from branchwise.flows.resources.models import load_engine
from branchwise.flows.resources.replicas import load_pool, strategy_for_labels, submit_to_pool
from branchwise.flows.runs.prefect_api import stage
from branchwise.flows.runs.run import Run

log = logging.getLogger(__name__)

LABELS = "labels.jsonl"


def check_labels(settings: Settings) -> dict[str, str | None]:
    """Refuses a source that cannot give labels, and returns its digests."""
    if settings.labels.path:
        path = Path(settings.labels.path).expanduser()
        if is_record(path):  # a gateway's record, which grows. The run keeps a copy
            return {"data_digest": None}
        next(read_labels(path), None)
        with path.open("rb") as file:
            return {"data_digest": hashlib.file_digest(file, "sha256").hexdigest()[:16]}
    problems = training_problems(settings)
    _sampler(settings, problems)
    identity = load_pool(settings).facts["identity"] if settings.pooled else load_engine(settings).generator.identity
    return {
        "data_digest": digest(problems),
        "rows_digest": rows_digest(settings, problems),
        "generator_identity": identity,
    }


@stage
def collect_labels(run: Run, settings: Settings) -> LabelSource:
    if settings.labels.path:
        if is_record(path := Path(settings.labels.path).expanduser()):
            if not (run.folder / LABELS).exists():  # clients' text, which is not sent to MLflow
                write_labels(run.folder / LABELS, read_labels(path))
            path = run.folder / LABELS
        return partial(read_labels, path)
    sample = _sampler(settings, training_problems(settings))
    with showing_progress("Labelling problems") as progress:
        labels = sample(run.folder / "labels.db", progress=progress)
    write_labels(run.folder / LABELS, labels())
    run.tracker.log_files(run.folder / LABELS)
    return labels


def training_problems(settings: Settings) -> list[Problem]:
    if settings.data.split == "test":
        raise InputError("data.split=test would train on the evaluation problems. Leave it unset, or set it to all.")
    return load_problems(settings, settings.data.split or "train", settings.train.problems)


def without_evaluation(settings: Settings, labels: LabelSource) -> tuple[LabelSource, list[str]]:
    """Leaves out the problems that `data` evaluates on, unless `data.split=all`. Returns the family of each."""
    if not settings.labels.path and settings.data.split != "all":  # they were sampled from the training side
        return labels, []
    data, families = replace(settings.data, limit=None), {family(row.question) for row in labels()}

    def among_labels(split: Split) -> list[str]:
        problems = data.load(split, allow_none=True, task=settings.active_task if data.path or data.hub.id else None)
        return [key for problem in problems if (key := family(problem.question)) in families]

    shared = among_labels("test" if data.split == "train" else data.evaluation_split)
    if data.split == "all":
        return labels, shared
    if not data.split and len(set(shared)) > len(families) / 2:  # the labels were made from this file, so it is split
        shared = among_labels("test")
    if shared:
        log.info("%d evaluation problems of %s are among the labels, and are left out.", len(shared), data.name)
    if shared and families <= set(shared):
        raise InputError(f"Every label is to an evaluation problem of {data.name}. Give others, or data.split=all.")
    return within(labels, families - set(shared)), shared


def _sampler(settings: Settings, problems: list[Problem]) -> Callable[..., LabelSource]:
    """Raises now what sampling would raise."""
    if settings.pooled:
        return partial(sample_labels_over, submit_to_pool("label", settings, problems), problems)
    engine = load_engine(settings)
    strategy = strategy_for_labels(settings, engine.generator)
    engine.check((problem.question for problem in problems), strategy)
    how = settings.labels, strategy
    return partial(sample_labels, engine, problems, *how, concurrency=settings.concurrency)
