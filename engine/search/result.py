"""What a search returns: plain data, which outlives the tree's pages."""

import asyncio
from dataclasses import astuple, dataclass

from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.voting import vote


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # taken from the prefix index or from an identical sibling, and so not run
    generated_tokens: int = 0
    recomputed_tokens: int = 0
    scored_tokens: int = 0  # read by a separate verifier
    flops: int = 0  # 2 x parameters x tokens run, over both models; cached and recomputed tokens do not count

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Step:
    path: tuple[int, ...]  # child indices from the root
    text: str
    tokens: int
    score: float | None
    stop: Stop
    pruned: bool

    @classmethod
    def of(cls, node: Node) -> "Step":
        return cls(node.path, node.text, len(node.tokens), node.score, node.stop, node.pruned)


@dataclass(frozen=True)
class Result:
    """If no solution was finished, this holds the best partial path, and no answer."""

    answer: str | None
    response: str
    finished: bool
    stop: Stop
    score: float | None
    steps: tuple[Step, ...]  # of the chosen path
    solutions: int  # that voted
    responses: tuple[str, ...]  # of every finished solution that was not pruned, in path order
    unscored_steps: int  # beyond the verifier's context, and so left out of their paths' scores
    tree: tuple[Step, ...]  # every node but the root, in path order
    usage: Usage
    path: tuple[int, ...] = ()  # of the chosen node


async def search(tree: Tree) -> Result:
    """Opens the tree, grows it by its strategy, and closes it."""
    async with tree:
        await tree.strategy.search(tree)
        return await conclude(tree)


async def conclude(tree: Tree) -> Result:
    strategy, nodes = tree.strategy, list(tree.root.walk())[1:]

    def score(node: Node) -> float:
        return tree.score(node) if strategy.verifier else 1.0

    finished, ballots = [node for node in nodes if node.finished and not node.pruned], tree.ballots()
    if ballots:
        # On a thread, since comparing LaTeX answers waits for another process.
        chosen = list(ballots)[await asyncio.to_thread(vote, list(ballots.values()), strategy.vote)]
    else:
        leaves = finished or [node for node in nodes if not node.children]
        chosen = max(leaves, key=lambda n: (not n.pruned, bool(n.response), score(n), n.depth), default=tree.root)
    scored_tokens, verifier_flops = strategy.verifier.cost(tree.root) if strategy.verifier else (0, 0)
    return Result(
        answer=ballots[chosen].answer if ballots else None,
        response=chosen.response,
        finished=chosen.finished,
        stop=chosen.stop if nodes else Stop.EMPTY,
        score=score(chosen) if strategy.verifier else None,
        steps=tuple(map(Step.of, chosen.steps())),
        solutions=len(ballots),
        responses=tuple(node.response for node in finished),
        unscored_steps=tree.unscored,
        tree=tuple(map(Step.of, nodes)),
        usage=Usage(
            prompt_tokens=len(tree.root.branch.tokens),
            cached_tokens=tree.account.cached,
            generated_tokens=tree.budget.spent,
            recomputed_tokens=tree.account.recomputed,
            scored_tokens=scored_tokens,
            flops=2 * tree.generator.parameters * tree.account.computed + verifier_flops,
        ),
        path=chosen.path,
    )
