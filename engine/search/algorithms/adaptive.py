"""Spends little on a problem whose first answers convince the verifier, and the whole budget only on a hard one."""

import asyncio
import math
from dataclasses import dataclass

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.search.node import Node
from branchwise.engine.search.tree import Tree

_UNCALIBRATED = 1 / 3  # the weight of a score that is not a calibrated probability
_ATTEMPTS_PER_WIDENING = 16  # a long search widens, so that its rounds grow only with the logarithm of its budget


@dataclass(frozen=True)
class Adaptive:
    """Decodes the greedy solution, then samples until the leading answer is unlikely to be overtaken.

    A sample is dropped at the first step that is under `keep` times as sound as the best solution. It is resampled up
    to `retries` times, reusing the KV of the steps before it. Where samples repeat each other they cost nothing.
    """

    margin: float = 0.18
    keep: float = 0.5
    retries: int = 1
    wave: int = 1

    def __post_init__(self) -> None:
        require_positive("search", margin=self.margin, wave=self.wave)
        if not 0 <= self.keep <= 1:
            raise InputError(f"search.keep must be from 0 to 1, not {self.keep}.")
        if self.retries < 0:
            raise InputError(f"search.retries must be 0 or more, not {self.retries}.")

    async def __call__(self, tree: Tree) -> None:
        tree.remember()
        ends, dropped = await self._attempt(tree, 1, temperature=0)
        attempts = 1
        while tree.remaining and not (tree.is_open or await self._settled(tree, ends)):
            samples = self.wave + attempts // _ATTEMPTS_PER_WIDENING
            more, weak = await self._attempt(tree, samples)
            ends, dropped, attempts = ends + more, dropped + weak, attempts + samples
        for node in dropped:  # pruned only now, since later samples may share their prefixes
            tree.prune(node)

    async def _attempt(
        self, tree: Tree, samples: int, temperature: float | None = None
    ) -> tuple[list[Node], list[Node]]:
        """Takes `samples` samples down the tree together. Returns the terminal nodes and the dropped ones."""
        bar = self.keep * max(map(tree.soundness, tree.ballots()), default=0) if tree.strategy.verifier else 0
        ends, dropped = [], []
        going = [(tree.root, self.retries)] * samples
        while going:
            families = await asyncio.gather(*(tree.expand(node, 1, temperature=temperature) for node, _ in going))
            steps = [
                (node, left, child)
                for (node, left), children in zip(going, families, strict=True)
                for child in children
            ]
            going = []
            for node, left, child in steps:
                if child.terminal:
                    ends.append(child)
                elif child.score is None or tree.soundness(child) >= bar:
                    going.append((child, left))
                else:
                    dropped.append(child)
                    if left and node is not tree.root:
                        going.append((node, left - 1))
        return ends, dropped

    async def _settled(self, tree: Tree, ends: list[Node]) -> bool:
        """Tests the lead against a random walk, which drifts by the square root of the solutions still affordable."""
        length = sum(len(step.tokens) for end in ends for step in end.lineage()) / len(ends)
        verifier = tree.strategy.verifier
        lead = await tree.lead() * (1 if verifier and verifier.calibrated else _UNCALIBRATED)
        return lead >= self.margin * math.sqrt(tree.remaining / length)
