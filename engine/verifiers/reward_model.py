"""A separate reward model on a paged tree cache of its own, which mirrors the search: it reads each step once."""

import asyncio
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from scipy.special import expit

from branchwise.engine.concurrency import off_loop_if_long
from branchwise.engine.errors import InputError, PrunedError, TooLongError
from branchwise.engine.kv import Branch
from branchwise.engine.kv.cache import common_length
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.node import Node
from branchwise.engine.search.verifier import Verifier

Encoder = Callable[[str, Sequence[str]], list[int]]  # (question, steps) to tokens that end where the score is read
StepEncoder = Callable[[int, str], list[int] | None]  # as `Format.continuation`


class _Path(NamedTuple):
    """A node's solution so far, in the reward model's tokens."""

    branch: Branch
    steps: int
    key: bytes  # the same for the same tokens


@dataclass
class _Mirror:
    """One search tree."""

    usage: TreeUsage = field(default_factory=TreeUsage)
    paths: dict[Node, _Path] = field(default_factory=dict)
    too_long: set[Node] = field(default_factory=set)
    scored: dict[bytes, tuple[Branch, float]] = field(default_factory=dict)  # by key
    sizes: dict[bytes, int] = field(default_factory=dict)  # by key: the tokens that a path adds to the one above it
    reading: dict[bytes, asyncio.Event] = field(default_factory=dict)  # by key, and set when it is over
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)


class RewardModel(Verifier):
    def __init__(
        self, runtime: Runtime, encode: Encoder, encode_step: StepEncoder, context: int, parameters: int
    ) -> None:
        self.runtime, self.encode, self._encode_step, self._parameters = runtime, encode, encode_step, parameters
        self._context = context
        self._mirrors: dict[Node, _Mirror] = {}

    @property
    def context(self) -> int:
        return min(self._context, self.runtime.cache.pool.size * self.runtime.cache.page_size)

    async def admit(self, question: str, steps: Sequence[str]) -> None:
        self._require_room(len(await self._tokenize(question, [step.strip() for step in steps])))

    async def score(self, node: Node) -> float | None:
        if not (node.is_step if self.scores_steps else node.finished):
            return None
        mirror = self._mirrors.setdefault(node.root, _Mirror())
        try:
            path = self._continue(mirror, node) or await self._encode_whole(mirror, node)
        except TooLongError:
            mirror.too_long.add(node)
            raise
        branch, _, key = mirror.paths[node] = path
        mirror.sizes.setdefault(key, len(branch.own))
        while key in mirror.reading:  # from another process, a twin can arrive too late for the same pass
            await mirror.reading[key].wait()
        if branch.pruned:
            raise PrunedError
        duplicate, score = mirror.scored.get(key, (None, 0.0))
        if duplicate and not duplicate.pending:
            self.runtime.cache.follow(branch, duplicate)
        elif not (duplicate and node.terminal):  # a step that can go on needs its KV, and not just its score
            mirror.reading[key] = asyncio.Event()
            try:
                score = await self._read(branch, mirror.usage)
            finally:
                mirror.reading.pop(key).set()
            mirror.scored[key] = branch, score
        if node.terminal:
            self.runtime.cache.evict(branch)
        return score

    def evict(self, node: Node) -> None:
        mirror = self._mirrors.get(node.root)
        if mirror and (path := mirror.paths.get(node)):
            self.runtime.cache.evict(path.branch)

    def release(self, node: Node) -> None:
        root = node.root
        if mirror := self._mirrors.pop(root, None) if node is root else self._mirrors.get(root):
            for doomed in list(mirror.paths) if node is root else node.walk():
                if path := mirror.paths.pop(doomed, None):
                    self.runtime.cache.prune(path.branch)

    def cost(self, root: Node) -> tuple[int, int]:
        """The FLOPs count each distinct step once, whatever the cache held."""
        mirror = self._mirrors.get(root) or _Mirror()
        return mirror.usage.computed, 2 * self._parameters * sum(mirror.sizes.values())

    def forget(self) -> None:
        self.runtime.clear()

    async def _read(self, branch: Branch, usage: TreeUsage) -> float:
        log_odds = (await self.runtime.prefill(branch, usage)).log_odds
        assert log_odds is not None
        if math.isnan(log_odds):
            raise InputError("The verifier's score is NaN. Its checkpoint is damaged, or needs model.dtype=float32.")
        return float(expit(log_odds))

    def _continue(self, mirror: _Mirror, node: Node) -> _Path | None:
        """Tokenizes only the node's own step, where the steps before it have been."""
        if node.parent in mirror.too_long:
            raise TooLongError(f"The solution exceeds the verifier's context of {self.context} tokens.")
        above = mirror.paths.get(node.parent) if node.parent else None
        if not (above and above.steps) or above.branch.pruned:
            return None
        if not (tokens := self._encode_step(above.steps + 1, node.text.strip())):
            return None
        self._require_room(above.branch.size + len(tokens))
        branch = self.runtime.cache.fork(above.branch)
        self.runtime.cache.append(branch, tokens)
        return _Path(branch, above.steps + 1, _key(above.key, tokens))

    async def _encode_whole(self, mirror: _Mirror, node: Node) -> _Path:
        root, steps = node.root, [step.text.strip() for step in node.steps()]
        self._require_room(len(tokens := await self._tokenize(root.text, steps)))
        async with mirror.opening:  # the first steps all wait for one reading of the question
            if root not in mirror.paths:
                await self._open(mirror, root)
        above = [mirror.paths[each].branch for each in _ancestors(node) if each in mirror.paths]
        return _Path(self._extend(above, tokens), len(steps), _key(b"", tokens))

    async def _tokenize(self, question: str, steps: Sequence[str]) -> list[int]:
        return await off_loop_if_long(
            len(question) + sum(map(len, steps)), lambda: self.encode(question.strip(), steps)
        )

    def _require_room(self, tokens: int) -> None:
        if tokens > self.context:
            raise TooLongError(f"{tokens} tokens exceed the verifier's context of {self.context}.")

    async def _open(self, mirror: _Mirror, root: Node) -> None:
        """Reads the tokens that come before any first step."""
        first, second = [await self._tokenize(root.text, [step]) for step in ("a", "7")]
        branch = self.runtime.cache.add(first[: common_length(first, second)])
        mirror.paths[root], mirror.sizes[b""] = _Path(branch, 0, b""), branch.size
        if branch.pending:
            await self.runtime.prefill(branch, mirror.usage)

    def _extend(self, candidates: Sequence[Branch], tokens: list[int]) -> Branch:
        """Forks the nearest branch that `tokens` continue. A tokenizer may merge across a step's start."""
        cache, wanted = self.runtime.cache, array("i", tokens)
        for base in candidates:
            if not base.pruned and len(base.tokens) < len(wanted) and wanted[: len(base.tokens)] == base.tokens:
                branch = cache.fork(base)
                cache.append(branch, wanted[len(base.tokens) :])
                return branch
        return cache.add(wanted)


def _key(before: bytes, tokens: Sequence[int]) -> bytes:
    return blake2b(array("i", tokens), key=before, digest_size=16).digest()


def _ancestors(node: Node) -> list[Node]:
    """Nearest first, ending with the root."""
    return [step.parent for step in reversed(node.lineage()) if step.parent is not None]
