"""Samples solutions to one problem, grades them against the gold answer, and labels their steps."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

import numpy as np

from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.marks import Decisive
from branchwise.engine.problem import Problem
from branchwise.engine.search.node import Node
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Tree
from branchwise.engine.tasks.grading import grade
from branchwise.engine.verifiers.card import LabelKind
from branchwise.engine.verifiers.head import encode
from branchwise.engine.verifiers.labels import first_error
from branchwise.engine.verifiers.labels.corruption import broken_start, can_break
from branchwise.engine.verifiers.labels.labelled import Labelled

Values = Sequence[float | None]  # a soft label for each step


@dataclass(frozen=True)
class Labelling:
    """`docs/verifiers.md` says what each method means."""

    method: Decisive[Literal["outcome", "monte_carlo", "first_error", "reference", "corruption", "judge"]] = "outcome"
    solutions: Decisive[int] = 6
    rollouts: Decisive[int] = 4
    corruptions: Decisive[int | None] = None

    def __post_init__(self) -> None:
        require_positive("labels", solutions=self.solutions, rollouts=self.rollouts, corruptions=self.corruptions)
        if self.corruptions and self.kind == "value":
            raise InputError(f"labels.corruptions adds step labels, and labels.method={self.method} gives values.")

    @property
    def kind(self) -> LabelKind:
        return "value" if self.method in ("outcome", "monte_carlo") else "step"

    def max_in_flight(self, concurrency: int) -> int:
        """The problems to label at once. Each fills many rows of a batch."""
        return -(-concurrency * 4 // self.solutions)


async def label_problem(engine: Engine, problem: Problem, labelling: Labelling, strategy: Strategy) -> list[Labelled]:
    async with engine.tree(problem.question, strategy) as tree:
        return await _Labeller(tree, problem, labelling, engine.generator.name).label()


@dataclass(frozen=True)
class _Labeller:
    tree: Tree
    problem: Problem
    labelling: Labelling
    generator: str

    async def label(self) -> list[Labelled]:
        ends = await asyncio.gather(*(self._finish(self.tree.root) for _ in range(self.labelling.solutions)))
        verdicts = {end: await self._grade(end) for end in ends if end.steps()}
        right = [end for end, correct in verdicts.items() if correct]
        values = await asyncio.gather(*(self._values(end, right) for end in verdicts))
        rows = [self._row(end, correct, own) for (end, correct), own in zip(verdicts.items(), values, strict=True)]
        count = self.labelling.corruptions or len(right) * (self.labelling.method == "corruption")
        return rows + list(filter(None, await asyncio.gather(*map(self._corrupted, right[:count]))))

    async def _values(self, end: Node, right: Sequence[Node]) -> Values:
        steps, correct, method = end.steps(), end in right, self.labelling.method
        if method == "judge":
            return _up_to_first_error([step.score for step in steps])
        if method == "monte_carlo":
            outcomes = await asyncio.gather(*(self._rollouts(step, correct) for step in steps[:-1]))
            return [*(sum(each) / len(each) for each in outcomes), float(correct)]
        if method == "outcome" or correct:
            return [float(correct)] * len(steps)
        if method == "first_error":
            solve_rate = (len(right) + 0.5) / (self.labelling.solutions + 1)  # never 0 or 1
            return first_error.by_rollouts(len(steps), solve_rate, await self._bisect(steps))
        if method == "reference" and end.finished:
            worked = [text for text in self.problem.row.values() if isinstance(text, str) and "=" in text]
            if references := [*worked, *(each.response for each in right)]:
                known = [self.problem.question, self.problem.answer, *references]
                return first_error.by_reference([step.text for step in steps], known)
        return [None] * len(steps)  # where it went wrong is not known

    async def _corrupted(self, right: Node) -> Labelled | None:
        """A solution that still ends right is left out, since the generator may have mended the step."""
        random = Random(f"{self.tree.strategy.seed} {right.path} {self.problem.question}")
        if not (breakable := [step for step in right.steps() if can_break(step.text)]):
            return None
        step = random.choice(breakable)
        start = broken_start(step.text, f"{self.problem.question} {right.response}", random)
        assert step.parent is not None
        broken = await self.tree.expand_from(step.parent, start)
        if broken is None or not broken.text.startswith(start) or await self._grade(end := await self._finish(broken)):
            return None
        sound = [1.0] * len(step.parent.steps())
        row = self._row(end, False, [*sound, 0.0, *[None] * (len(end.steps()) - len(sound) - 1)])
        return replace(row, correct=None)  # no search would sample it, so it must not count in a vote or in the gate

    async def _bisect(self, steps: Sequence[Node]) -> dict[int, list[bool]]:
        """Looks for the first step from which no rollout ends right. Returns the outcomes from each step tried."""
        low, high, probes = 0, len(steps) - 1, {}
        while low < high:
            middle = (low + high) // 2
            probes[middle] = await self._rollouts(steps[middle])
            low, high = (middle + 1, high) if any(probes[middle]) else (low, middle)
        return probes

    async def _rollouts(self, step: Node, *known: bool) -> list[bool]:
        """`known` outcomes, such as that of the solution's own continuation, count among the rollouts."""
        ends = await asyncio.gather(*(self.tree.rollout(step) for _ in range(self.labelling.rollouts - len(known))))
        return [*known, *[await self._grade(end) for end in ends]]

    async def _finish(self, node: Node) -> Node:
        """Step by step, unlike a rollout, so that each step keeps its pages for the rollouts that fork it."""
        while children := await self.tree.expand(node, 1):
            node = children[0]
        return node

    async def _grade(self, end: Node | None) -> bool:
        if end is None or not end.finished:
            return False
        return all((await grade(self.tree.strategy.task, self.problem, [end.answered])).values())

    def _row(self, end: Node, correct: bool, values: Values) -> Labelled:
        steps, kind, verifier = end.steps(), self.labelling.kind, self.tree.strategy.verifier
        least = 0.5 if kind == "step" else 0.0
        return Labelled(
            question=self.problem.question,
            steps=tuple(step.text.strip() for step in steps),
            labels=tuple(None if value is None else value > least for value in values),
            kind=kind,
            values=tuple(values),
            correct=correct,
            finished=end.finished,
            generator=self.generator,
            cue=end.stated.strip(),
            sampled_text=end.response,
            encodings=np.stack([encode(step) for step in steps]) if verifier and verifier.taps else None,
        )


def _up_to_first_error(scores: Values) -> Values:
    """Whether a step that builds on a wrong one is sound has no one answer, so it gets no label."""
    first = next((at for at, score in enumerate(scores) if score is not None and score <= 0.5), len(scores))
    return [score if at <= first else None for at, score in enumerate(scores)]
