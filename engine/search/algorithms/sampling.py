"""Searches that sample whole solutions from the root, with no step-level guidance."""

import asyncio
from dataclasses import dataclass

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.search.tree import Tree

_WAVE = 256  # rollouts queued at a time; the budget decides how many of them run


@dataclass(frozen=True)
class Greedy:
    async def __call__(self, tree: Tree) -> None:
        await tree.rollout(tree.root, temperature=0)


@dataclass(frozen=True)
class BestOfN:
    """Samples `n` independent solutions, or as many as the budget allows. A smaller run is a prefix of a larger."""

    n: int | None = None

    def __post_init__(self) -> None:
        require_positive("search", n=self.n)

    async def __call__(self, tree: Tree) -> None:
        wanted = self.n or tree.remaining
        while wanted and tree.remaining:
            wave = min(wanted, _WAVE)
            await asyncio.gather(*(tree.rollout(tree.root) for _ in range(wave)))
            wanted -= wave


@dataclass(frozen=True)
class EarlyStop:
    """Samples independent solutions, `wave` at a time, until the vote is settled (after Aggarwal et al. 2023)."""

    confidence: float = 0.95
    wave: int = 1

    def __post_init__(self) -> None:
        require_positive("search", wave=self.wave)
        if not 0.5 < self.confidence < 1:
            raise InputError(f"search.confidence must be above 0.5 and below 1, not {self.confidence}.")

    async def __call__(self, tree: Tree) -> None:
        while tree.remaining:
            await asyncio.gather(*(tree.rollout(tree.root) for _ in range(self.wave)))
            if tree.is_open or await tree.certainty() >= self.confidence:
                return
