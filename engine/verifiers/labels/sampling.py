"""Labels a data set from the generator's own samples, into a journal from which a stopped run resumes."""

import base64
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from branchwise.engine.concurrency import MapTasks, Progress, map_locally, no_progress
from branchwise.engine.data.readers import make_row
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError, naming_problem
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.algorithms import BestOfN
from branchwise.engine.search.strategy import MAX_BUDGET, Strategy
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.head import Tap
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.methods import Labelling, label_problem
from branchwise.engine.verifiers.labels.reading import parse_labels
from branchwise.engine.verifiers.product import Product

log = logging.getLogger(__name__)


def labelling_strategy(
    sampling: Sampling, seed: int, task: Task, taps: tuple[int, ...] = (), judge: Verifier | None = None
) -> Strategy:
    """With `taps`, labels come with a head's input, pooled while the steps were sampled."""
    tap = Tap(taps) if taps else None
    verifier = Product(tap, judge) if tap and judge else tap or judge
    return Strategy(BestOfN(), verifier, MAX_BUDGET, sampling=sampling, seed=seed, task=task)


def sample_labels(
    engine: Engine,
    problems: Sequence[Problem],
    labelling: Labelling,
    strategy: Strategy,
    journal_path: Path,
    concurrency: int = 64,
    progress: Progress = no_progress,
) -> LabelSource:
    """Problems that are already in the journal are not sampled again."""
    label = partial(label_as_entry, engine, labelling, strategy)
    here = partial(map_locally, label, labelling.max_in_flight(concurrency))
    return sample_labels_over(here, problems, journal_path, progress)


def sample_labels_over(
    map_tasks: MapTasks, problems: Sequence[Problem], journal_path: Path, progress: Progress
) -> LabelSource:
    """`sample_labels`, on workers that run `label_as_entry`."""
    with Journal(journal_path) as journal:
        done = journal.positions()

        def save(position: int, _: int, entry: dict[str, Any]) -> None:
            if entry["error"]:
                log.warning("Problem %s gives no labels. %s", problems[position].id, entry["error"])
            journal.put(position, entry["rows"], base64.b64decode(entry["encodings"]))
            done.add(position)
            progress(len(done), len(problems))

        progress(len(done), len(problems))
        map_tasks(((at, {"problem": vars(problem)}) for at, problem in enumerate(problems) if at not in done), save)
    return lambda: read_journal(journal_path)


async def label_as_entry(
    engine: Engine, labelling: Labelling, strategy: Strategy, problem: Mapping[str, Any]
) -> dict[str, Any]:
    rows, error, arrays = [], None, io.BytesIO()
    try:
        with naming_problem(problem["id"]):
            rows = await label_problem(engine, Problem(**problem), labelling, strategy)
    except TooLongError as cause:
        error = str(cause)
    np.savez(arrays, *(row.encodings for row in rows if row.encodings is not None))
    encodings = base64.b64encode(arrays.getvalue()).decode()
    return {"rows": [row.to_row() for row in rows], "encodings": encodings, "error": error}


def read_journal(path: Path) -> Iterator[Labelled]:
    with Journal(path) as journal:
        for rows, data in journal.entries():
            arrays = np.load(io.BytesIO(data or b""), allow_pickle=False)
            for index, fields in enumerate(rows):
                yield replace(parse_labels(make_row(str(path), fields))[0], encodings=arrays.get(f"arr_{index}"))
