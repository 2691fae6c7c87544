"""Best-first search, with backtracking."""

import heapq
from dataclasses import dataclass
from typing import ClassVar

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.search.algorithms.levels import affordable
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree


@dataclass(frozen=True)
class BestFirst:
    """Samples `children` steps from the best open node, at whatever depth it is.

    An expanded node is requeued at `discount` times its priority, so the search backtracks to it when its
    children turn out worse.
    """

    children: int = 2
    discount: float = 0.7
    needs_verifier: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("search", children=self.children)
        if not 0 <= self.discount < 1:
            raise InputError(f"search.discount must be at least 0 and below 1, not {self.discount}.")

    async def __call__(self, tree: Tree) -> None:
        # Entries are (-worth, -depth, path, node): ties go to the deepest node, which is nearest to an answer.
        queue: list[tuple[float, int, tuple[int, ...], Node]] = [(-1.0, 0, (), tree.root)]
        seen: set[tuple[Node, bytes]] = set()
        while tree.remaining:
            worth, _, _, node = queue[0]
            if affordable(tree, [node], self.children + 1) <= self.children:  # an open path cannot vote
                children = [end] if (end := await tree.rollout(node)) else []
            else:
                children = await tree.expand(node, self.children)
            if node is tree.root:  # the root has no score, so it takes that of its best new step
                worth = max(worth, -max(map(tree.score, children), default=0.0))
            heapq.heapreplace(queue, (worth * self.discount, -node.depth, node.path, node))
            for child in children:
                if child.terminal:
                    continue
                if (node, child.data) in seen:
                    tree.prune(child)
                else:
                    seen.add((node, child.data))
                    heapq.heappush(queue, (-tree.score(child), -child.depth, child.path, child))
