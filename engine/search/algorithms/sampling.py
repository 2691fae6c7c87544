"""Whole solutions from the root, with no guidance on the way."""

import asyncio
from dataclasses import dataclass

from branchwise.engine.errors import require_positive
from branchwise.engine.search.tree import Tree

_WAVE = 256  # rollouts queued at a time; the budget decides how many of them run


@dataclass(frozen=True)
class Greedy:
    async def __call__(self, tree: Tree) -> None:
        await tree.rollout(tree.root, temperature=0)


@dataclass(frozen=True)
class BestOfN:
    """`n` independent solutions, or as many as the budget pays for. Fewer are always a prefix of more."""

    n: int | None = None

    def __post_init__(self) -> None:
        require_positive("search", n=self.n)

    async def __call__(self, tree: Tree) -> None:
        wanted = self.n or tree.remaining
        while wanted and tree.remaining:
            wave = min(wanted, _WAVE)
            await asyncio.gather(*(tree.rollout(tree.root) for _ in range(wave)))
            wanted -= wave
