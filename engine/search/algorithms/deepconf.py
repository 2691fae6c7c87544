"""Stops the chains that the generator is unsure of, with no verifier."""

import asyncio
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree


@dataclass(frozen=True)
class DeepConf:
    """Deep Think with Confidence (Fu et al. 2025), online.

    A chain is as confident as its worst window, and that is its weight in the vote. The paper averages the top
    log-probabilities at each position. This takes the sampled token's, which every policy has.
    """

    warmup: int = 8
    keep: float = 0.5
    window: int = 512
    consensus: float = 0.95
    wave: int = 4
    needs_logprobs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive("search", warmup=self.warmup, window=self.window, wave=self.wave)
        for name, share in {"keep": self.keep, "consensus": self.consensus}.items():
            if not 0 < share <= 1:
                raise InputError(f"search.{name} must be above 0 and at most 1, not {share}.")

    async def __call__(self, tree: Tree) -> None:
        while tree.remaining and not tree.weights:
            ends = await asyncio.gather(*(tree.rollout(tree.root) for _ in range(self.warmup)))
            tree.weights |= {end: self._lowest(end) for end in ends if end and end.finished}
        if not tree.weights:
            return
        threshold = float(np.quantile(list(tree.weights.values()), 1 - self.keep))
        voters = tree.ballots()
        if any(tree.weights[end] >= threshold for end in voters):  # an unsure answer is better than none
            for end in voters:
                if tree.weights[end] < threshold:
                    tree.prune(end)
        while tree.remaining and await tree.consensus() < self.consensus:
            await self._sample(tree, threshold)

    async def _sample(self, tree: Tree, threshold: float) -> None:
        """Takes a wave of chains down together, so that timing has no say in which of them gets the last tokens."""
        going = [tree.root] * self.wave
        while going:
            families = await asyncio.gather(*(tree.expand(node, 1) for node in going))
            going = []
            for node in (child for children in families for child in children):
                if self._is_judged(node) and self._confidence(node) < threshold:
                    tree.prune(node.lineage()[0])
                elif node.finished:
                    tree.weights[node] = self._lowest(node)
                elif not node.terminal:
                    going.append(node)
                if node.parent and node.parent is not tree.root and not node.pruned:
                    tree.evict(node.parent)

    def _is_judged(self, node: Node) -> bool:
        return node.finished or node.path_tokens >= self.window

    def _lowest(self, end: Node) -> float:
        return min(self._confidence(node) for node in end.lineage() if self._is_judged(node))

    def _confidence(self, node: Node) -> float:
        """Returns the geometric mean of the token probabilities, over the fewest last steps that fill the window."""
        start = node
        while start.parent and node.path_tokens - start.path_tokens < self.window:
            start = start.parent
        return math.exp((node.path_logprob - start.path_logprob) / (node.path_tokens - start.path_tokens))
