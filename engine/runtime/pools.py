"""Sizes the KV pools of a generator and a reward model that share a GPU. The two hold the same tokens."""

import torch

from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.runtime import Runtime


def balance_pools(*runtimes: Runtime) -> None:
    """Rebalances the memory of automatically sized pools. Does nothing if any of them is in use."""
    executors = [runtime.executor for runtime in runtimes if isinstance(runtime.executor, ModelExecutor)]
    if len(executors) < len(runtimes) or len({each.store.keys.device for each in executors}) > 1:
        return
    if not all(runtime.elastic and runtime.idle for runtime in runtimes):
        return
    pairs = [(runtime.cache, each.store.page_bytes) for runtime, each in zip(runtimes, executors, strict=True)]
    tokens = sum(cache.pool.size * size for cache, size in pairs) / sum(size / cache.page_size for cache, size in pairs)
    wanted = [max(1, int(tokens / cache.page_size)) for cache, _ in pairs]
    if all(abs(pages - cache.pool.size) <= 0.01 * pages for pages, (cache, _) in zip(wanted, pairs, strict=True)):
        return
    for executor in executors:
        executor.backbone.resize(1)
    torch.cuda.empty_cache()
    for runtime, executor, pages in zip(runtimes, executors, wanted, strict=True):
        executor.backbone.resize(pages)
        runtime.cache.clear(pages)
