"""Fits a head to a pool, and judges it by the gate. Each problem is scored by a head that never saw it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from branchwise.engine.concurrency import run_sync
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.tuning.pool import Pool
from branchwise.engine.tuning.sampler import HEAD, Solution, rescore
from branchwise.engine.verifiers.gate import Verdict, judge, judge_perfect
from branchwise.engine.verifiers.head import encode
from branchwise.engine.verifiers.head_training import CrossFit
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.metrics import measure
from branchwise.engine.verifiers.offline import Scored
from branchwise.engine.verifiers.threshold import calibrate_threshold


def fit_head(pool: Pool, folder: Path) -> Verdict:
    """A head that passes is saved in `folder`, and its scores are added to the pool's solutions."""
    assert pool.setup.fit is not None
    task = pool.setup.strategy.task

    def labels() -> Iterator[Labelled]:
        return (_labelled(problem, solution, end) for problem, solution, end in _solutions(pool) if _teaches(end))

    rows = [replace(row, encodings=None) for row in labels()]
    if not (possible := judge_perfect(rows, task, ())).passed:
        return possible
    layers = next(each.layers for each in pool.greedy if each.solutions)
    fitted = pool.setup.fit(labels, sorted({family(row.question) for row in rows}), layers)
    scores, scored = run_sync(_score(pool, fitted))
    if (verdict := judge(measure(rows, scored, task), None)).passed:
        fitted.head.card = replace(fitted.head.card, threshold=calibrate_threshold(rows, scored))
        fitted.head.save(folder)
        for solution, score in scores:
            solution.scores[HEAD] = score
    return verdict


async def _score(pool: Pool, fitted: CrossFit) -> tuple[list[tuple[Solution, float]], list[Scored]]:
    """Returns every solution's score, and for the gate, the scores of those that are labels."""
    scores, scored = [], []
    for problem, solution, end in _solutions(pool):
        score = await rescore(end, fitted.without(problem.question), pool.setup.strategy.aggregation)
        scores.append((solution, score))
        if _teaches(end):
            scored.append(Scored([step.step_score for step in end.steps()], score))
    return scores, scored


def _solutions(pool: Pool) -> Iterator[tuple[Problem, Solution, Node]]:
    for problem, searches in pool.with_features():
        for sampled, ends in searches:
            yield from ((problem, solution, end) for solution, end in zip(sampled.solutions, ends, strict=True))


def _teaches(end: Node) -> bool:
    """A sample that the pool's budget has cut is neither right nor wrong."""
    return end.stop != Stop.BUDGET and bool(end.steps()) and all(step.path_pooled for step in end.steps())


def _labelled(problem: Problem, solution: Solution, end: Node) -> Labelled:
    steps = end.steps()
    return Labelled(
        question=problem.question,
        steps=tuple(step.text.strip() for step in steps),
        labels=(solution.correct,) * len(steps),
        kind="value",
        correct=solution.correct,
        finished=solution.finished,
        cue=solution.cue,
        encodings=np.stack([encode(step) for step in steps]),
    )
