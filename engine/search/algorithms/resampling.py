"""Searches that give each open step children in proportion to a weight, and so keep some of the weaker ones alive."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

from branchwise.engine.errors import require_positive
from branchwise.engine.search.algorithms.levels import Families, Plan, affordable, descend, open_nodes
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree


@dataclass(frozen=True)
class Rebase:
    """Reward-balanced search (Wu et al. 2024): allocates each depth's steps by a softmax of the scores.

    It starts with `width` paths, and the width shrinks by one for each path that ends.
    """

    width: int = 8
    temperature: float = 0.1
    restart: bool = True
    needs_verifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("search", width=self.width, temperature=self.temperature)

    async def __call__(self, tree: Tree) -> None:
        await descend(tree, self._first, self._next, self.restart)

    def _first(self, tree: Tree) -> Plan:
        return [(tree.root, affordable(tree, [tree.root], self.width))]

    def _next(self, tree: Tree, families: Families) -> Plan:
        paths = sorted(open_nodes(families), key=tree.score, reverse=True)
        if not paths:
            return []
        scores = list(map(tree.score, paths))
        weights = [math.exp((score - scores[0]) / self.temperature) for score in scores]
        return self._share(tree, paths, weights, affordable(tree, paths, len(paths)))

    def _share(self, tree: Tree, paths: list[Node], weights: list[float], steps: int) -> Plan:
        """Shares are rounded down, and the steps left over go to the largest remainders."""
        mass = sum(weights)
        exact = {node: steps * weight / mass for node, weight in zip(paths, weights, strict=True)}
        spare = steps - sum(map(int, exact.values()))
        lucky = set(sorted(paths, key=lambda node: exact[node] % 1, reverse=True)[:spare])
        return [(node, count) for node in paths if (count := int(exact[node]) + (node in lucky))]


@dataclass(frozen=True)
class ParticleFilter(Rebase):
    """Particle filtering (Puri et al. 2025): resamples the open paths by a softmax of the scores."""

    def _share(self, tree: Tree, paths: list[Node], weights: list[float], steps: int) -> Plan:
        drawn = Counter(tree.random.choices(paths, weights, k=steps))
        return [(node, drawn[node]) for node in paths if node in drawn]
