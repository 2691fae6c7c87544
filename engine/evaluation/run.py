"""Searches many problems at once, and keeps each result as it comes."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from branchwise.engine.concurrency import Progress, for_each, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError
from branchwise.engine.evaluation.data import digest
from branchwise.engine.evaluation.prediction import Grader, Prediction, failed, predict
from branchwise.engine.evaluation.summary import Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.journal import Journal
from branchwise.engine.kv import TreeCache
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.replay import NotRecordedError, Recorded, Replay, shadow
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
    generator.runtime.cache.clear()  # so that no run is cheaper for having followed another
    if strategy.verifier:
        strategy.verifier.forget()
    with Journal(folder / _JOURNAL) as journal, ExitStack() as stack:
        sources = [stack.enter_context(Journal(other / _JOURNAL)) for other in reuse]
        done, clock = journal.positions(), time.perf_counter()
        resumed = len(done)

        def save(position: int, found: Prediction, cache: TreeCache, reused: bool) -> None:
            nonlocal clock
            before, clock = clock, time.perf_counter()
            entry = {"row": found.row, "nodes": found.nodes, "times": found.times, "seconds": clock - before}
            entry |= {"reused": reused, "pages": (cache.peak_pages, cache.unshared_at_peak)}
            journal.put(position, entry | {"recording": [] if reused else found.recording})
            done.add(position)
            progress(len(done), len(problems))

        async def replay(position: int) -> None:
            problem = problems[position]
            for source in sources:
                if recording := [Recorded(*step) for step in source.get(position)["recording"]]:
                    tokens = engine.encode(problem.question)
                    tree = Replay(recording, stand_in, engine.prompt, strategy, problem.question, tokens)
                    with suppress(NotRecordedError):
                        return save(position, await predict(problem, tree, grader), stand_in.runtime.cache, True)
            return None

        async def sample(position: int) -> None:
            problem = problems[position]
            try:
                found = await predict(problem, engine.tree(problem.question, strategy), grader)
            except TooLongError as error:
                found = failed(problem, error)
            save(position, found, generator.runtime.cache, False)

        progress(resumed, len(problems))
        for work in (replay, sample):
            for_each((position for position in range(len(problems)) if position not in done), work, concurrency)
        tally = _write_results(journal, folder, generator.name)

    return tally.summary(
        resumed_problems=resumed,
        problems_seen_in_training=seen_in_training(problems, strategy),
        page_size=generator.runtime.cache.page_size,
        kv_heads_per_rank=list(generator.kv_heads),
        data_digest=digest(problems),
    )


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
                if (traces := traces + 1) <= MAX_TRACES:
                    write_trace(row | whole | {"nodes": [n | times for n, times in zip(nodes, steps, strict=True)]})
            tally.add(row, latency, entry["seconds"], tuple(entry["pages"]), entry["reused"])
    return tally
