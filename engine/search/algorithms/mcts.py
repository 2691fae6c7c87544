"""Monte Carlo tree search, with the verifier's score in place of a simulation."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import ClassVar

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree


@dataclass(eq=False)
class _Edge:
    node: Node
    total: float = 0.0
    visits: int = 0
    copies: int = 1  # siblings with the same text, which set its prior
    open: bool = True  # whether it leads to an expandable leaf that is not already being expanded
    children: "list[_Edge]" = field(default_factory=list)


@dataclass(frozen=True)
class MCTS:
    """Expands `parallel` leaves at a time, by `children` steps each. It ends with the budget or the last open leaf."""

    children: int = 3
    exploration: float = 0.5
    parallel: int = 2
    needs_verifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("search", children=self.children, parallel=self.parallel)
        if not self.exploration >= 0:
            raise InputError(f"search.exploration must be 0 or more, not {self.exploration}.")

    async def __call__(self, tree: Tree) -> None:
        root = _Edge(tree.root)
        longest = 0  # tokens in the longest step so far
        while root.open and tree.remaining:
            paths: list[list[_Edge]] = []
            while root.open and len(paths) < self.parallel:
                paths.append(self._select(root))
            # The last tokens go into finishing the most promising paths, since an open one cannot vote.
            reserve = 0 if tree.solved else tree.room(paths[0][-1].node)
            needed = max(self.children * tree.prompt.max_step_tokens, len(paths) * self.children * longest + reserve)
            finishing = tree.remaining < needed
            families = await asyncio.gather(*(self._grow(tree, path[-1].node, finishing) for path in paths))
            for path, children in zip(paths, families, strict=True):
                self._back_up(tree, path, children)
                longest = max([longest, *(len(node.tokens) for node in children)])

    async def _grow(self, tree: Tree, leaf: Node, finishing: bool) -> list[Node]:
        if not finishing:
            return await tree.expand(leaf, self.children)
        ends = await asyncio.gather(*(tree.rollout(leaf) for _ in range(self.children if leaf is tree.root else 1)))
        return [end for end in ends if end is not None]

    def _select(self, root: _Edge) -> list[_Edge]:
        path = [root]
        while path[-1].children:
            path.append(self._best_child(path[-1]))
        for edge in reversed(path):
            edge.visits += 1  # virtual loss: a visit with no reward, which steers the next selection elsewhere
            edge.open = any(child.open for child in edge.children)  # the leaf has none, and so closes
        return path

    def _best_child(self, parent: _Edge) -> _Edge:
        scale = self.exploration * math.sqrt(parent.visits) / sum(child.copies for child in parent.children)
        choices = [child for child in parent.children if child.open]
        return max(choices, key=lambda child: child.total / child.visits + scale * child.copies / (1 + child.visits))

    def _back_up(self, tree: Tree, path: list[_Edge], children: list[Node]) -> None:
        distinct: dict[bytes, _Edge] = {}
        for node in children:
            edge = distinct.setdefault(node.data, _Edge(node, tree.score(node), 1, open=not node.terminal))
            if edge.node is not node:
                edge.copies += 1
                if not node.terminal:  # a finished copy holds no pages, and still votes
                    tree.prune(node)
        path[-1].children = list(distinct.values())
        gain = sum(edge.total for edge in distinct.values())
        for edge in reversed(path):
            edge.total += gain
            edge.visits += max(len(distinct), 1) - 1  # the virtual visit becomes one of the real ones
            edge.open = any(child.open for child in edge.children)
