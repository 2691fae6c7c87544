"""Searches many problems at once, and keeps each result as it comes."""

import json
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from branchwise.engine.concurrency import Done, MapTasks, Progress, Task, for_each, map_locally, no_progress
from branchwise.engine.data.dataset import digest
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError
from branchwise.engine.evaluation.prediction import Prediction, Predictor, failed, graded
from branchwise.engine.evaluation.summary import Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.result import Result
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.tasks.grading import Grader

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"
TREES = "trees.jsonl"
TRACES = "traces.jsonl"
MAX_TRACES = 20
_JOURNAL = "progress.db"
_PROBLEM_KEYS = ("format_version", "id", "question", "answer")


def evaluate(
    engine: Engine,
    problems: Sequence[Problem],
    strategy: Strategy,
    folder: Path,
    concurrency: int = 64,
    progress: Progress = no_progress,
    grader: Grader | None = None,
    reuse: Sequence[Path] = (),
) -> Summary:
    """Leaves the predictions and the trees in `folder`. Problems already finished there are not searched again.

    `reuse` names evaluations of the same problems whose steps a `Replay` of this one could take.
    """

    def here(tasks: Iterable[Task], done: Done) -> None:
        map_locally(Predictor(engine, strategy, grader).predict, concurrency, tasks, done)

    generator, trained_on = engine.generator, strategy.verifier.trained_on if strategy.verifier else frozenset()
    facts = {"page_size": generator.runtime.cache.page_size, "kv_heads_per_rank": list(generator.kv_heads)}
    facts |= {"problems_seen_in_training": seen_in_training(problems, trained_on)}
    return evaluate_over(here, problems, folder, generator.name, progress, reuse, **facts)


def evaluate_over(
    map_tasks: MapTasks,
    problems: Sequence[Problem],
    folder: Path,
    generator: str,
    progress: Progress = no_progress,
    reuse: Sequence[Path] = (),
    **facts: Any,
) -> Summary:
    """`evaluate`, on workers that make a new `Predictor` for each call of `map_tasks`. `facts` complete the summary."""
    with Journal(folder / _JOURNAL) as journal:
        checkpoints = _Checkpoints(journal, len(problems), progress)

        def task(position: int, **more: Any) -> Task:
            return position, {"problem": asdict(problems[position]), **more}

        def save(position: int, worker: int, fields: dict[str, Any] | None, reused: bool = False) -> None:
            if fields:
                checkpoints.save(position, Prediction(**fields | {"row": fields["row"] | {"worker": worker}}), reused)

        for other in reuse:
            with Journal(other / _JOURNAL) as source:
                replays = (
                    task(at, recording=steps) for at in checkpoints.pending() if (steps := source.get(at)["recording"])
                )
                map_tasks(replays, partial(save, reused=True))
        map_tasks(map(task, checkpoints.pending()), save)
        tally = _write_results(journal, folder, generator)
    return tally.summary(resumed_problems=checkpoints.resumed, data_digest=digest(problems), **facts)


def evaluate_served(
    solve: Callable[[str], Awaitable[Result]],
    problems: Sequence[Problem],
    folder: Path,
    generator: str,
    concurrency: int,
    progress: Progress = no_progress,
    grader: Grader | None = None,
    **facts: Any,
) -> Summary:
    """`evaluate`, for searches that a server runs. `facts` are the fields of the summary that only it knows."""
    with Journal(folder / _JOURNAL) as journal:
        checkpoints = _Checkpoints(journal, len(problems), progress)

        async def ask(position: int) -> None:
            problem, started = problems[position], time.time()
            try:
                found = await graded(problem, await solve(problem.question), grader)
                found = replace(found, times=[(started, time.time())])
            except TooLongError as error:
                found = failed(problem, error)
            checkpoints.save(position, found)

        for_each(checkpoints.pending(), ask, concurrency)
        tally = _write_results(journal, folder, generator)
    summary = tally.summary(resumed_problems=checkpoints.resumed, data_digest=digest(problems), **facts)
    return replace(summary, peak_pages=None, unshared_pages=None)  # other clients share its pool


class _Checkpoints:
    """Which problems are done, and each one's share of the run's time."""

    def __init__(self, journal: Journal, problems: int, progress: Progress) -> None:
        self._journal, self._problems, self._progress = journal, problems, progress
        self._done, self._clock = journal.positions(), time.perf_counter()
        self.resumed = len(self._done)
        progress(self.resumed, problems)

    def pending(self) -> Iterator[int]:
        return (position for position in range(self._problems) if position not in self._done)

    def save(self, position: int, found: Prediction, reused: bool = False) -> None:
        before, self._clock = self._clock, time.perf_counter()
        entry = {"row": found.row, "nodes": found.nodes, "times": found.times, "seconds": self._clock - before}
        entry |= {"reused": reused, "pages": found.pages, "recording": [] if reused else found.recording}
        self._journal.put(position, entry)
        self._done.add(position)
        self._progress(len(self._done), self._problems)


def seen_in_training(problems: Sequence[Problem], families: Collection[str]) -> int:
    """How many problems are in the `families` that a verifier was trained on."""
    return sum(family(problem.question) in families for problem in problems) if families else 0


def read_predictions(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / PREDICTIONS).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _write_results(journal: Journal, folder: Path, generator: str) -> Tally:
    tally, traces = Tally(), 0
    with (
        writing_lines(folder / PREDICTIONS) as write_prediction,
        writing_lines(folder / TREES) as write_tree,
        writing_lines(folder / TRACES) as write_trace,
    ):
        for entry, _ in journal.entries():
            row, nodes = entry["row"], entry["nodes"]
            write_prediction(row)
            write_tree({**{key: row[key] for key in _PROBLEM_KEYS}, "generator": generator, "nodes": nodes})
            latency = None
            if entry["times"] and not entry["reused"]:
                whole, *steps = ({"started": started, "ended": ended} for started, ended in entry["times"])
                latency = whole["ended"] - whole["started"]
                if len(steps) == len(nodes) and (traces := traces + 1) <= MAX_TRACES:  # a server times no step
                    write_trace(row | whole | {"nodes": [n | times for n, times in zip(nodes, steps, strict=True)]})
            tally.add(row, latency, entry["seconds"], tuple(entry["pages"]), entry["reused"])
    return tally
