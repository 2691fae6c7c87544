"""Verifiers made of other verifiers."""

import asyncio
import math
from collections.abc import Sequence
from numbers import Real

from branchwise.engine.errors import InputError, PluginError, blaming
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.node import Node
from branchwise.engine.search.result import total
from branchwise.engine.search.verifier import AGGREGATIONS, Verifier


class Product(Verifier):
    """Each factor scores the path by its own aggregation, and counts as 1 until it has scored a step of it."""

    def __init__(self, *factors: Verifier) -> None:
        if len(taps := {factor.taps for factor in factors} - {()}) > 1:
            raise InputError("The heads in a product must read the same layers.")
        self.factors, self.taps = factors, next(iter(taps), ())
        self.scores_steps = any(factor.scores_steps for factor in factors)
        self.needs_steps = any(factor.needs_steps for factor in factors)
        self.calibrated = all(factor.calibrated for factor in factors)
        self.needs_public = any(factor.needs_public for factor in factors)
        self.trained_on = frozenset().union(*(factor.trained_on for factor in factors))
        self.trained_under = tuple(training for factor in factors for training in factor.trained_under)
        thresholds = [factor.threshold for factor in factors if factor.threshold]
        self.threshold = math.prod(thresholds) if thresholds else None
        self._scores: dict[Node, dict[Node, list[float | None]]] = {}  # by root, node and factor

    async def score(self, node: Node) -> float | None:
        known = self._scores.setdefault(node.root, {})
        known[node] = await asyncio.gather(*(factor.score(node) for factor in self.factors))
        if all(score is None for score in known[node]):
            return None
        path = [known[step] for step in node.lineage() if step in known]
        columns = ([score for score in column if score is not None] for column in zip(*path, strict=True))
        pairs = zip(self.factors, columns, strict=True)
        return math.prod(AGGREGATIONS[factor.aggregation](scores) for factor, scores in pairs if scores)

    def soundness(self, node: Node) -> float | None:
        """If any factor has a second output. One that has none gives its score of the step."""
        own = [factor.soundness(node) for factor in self.factors]
        if all(each is None for each in own):
            return None
        scores = self._scores[node.root][node]
        either = (score if each is None else each for each, score in zip(own, scores, strict=True))
        return math.prod(each for each in either if each is not None)

    def check(self, generator: Generator) -> None:
        for factor in self.factors:
            factor.check(generator)

    async def admit(self, question: str, steps: Sequence[str]) -> None:
        for factor in self.factors:
            await factor.admit(question, steps)

    def evict(self, node: Node) -> None:
        for factor in self.factors:
            factor.evict(node)

    def release(self, node: Node) -> None:
        self._scores.pop(node, None)
        for factor in self.factors:
            factor.release(node)

    def forget(self) -> None:
        for factor in self.factors:
            factor.forget()

    def cost(self, root: Node) -> tuple[int, int | None]:
        tokens, flops = zip(*(factor.cost(root) for factor in self.factors), strict=True)
        return sum(tokens), total(flops)


class OwnVerifier(Product):
    """A verifier of the user's, whose faults become one message."""

    def __init__(self, verifier: Verifier) -> None:
        super().__init__(verifier)
        self.aggregation = verifier.aggregation

    async def score(self, node: Node) -> float | None:
        with blaming("verifier"):
            score = await self.factors[0].score(node)
        return _checked(score)

    def soundness(self, node: Node) -> float | None:
        with blaming("verifier"):
            return _checked(self.factors[0].soundness(node))

    def check(self, generator: Generator) -> None:
        with blaming("verifier"):
            super().check(generator)


def _checked(score: float | None) -> float | None:
    if score is not None and not (isinstance(score, Real) and 0 <= score <= 1):
        raise PluginError("verifier", f"It gave {score!r:.80}. Make it return a number from 0 to 1, or None.")
    return None if score is None else float(score)
