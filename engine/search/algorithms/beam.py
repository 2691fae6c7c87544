"""Beam search over steps."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar

from branchwise.engine.errors import require_positive
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree


@dataclass(frozen=True)
class Beam:
    """Keeps the `width` best open paths at each depth, and samples `children` next steps for each.

    The beam narrows as the budget runs low, so that it reaches an answer. With `restart`, it starts again while enough
    is left.
    """

    width: int = 4
    children: int = 2
    restart: bool = True
    needs_verifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("search", width=self.width, children=self.children)

    async def __call__(self, tree: Tree) -> None:
        await self._descend(tree)
        while self.restart and tree.remaining >= tree.prompt.max_step_tokens:
            await self._descend(tree)

    async def _descend(self, tree: Tree) -> None:
        beam = [tree.root]
        while beam and tree.remaining:
            shares = _deal(self._affordable(tree, beam), len(beam))
            if beam != [tree.root]:
                shares = [min(share, self.children) for share in shares]
            broods = await asyncio.gather(*map(tree.expand, beam, shares))
            candidates = [child for brood in broods for child in brood if not child.terminal]
            beam = self._select(tree, candidates)

    def _affordable(self, tree: Tree, paths: list[Node]) -> int:
        """How many steps to sample at this depth. Until there is a solution, enough is kept back to finish one."""
        step = tree.prompt.max_step_tokens
        one_path = step if tree.solved else max(map(tree.room, paths), default=0)
        return max(1, min(self.width * self.children, 1 + (tree.remaining - one_path) // step))

    def _select(self, tree: Tree, candidates: list[Node]) -> list[Node]:
        """Keeps the best distinct paths, best first, and prunes the rest."""
        width = -(-self._affordable(tree, candidates) // self.children)
        kept: dict[str, Node] = {}
        for node in sorted(candidates, key=tree.score, reverse=True):
            if len(kept) == width or kept.setdefault(node.response, node) is not node:
                tree.prune(node)
        return list(kept.values())


def _deal(total: int, hands: int) -> list[int]:
    return [total // hands + (hand < total % hands) for hand in range(hands)]
