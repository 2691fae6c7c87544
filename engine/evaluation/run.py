"""Searches many problems at once, and keeps each result as it comes."""

import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from branchwise.engine.concurrency import Progress, for_each, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError
from branchwise.engine.evaluation.data import digest
from branchwise.engine.evaluation.prediction import Grader, Prediction, failed, graded, predict
from branchwise.engine.evaluation.summary import Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem, family
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.search.replay import NotRecordedError, Recorded, Replay, shadow
from branchwise.engine.search.result import Result
from branchwise.engine.search.strategy import Strategy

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
    generator, stand_in = engine.generator, shadow(engine.generator)
    with Journal(folder / _JOURNAL) as journal:
        ledger = _Ledger(journal, len(problems), progress)

        def go_through(model: Generator, work: Callable[[int], Awaitable[Prediction | None]]) -> None:
            cache = model.runtime.cache
            cache.clear()  # so that no search is cheaper for having followed another run, or a replay that failed
            if strategy.verifier:
                strategy.verifier.forget()

            async def attempt(position: int) -> None:
                if found := await work(position):
                    ledger.save(position, found, (cache.peak_pages, cache.unshared_at_peak), model is not generator)

            for_each(ledger.pending(), attempt, concurrency)

        async def replay(source: Journal, position: int) -> Prediction | None:
            problem = problems[position]
            if recording := [Recorded(*step) for step in source.get(position)["recording"]]:
                tokens = engine.encode(problem.question)
                with suppress(NotRecordedError):
                    tree = Replay(recording, stand_in, engine.prompt, strategy, problem.question, tokens)
                    return await predict(problem, tree, grader)
            return None

        async def sample(position: int) -> Prediction:
            problem = problems[position]
            try:
                return await predict(problem, engine.tree(problem.question, strategy), grader)
            except TooLongError as error:
                return failed(problem, error)

        for other in reuse:
            with Journal(other / _JOURNAL) as source:
                go_through(stand_in, partial(replay, source))
        go_through(generator, sample)
        tally = _write_results(journal, folder, generator.name)

    return tally.summary(
        resumed_problems=ledger.resumed,
        problems_seen_in_training=seen_in_training(problems, strategy),
        page_size=generator.runtime.cache.page_size,
        kv_heads_per_rank=list(generator.kv_heads),
        data_digest=digest(problems),
    )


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
        ledger = _Ledger(journal, len(problems), progress)

        async def ask(position: int) -> None:
            problem, started = problems[position], time.time()
            try:
                found = await graded(problem, await solve(problem.question), grader)
                found = replace(found, times=[(started, time.time())])
            except TooLongError as error:
                found = failed(problem, error)
            ledger.save(position, found)

        for_each(ledger.pending(), ask, concurrency)
        tally = _write_results(journal, folder, generator)
    summary = tally.summary(resumed_problems=ledger.resumed, data_digest=digest(problems), **facts)
    return replace(summary, peak_pages=None, unshared_pages=None)  # other clients share its pool


class _Ledger:
    """Which problems are done, and each one's share of the run's time."""

    def __init__(self, journal: Journal, problems: int, progress: Progress) -> None:
        self._journal, self._problems, self._progress = journal, problems, progress
        self._done, self._clock = journal.positions(), time.perf_counter()
        self.resumed = len(self._done)
        progress(self.resumed, problems)

    def pending(self) -> Iterator[int]:
        return (position for position in range(self._problems) if position not in self._done)

    def save(self, position: int, found: Prediction, pages: tuple[int, int] = (0, 0), reused: bool = False) -> None:
        before, self._clock = self._clock, time.perf_counter()
        entry = {"row": found.row, "nodes": found.nodes, "times": found.times, "seconds": self._clock - before}
        entry |= {"reused": reused, "pages": pages, "recording": [] if reused else found.recording}
        self._journal.put(position, entry)
        self._done.add(position)
        self._progress(len(self._done), self._problems)


def seen_in_training(problems: Sequence[Problem], strategy: Strategy) -> int:
    """How many problems the verifier was trained on, up to names and numbers."""
    families = strategy.verifier.trained_on if strategy.verifier else frozenset()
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
