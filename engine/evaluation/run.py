"""Searches many problems at once, and keeps each result as it comes."""

import json
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from branchwise.engine.concurrency import Progress, WorkItem, no_progress
from branchwise.engine.data.dataset import digest
from branchwise.engine.evaluation.prediction import Prediction
from branchwise.engine.evaluation.solver import Solver
from branchwise.engine.evaluation.summary import Load, Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem, family

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"
TREES = "trees.jsonl"
TRACES = "traces.jsonl"
MAX_TRACES = 20
_JOURNAL = "progress.db"
_PROBLEM_KEYS = ("format_version", "id", "question", "answer")


def evaluate(
    solver: Solver,
    problems: Sequence[Problem],
    folder: Path,
    progress: Progress = no_progress,
    reuse: Sequence[Path] = (),
    leave_out: Collection[str] = (),
) -> Summary:
    """Leaves the predictions and the trees in `folder`. Problems already finished there are not searched again.

    `reuse` names evaluations of the same problems whose steps a `Replay` of this one could take. Problems of the
    families in `leave_out` keep their positions and count in the digest, so that runs which differ in them still pair.
    """
    kept = {at: each for at, each in enumerate(problems) if not (leave_out and family(each.question) in leave_out)}
    after = {at: kept[before].question for before, at in pairwise(kept)}
    with Journal(folder / _JOURNAL) as journal:
        checkpoints = _Checkpoints(journal, kept, progress)

        def item(position: int, **more: Any) -> WorkItem:
            return position, {"problem": vars(problems[position]), "after": after.get(position, ""), **more}

        def save(position: int, worker: int, fields: dict[str, Any] | None, reused: bool = False) -> None:
            if fields:
                checkpoints.save(position, Prediction(**fields | {"row": fields["row"] | {"worker": worker}}), reused)

        for other in reuse:
            with Journal(other / _JOURNAL) as source:
                held = source.positions()
                recordings = ((at, source.get(at)["recording"]) for at in checkpoints.pending() if at in held)
                replays = (item(at, recording=steps) for at, steps in recordings if steps)
                solver.predict_all(replays, partial(save, reused=True))
        solver.predict_all(map(item, checkpoints.pending()), save)
        figures = _write_results(map(journal.get, kept), folder, solver)
    return Summary(
        **figures,
        resumed_problems=checkpoints.resumed,
        left_out_problems=len(problems) - len(kept),
        page_size=solver.page_size,
        kv_heads_per_rank=solver.kv_heads_per_rank,
        data_digest=digest(problems),
    )


class _Checkpoints:
    """Which problems are done, and each one's share of the run's time."""

    def __init__(self, journal: Journal, positions: Collection[int], progress: Progress) -> None:
        self._journal, self._positions, self._progress = journal, positions, progress
        self._done, self._clock = journal.positions().intersection(positions), time.perf_counter()
        self.resumed = len(self._done)
        progress(self.resumed, len(positions))

    def pending(self) -> Iterator[int]:
        return (position for position in self._positions if position not in self._done)

    def save(self, position: int, found: Prediction, reused: bool = False) -> None:
        before, self._clock = self._clock, time.perf_counter()
        entry = {"row": found.row, "nodes": found.nodes, "times": found.times, "seconds": self._clock - before}
        entry |= {"reused": reused, "pages": found.pages, "recording": [] if reused else found.recording}
        self._journal.put(position, entry)
        self._done.add(position)
        self._progress(len(self._done), len(self._positions))


def read_predictions(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / PREDICTIONS).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def sampled_tokens(folder: Path) -> int:
    """Counts the tokens that the evaluations in a folder have sampled, less those that they replayed."""
    tokens = 0
    for path in folder.rglob(_JOURNAL):
        with Journal(path) as journal:
            tokens += sum(entry["row"]["generated_tokens"] for entry, _ in journal.entries() if not entry["reused"])
    return tokens


def _write_results(entries: Iterable[Any], folder: Path, solver: Solver) -> dict[str, Any]:
    tally, load, traces = Tally(solver.task), Load(), 0
    with (
        writing_lines(folder / PREDICTIONS) as write_prediction,
        writing_lines(folder / TREES) as write_tree,
        writing_lines(folder / TRACES) as write_trace,
    ):
        for entry in entries:
            row, nodes = entry["row"] | {"seen_in_training": solver.has_seen(entry["row"]["question"])}, entry["nodes"]
            write_prediction(row)
            write_tree({**{key: row[key] for key in _PROBLEM_KEYS}, "generator": solver.generator, "nodes": nodes})
            latency = None
            if entry["times"] and not entry["reused"]:
                whole, *steps = ({"started": started, "ended": ended} for started, ended in entry["times"])
                latency = whole["ended"] - whole["started"]
                if len(steps) == len(nodes) and (traces := traces + 1) <= MAX_TRACES:  # a server times no step
                    write_trace(row | whole | {"nodes": [n | times for n, times in zip(nodes, steps, strict=True)]})
            tally.add(row)
            load.add(latency, entry["seconds"], tuple(entry["pages"]), entry["reused"])
    return tally.figures() | load.figures()
