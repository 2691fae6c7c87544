"""Labels from the generator's own samples, graded against the gold answer."""

import asyncio
import base64
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from branchwise.engine.concurrency import MapTasks, Progress, map_locally, no_progress
from branchwise.engine.data.readers import make_row
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError, naming_problem, require_positive
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.algorithms import BestOfN
from branchwise.engine.search.node import Node
from branchwise.engine.search.strategy import MAX_BUDGET, Strategy
from branchwise.engine.search.tree import Tree
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.head import Tap, encode
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.reading import parse_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelling:
    """`outcome` gives each step its solution's verdict. `monte_carlo` gives it the share of `rollouts` from it that end
    right. `first_error` bisects a wrong solution for the first step from which none of `rollouts` ends right."""

    method: Literal["outcome", "monte_carlo", "first_error"] = "outcome"
    solutions: int = 6
    rollouts: int = 4

    def __post_init__(self) -> None:
        require_positive("labels", solutions=self.solutions, rollouts=self.rollouts)

    def max_in_flight(self, concurrency: int) -> int:
        """The problems to label at once. Each fills many rows of a batch."""
        return -(-concurrency * 4 // self.solutions)


def labelling_strategy(sampling: Sampling, seed: int, task: Task, taps: tuple[int, ...] = ()) -> Strategy:
    """With `taps`, labels come with a head's input, pooled while the steps were sampled."""
    return Strategy(BestOfN(), Tap(taps) if taps else None, MAX_BUDGET, sampling=sampling, seed=seed, task=task)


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
    return lambda: _read_journal(journal_path)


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


def _read_journal(path: Path) -> Iterator[Labelled]:
    with Journal(path) as journal:
        for rows, data in journal.entries():
            arrays = np.load(io.BytesIO(data or b""), allow_pickle=False)
            for index, fields in enumerate(rows):
                yield replace(parse_labels(make_row(str(path), fields))[0], encodings=arrays.get(f"arr_{index}"))


async def label_problem(engine: Engine, problem: Problem, labelling: Labelling, strategy: Strategy) -> list[Labelled]:
    async with engine.tree(problem.question, strategy) as tree:
        labeller = _Labeller(tree, problem, labelling, engine.generator.name)
        rows = await asyncio.gather(*(labeller.solution() for _ in range(labelling.solutions)))
    return [row for row in rows if row is not None]


@dataclass(frozen=True)
class _Labeller:
    tree: Tree
    problem: Problem
    labelling: Labelling
    generator: str

    async def solution(self) -> Labelled | None:
        # Step by step, unlike a rollout, so that each step keeps its pages for the rollouts that fork it.
        end = self.tree.root
        while children := await self.tree.expand(end, 1):
            end = children[0]
        if not (steps := end.steps()):
            return None
        correct, method = await self._grade(end), self.labelling.method
        values = [float(correct)] * len(steps)
        if method == "monte_carlo":
            values[:-1] = await asyncio.gather(*(self._value(step, correct) for step in steps[:-1]))
        elif method == "first_error" and not correct:
            wrong = await self._first_error(steps)
            values[:wrong] = [1.0] * wrong
        return Labelled(
            question=self.problem.question,
            steps=tuple(step.text.strip() for step in steps),
            labels=tuple(value > 0 for value in values),
            kind="step" if method == "first_error" else "value",
            values=tuple(values),
            correct=correct,
            finished=end.finished,
            generator=self.generator,
            encodings=np.stack([encode(step) for step in steps]) if self.tree.strategy.verifier else None,
        )

    async def _value(self, step: Node, *known: bool) -> float:
        """`known` outcomes, such as that of the solution's own continuation, count among the rollouts."""
        ends = await asyncio.gather(*(self.tree.rollout(step) for _ in range(self.labelling.rollouts - len(known))))
        return (sum(known) + sum([await self._grade(end) for end in ends])) / self.labelling.rollouts

    async def _first_error(self, steps: Sequence[Node]) -> int:
        low, high = 0, len(steps) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if await self._value(steps[middle]) > 0 else (low, middle)
        return low

    async def _grade(self, end: Node | None) -> bool:
        if end is None or not end.finished:
            return False
        return all((await grade(self.tree.strategy.task, self.problem, [end.reply])).values())
