"""Branchwise's runtime as a `System` for the decode workloads."""

import asyncio
from dataclasses import dataclass

from branchwise.engine.benchmark.config import OURS, now
from branchwise.engine.benchmark.systems.base import Decoded
from branchwise.engine.concurrency import run_sync
from branchwise.engine.runtime.requests import NextAction, Sampling, StopChecker, TreeUsage
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.steps import noise_key


@dataclass
class _FixedLength(StopChecker):
    sampling: Sampling
    stream: bytes
    left: int

    def next_key(self, ahead: int = 0) -> int:
        return noise_key(self.stream, self.left - ahead)

    def accept(self, token: int, logprob: float) -> NextAction:
        self.left -= 1
        return NextAction.CONTINUE if self.left else NextAction.PAUSE


class Branchwise:
    name, setting = OURS, ""

    def __init__(self, generator: Generator, sampling: Sampling) -> None:
        self.weight_bits, self._sampling, loaded = generator.weight_bits, sampling, generator.runtime
        self._runtime = Runtime(loaded.executor, loaded.cache, loaded.batch_tokens)  # the peers do not speculate

    def prefill(self, prompt: list[int]) -> float:
        self._runtime.clear()
        self._root, start = self._runtime.cache.add(prompt), now()
        self._state = run_sync(self._runtime.prefill(self._root, TreeUsage())).state
        return now() - start

    def decode(self, branches: int, tokens: int) -> Decoded:
        return run_sync(self._decode(branches, tokens))

    async def _decode(self, branches: int, tokens: int) -> Decoded:
        cache, start = self._runtime.cache, now()
        trunk = cache.fork(self._root)
        checkers = [_FixedLength(self._sampling, branch.to_bytes(8), tokens) for branch in range(branches)]
        # One `TreeUsage` each, so that branches which sample the same tokens are not deduplicated, as in the peers.
        await asyncio.gather(*(self._runtime.decode(cache.fork(trunk), TreeUsage(), self._state, w) for w in checkers))
        decoded = Decoded(now() - start, cache.used_pages * cache.page_size)
        cache.prune(trunk)
        return decoded
