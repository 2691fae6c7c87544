"""A separate reward model on a paged tree cache of its own, which mirrors the search: it reads each step once."""

import asyncio
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from scipy.special import expit

from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.kv import Branch
from branchwise.engine.kv.cache import common_length
from branchwise.engine.runtime.jobs import Account, State
from branchwise.engine.runtime.runtime import PrunedError, Runtime
from branchwise.engine.search.node import Node
from branchwise.engine.search.verifier import Verifier

Encoder = Callable[[str, Sequence[str]], list[int]]  # (question, steps) to tokens that end where the score is read


@dataclass
class _Mirror:
    """One search tree, in the reward model's tokens."""

    account: Account = field(default_factory=Account)
    branches: dict[Node, Branch] = field(default_factory=dict)
    scored: dict[bytes, tuple[Branch, float]] = field(default_factory=dict)  # by tokens
    reading: dict[bytes, asyncio.Event] = field(default_factory=dict)  # by tokens, and set when it is over
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)


class RewardModel(Verifier):
    def __init__(
        self, runtime: Runtime, encode: Encoder, log_odds: Callable[[State], float], context: int, parameters: int
    ) -> None:
        self.runtime, self.encode, self._log_odds, self._parameters = runtime, encode, log_odds, parameters
        self.context = min(context, runtime.cache.pool.size * runtime.cache.page_size)
        self._mirrors: dict[Node, _Mirror] = {}

    async def score(self, node: Node) -> float | None:
        if not (node.is_step if self.scores_steps else node.finished):
            return None
        ancestors = _ancestors(node)
        root = ancestors[-1]
        tokens = self.encode(root.text.strip(), [step.text.strip() for step in node.steps()])
        if len(tokens) > self.context:
            raise TooLongError(f"{len(tokens)} tokens exceed the verifier's context of {self.context}.")
        mirror = self._mirrors.setdefault(root, _Mirror())
        async with mirror.opening:  # the first steps all wait for one reading of the question
            if root not in mirror.branches:
                await self._open(mirror, root)
        branch = mirror.branches[node] = self._extend([mirror.branches.get(above) for above in ancestors], tokens)
        key = branch.tokens.tobytes()
        while key in mirror.reading:  # from another process, a twin can arrive too late for the same pass
            await mirror.reading[key].wait()
        if branch.pruned:
            raise PrunedError
        twin, score = mirror.scored.get(key, (None, 0.0))
        if twin and not twin.pending:
            self.runtime.cache.follow(branch, twin)
        elif not (twin and node.terminal):  # a step that can go on needs its KV, and not just its score
            mirror.reading[key] = asyncio.Event()
            try:
                score = await self._read(branch, mirror.account)
            finally:
                mirror.reading.pop(key).set()
            mirror.scored[key] = branch, score
        if node.terminal:
            self.runtime.cache.evict(branch)
        return score

    def evict(self, node: Node) -> None:
        mirror = self._mirrors.get(node.root)
        if mirror and (branch := mirror.branches.get(node)):
            self.runtime.cache.evict(branch)

    def release(self, node: Node) -> None:
        root = node.root
        if mirror := self._mirrors.pop(root, None) if node is root else self._mirrors.get(root):
            for doomed in list(mirror.branches) if node is root else node.walk():
                if branch := mirror.branches.pop(doomed, None):
                    self.runtime.cache.prune(branch)

    def cost(self, root: Node) -> tuple[int, int]:
        tokens = self._mirrors[root].account.computed if root in self._mirrors else 0
        return tokens, 2 * self._parameters * tokens

    def forget(self) -> None:
        self.runtime.clear()

    async def _read(self, branch: Branch, account: Account) -> float:
        if math.isnan(log_odds := self._log_odds((await self.runtime.read(branch, account)).state)):
            raise InputError("The verifier's score is NaN. Its checkpoint is damaged, or needs model.dtype=float32.")
        return float(expit(log_odds))

    async def _open(self, mirror: _Mirror, root: Node) -> None:
        """Reads the tokens that come before any first step."""
        first, second = (self.encode(root.text.strip(), [step]) for step in ("a", "7"))
        branch = self.runtime.cache.add(first[: common_length(first, second)])
        mirror.branches[root] = branch
        if branch.pending:
            await self.runtime.read(branch, mirror.account)

    def _extend(self, candidates: Sequence[Branch | None], tokens: list[int]) -> Branch:
        """Forks the nearest branch that `tokens` continue. A tokenizer may merge across a step's start."""
        cache, wanted = self.runtime.cache, array("i", tokens)
        for base in candidates:
            if (
                base
                and not base.pruned
                and len(base.tokens) < len(wanted)
                and wanted[: len(base.tokens)] == base.tokens
            ):
                branch = cache.fork(base)
                cache.append(branch, wanted[len(base.tokens) :])
                return branch
        return cache.add(wanted)


def _ancestors(node: Node) -> list[Node]:
    """Nearest first, ending with the root."""
    return [step.parent for step in reversed(node.lineage()) if step.parent is not None]
