"""The `n` solutions that a request gets: the vote's winner, and then the best of the others that differ."""

import asyncio

from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.tree import Tree
from branchwise.engine.serving.messages import Solution


async def sample_up_to(tree: Tree, n: int) -> None:
    """A search may end once it is sure of one answer. This goes on while the budget lasts and new solutions come."""
    known = -1
    while known < (known := len(_distinct(tree))) < n and tree.remaining:
        await asyncio.gather(*(tree.rollout(tree.root) for _ in range(2 * (n - known))))


def choices(tree: Tree, chosen: Node, n: int, raw: bool) -> list[Solution]:
    others = [node for node in _distinct(tree) if node.reply != chosen.reply] if n > 1 else []
    return [_solution(node, raw) for node in [chosen, *others[: n - 1]]]


def _distinct(tree: Tree) -> list[Node]:
    """Finished solutions come first. One that ran into a limit counts, unless that was the budget."""
    ends = [node for node in tree.root.walk() if node.terminal and not node.pruned and node.stop != Stop.BUDGET]
    ends.sort(key=lambda node: (node.finished, tree.score(node) if tree.strategy.verifier else 0), reverse=True)
    firsts: dict[str, Node] = {}
    for node in ends:
        firsts.setdefault(node.reply, node)
    return list(firsts.values())


def _solution(node: Node, raw: bool) -> Solution:
    """A raw prompt is continued as it is, with its white space and its thought."""
    return Solution(
        text=node.continuation if raw else node.reply,
        reasoning=None if raw else node.reasoning,
        text_tokens=node.path_tokens - (0 if raw else node.thought.tokens),
        finish_reason="stop" if node.finished or node.stop == Stop.EMPTY else "length",
        path=node.path,
    )
