"""Beam search over steps, and its diverse variant."""

from dataclasses import dataclass
from typing import ClassVar

from branchwise.engine.errors import require_positive
from branchwise.engine.search.algorithms.levels import Families, Plan, affordable, descend, open_nodes, split_evenly
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree


@dataclass(frozen=True)
class Beam:
    """Keeps the `width` best distinct open paths at each depth, and samples `children` next steps for each.

    The beam narrows as the budget runs low, so that it reaches an answer.
    """

    width: int = 4
    children: int = 2
    restart: bool = True
    needs_verifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("search", width=self.width, children=self.children)

    async def __call__(self, tree: Tree) -> None:
        await descend(tree, self._first, self._next, self.restart)

    def _first(self, tree: Tree) -> Plan:
        return [(tree.root, affordable(tree, [tree.root], self.width * self.children))]

    def _next(self, tree: Tree, families: Families) -> Plan:
        most, paths = self.width * self.children, self._ranked(tree, families)
        beam = paths[: -(-affordable(tree, paths, most) // self.children)]
        shares = split_evenly(affordable(tree, beam, most), len(beam))
        return [(node, min(share, self.children)) for node, share in zip(beam, shares, strict=True)]

    def _ranked(self, tree: Tree, families: Families) -> list[Node]:
        """Returns the paths that may continue, best first."""
        distinct: dict[str, Node] = {}
        for node in sorted(open_nodes(families), key=tree.score, reverse=True):
            distinct.setdefault(node.response, node)
        return list(distinct.values())


@dataclass(frozen=True)
class DVTS(Beam):
    """Diverse verifier tree search (Beeching et al. 2024): `width` subtrees, each of which follows its own best step.

    A subtree that scores well cannot crowd out the others. It ends when its best step ends the solution.
    """

    def _first(self, tree: Tree) -> Plan:
        steps = affordable(tree, [tree.root], self.width * self.children)
        return [(tree.root, share) for share in split_evenly(steps, -(-steps // self.children))]

    def _ranked(self, tree: Tree, families: Families) -> list[Node]:
        alive = [[node for node in children if node.finished or not node.terminal] for children in families]
        best = open_nodes([[max(children, key=tree.score) for children in alive if children]])
        return sorted(best, key=tree.score, reverse=True)
