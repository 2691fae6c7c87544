"""The shared loop of the searches that descend one depth at a time. They differ only in which nodes they expand."""

import asyncio
from collections.abc import Callable, Sequence

from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree

Plan = list[tuple[Node, int]]  # nodes to expand, each with its number of children
Families = Sequence[Sequence[Node]]  # the children of each entry of a plan


async def descend(
    tree: Tree, first: Callable[[Tree], Plan], next_plan: Callable[[Tree, Families], Plan], restart: bool
) -> None:
    """Expands level by level, pruning open nodes that the next plan omits. `restart` repeats while budget remains."""
    while True:
        plan = first(tree)
        while plan and tree.remaining:
            families = await asyncio.gather(*(tree.expand(node, count) for node, count in plan))
            for node, _ in plan:
                if node is not tree.root:  # not pruned, since its finished children vote
                    tree.evict(node)
            plan = next_plan(tree, families)
            kept = {node for node, _ in plan}
            for node in open_nodes(families):
                if node not in kept:
                    tree.prune(node)
        if not restart or tree.remaining < tree.prompt.max_step_tokens:
            return


def open_nodes(families: Families) -> list[Node]:
    return [node for children in families for node in children if not node.terminal]


def affordable(tree: Tree, paths: Sequence[Node], wanted: int) -> int:
    """Returns how many of the `wanted` steps to sample now. Until there is a solution, reserves budget for one."""
    step = tree.prompt.max_step_tokens
    one_path = step if tree.solved else max(map(tree.room, paths), default=0)
    return max(1, min(wanted, 1 + (tree.remaining - one_path) // step))


def split_evenly(total: int, hands: int) -> list[int]:
    return [total // hands + (hand < total % hands) for hand in range(hands)]
