"""`memory`: the searches' peak KV pages, against the distinct tokens in them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

from branchwise.engine.benchmark.config import OURS, Measurement, now
from branchwise.engine.benchmark.workloads.beam_searches import Searches
from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.cache import common_length
from branchwise.engine.runtime.requests import Executor, Plan, State
from branchwise.engine.runtime.runtime import Runtime


class _PeakRecorder:
    """Wraps a runtime's executor, and records the cache's figures at each new peak of used pages."""

    def __init__(self, runtime: Runtime) -> None:
        self.executor, self._cache = runtime.executor, runtime.cache
        self.peak: dict[str, float] = {"peak_pages": 0}

    def forward(self, plan: Plan) -> Sequence[State]:
        cache = self._cache
        if cache.used_pages > self.peak["peak_pages"]:
            tokens = distinct_tokens(cache)
            self.peak = {"peak_pages": cache.used_pages, "page_size": cache.page_size, "distinct_tokens": tokens}
            self.peak["slots_per_token"] = cache.used_pages * cache.page_size / tokens
            self.peak |= {"unshared_pages": cache.unshared_pages, "saving": cache.unshared_pages / cache.used_pages}
        return self.executor.forward(plan)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executor, name)


def distinct_tokens(cache: TreeCache) -> int:
    """Returns the size of the trie of all tokens that have KV, which is what a perfect cache would hold."""
    paths = sorted(branch.tokens[: branch.length].tolist() for branch in cache.resident)
    return sum(map(len, paths)) - sum(common_length(*pair) for pair in pairwise(paths))


def measure_memory(searches: Searches) -> list[Measurement]:
    generator = searches.engine.generator
    runtimes = {"generator": generator.runtime, "verifier": searches.verifier.runtime}
    recorders = {name: _PeakRecorder(runtime) for name, runtime in runtimes.items()}
    start = now()
    try:
        for name, runtime in runtimes.items():
            runtime.executor = cast(Executor, recorders[name])
        searches.run()
    finally:
        for name, runtime in runtimes.items():
            runtime.executor = recorders[name].executor
    seconds, width = now() - start, searches.config.width
    return [
        Measurement(OURS, width, generator.weight_bits, {**recorders[name].peak, "seconds": seconds}, name)
        for name in recorders
    ]
