"""Labels from the generator's own samples, graded against the gold answer."""

import asyncio
import base64
import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random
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
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.head import Tap, encode
from branchwise.engine.verifiers.labels.corruption import broken_start, can_break
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.reading import parse_labels
from branchwise.engine.verifiers.product import Product

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelling:
    """`docs/verifiers.md` says what each method means."""

    method: Literal["outcome", "monte_carlo", "first_error", "corruption", "judge"] = "outcome"
    solutions: int = 6
    rollouts: int = 4

    def __post_init__(self) -> None:
        require_positive("labels", solutions=self.solutions, rollouts=self.rollouts)

    def max_in_flight(self, concurrency: int) -> int:
        """The problems to label at once. Each fills many rows of a batch."""
        return -(-concurrency * 4 // self.solutions)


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
        if labelling.method == "corruption":  # only now, so that timing does not number the root's new children
            rows += await asyncio.gather(*map(labeller.corrupted, sorted(labeller.right, key=lambda end: end.path)))
    return [row for own in rows for row in own]


@dataclass(frozen=True)
class _Labeller:
    tree: Tree
    problem: Problem
    labelling: Labelling
    generator: str
    right: list[Node] = field(default_factory=list)  # the solutions to corrupt

    async def solution(self) -> list[Labelled]:
        end = await self._finish(self.tree.root)
        if not (steps := end.steps()):
            return []
        correct, method = await self._grade(end), self.labelling.method
        if method == "judge":
            return [self._row(end, correct, _up_to_first_error([step.score for step in steps]))]
        if method == "corruption":  # where a wrong solution went wrong is not known
            self.right.extend([end] * correct)
            return [self._row(end, correct, [1.0 if correct else None] * len(steps))]
        values = [float(correct)] * len(steps)
        if method == "monte_carlo":
            values[:-1] = await asyncio.gather(*(self._value(step, correct) for step in steps[:-1]))
        elif method == "first_error" and not correct:
            wrong = await self._first_error(steps)
            values[:wrong] = [1.0] * wrong
        return [self._row(end, correct, values)]

    async def _finish(self, node: Node) -> Node:
        """Step by step, unlike a rollout, so that each step keeps its pages for the rollouts that fork it."""
        while children := await self.tree.expand(node, 1):
            node = children[0]
        return node

    def _row(self, end: Node, correct: bool, values: Sequence[float | None]) -> Labelled:
        steps, method, verifier = end.steps(), self.labelling.method, self.tree.strategy.verifier
        least = 0.5 if method == "judge" else 0.0
        return Labelled(
            question=self.problem.question,
            steps=tuple(step.text.strip() for step in steps),
            labels=tuple(None if value is None else value > least for value in values),
            kind="value" if method in ("outcome", "monte_carlo") else "step",
            values=tuple(values),
            correct=correct,
            finished=end.finished,
            generator=self.generator,
            encodings=np.stack([encode(step) for step in steps]) if verifier and verifier.taps else None,
        )

    async def corrupted(self, right: Node) -> list[Labelled]:
        """A solution that still ends right is left out, since the generator may have mended the step."""
        random = Random(f"{self.tree.strategy.seed} {right.path} {self.problem.question}")
        if not (breakable := [step for step in right.steps() if can_break(step.text)]):
            return []
        step = random.choice(breakable)
        start = broken_start(step.text, f"{self.problem.question} {right.response}", random)
        assert step.parent is not None
        broken = await self.tree.expand_from(step.parent, start)
        if broken is None or not broken.text.startswith(start) or await self._grade(end := await self._finish(broken)):
            return []
        sound = [1.0] * len(step.parent.steps())
        return [self._row(end, False, [*sound, 0.0, *[None] * (len(end.steps()) - len(sound) - 1)])]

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


def _up_to_first_error(scores: Sequence[float | None]) -> list[float | None]:
    """Whether a step that builds on a wrong one is sound has no one answer, so it gets no label."""
    first = next((at for at, score in enumerate(scores) if score is not None and score <= 0.5), len(scores))
    return [score if at <= first else None for at, score in enumerate(scores)]
