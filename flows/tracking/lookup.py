"""Finds runs in MLflow, and downloads their evaluations."""

import heapq
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.evaluation.report import Source
from branchwise.engine.evaluation.run import FORMAT_VERSION, PREDICTIONS, TREES
from branchwise.engine.files import read_document
from branchwise.flows.tracking.connection import paged
from branchwise.flows.tracking.tracker import client

_SUMMARY = "summary.json"
_MAX_EXPERIMENTS = 100  # in one search, on Databricks


def search_runs(condition: str) -> Iterator[Any]:
    """Searches every experiment, newest run first."""
    experiments = [experiment.experiment_id for experiment in paged(client().search_experiments)]
    search = partial(client().search_runs, filter_string=condition, order_by=["start_time DESC"])
    groups = (experiments[start : start + _MAX_EXPERIMENTS] for start in range(0, len(experiments), _MAX_EXPERIMENTS))
    return heapq.merge(*(paged(partial(search, group)) for group in groups), key=lambda run: -run.info.start_time)


def locate(reference: str) -> Any:
    # Names are matched here, since MLflow's filters have no way to quote all of them.
    by_id = re.fullmatch(r"[0-9a-f]{32}", reference)
    runs = search_runs(f"attributes.run_id = '{reference}'" if by_id else "tags.command != ''")
    matches = [run for run in runs if by_id or run.info.run_name == reference]
    if not matches:
        raise InputError(f"{reference} is neither a folder nor the id or name of a run in MLflow.")
    if len(matches) > 1:
        ids = ", ".join(run.info.run_id for run in matches[:5])
        raise InputError(f"{len(matches)} runs are called {reference!r}. Give an id; the newest are {ids}.")
    return matches[0]


def download(run: Any, downloads: Path, trees: bool) -> list[Source]:
    is_evaluation = run.data.tags.get("command") == "evaluate"
    folder = _fetch(run, downloads, [PREDICTIONS, *([TREES] if trees else [])] if is_evaluation else [])
    if is_evaluation:
        return [Source.read(folder, _name(run))]
    # Not its nested runs: a sweep starts those in another order, and a resumed pipeline leaves some unfinished.
    listed = read_document(folder / _SUMMARY, FORMAT_VERSION).get("evaluations", [])
    parts = [locate(part["mlflow_run_id"]) for part in (listed.values() if isinstance(listed, dict) else listed)]
    return [source for part in parts for source in download(part, downloads, trees)]


def download_nested(run: Any, downloads: Path, files: Sequence[str]) -> Iterator[Path]:
    """Yields a folder for the run, and for each finished run inside it, with those of the files that it has."""
    yield _fetch(run, downloads, files)
    for nested in reversed(list(search_runs(f"tags.mlflow.parentRunId = '{run.info.run_id}'"))):
        if nested.info.status == "FINISHED":
            yield from download_nested(nested, downloads, files)


def _fetch(run: Any, downloads: Path, files: Sequence[str]) -> Path:
    """Downloads a finished run's summary, and those of the files that it has, into a new folder."""
    name, logged = _name(run), {artifact.path for artifact in client().list_artifacts(run.info.run_id)}
    if _SUMMARY not in logged:
        raise InputError(f"The run {name} has not finished. If it was interrupted, repeat its command to finish it.")
    folder = tempfile.mkdtemp(dir=downloads)
    try:
        for file in logged.intersection([_SUMMARY, *files]):
            client().download_artifacts(run.info.run_id, file, folder)
    except Exception as error:  # each artifact store fails in its own way
        raise InputError(redact(f"Cannot fetch the results of {name}: {first_line(error)}")) from None
    return Path(folder)


def _name(run: Any) -> str:
    return f"{run.info.run_name} [{run.info.run_id[:8]}]"
