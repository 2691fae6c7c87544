"""Takes a tree to its result: the vote, the chosen path and the cost."""

import asyncio

from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.result import Result, Step, Usage
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.voting import vote


async def search(tree: Tree) -> Result:
    """Opens the tree, grows it by its strategy, and closes it."""
    async with tree:
        await tree.strategy.search(tree)
        return await conclude(tree)


async def conclude(tree: Tree) -> Result:
    strategy, nodes = tree.strategy, list(tree.root.walk())[1:]

    def score(node: Node) -> float:
        return tree.score(node) if strategy.verifier else 1.0

    finished, ballots = (
        [node for node in nodes if node.finished and not node.pruned],
        {} if tree.is_open else tree.ballots(),
    )
    if ballots:
        # On a thread, since comparing answers may wait for another process.
        chosen = list(ballots)[await asyncio.to_thread(vote, list(ballots.values()), strategy.vote, tree.task)]
    else:
        leaves = finished or [node for node in nodes if not node.children]
        chosen = max(leaves, key=lambda n: (not n.pruned, bool(n.response), score(n), n.depth), default=tree.root)
    scored_tokens, verifier_flops = strategy.verifier.cost(tree.root) if strategy.verifier else (0, 0)
    return Result(
        answer=ballots[chosen].answer if ballots else None,
        response=chosen.reply,
        finished=chosen.finished,
        stop=chosen.stop if nodes else Stop.EMPTY,
        score=score(chosen) if strategy.verifier else None,
        steps=tuple(map(Step.of, chosen.steps())),
        solutions=len(ballots),
        responses=tuple(node.reply for node in finished),
        unscored_steps=tree.unscored,
        tree=tuple(map(Step.of, nodes)),
        usage=tree.policy.cost()
        + Usage(generated_tokens=tree.budget.spent, scored_tokens=scored_tokens, flops=verifier_flops),
        path=chosen.path,
        reasoning=chosen.reasoning,
        consensus=await tree.consensus() if len(ballots) > 1 else 1.0,
    )
