"""Sizes the KV pools that no setting has sized, once all the weights on their GPUs have loaded.

Pools that share a GPU hold the same number of tokens, since a reward model reads what the generator writes.
"""

import gc
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from branchwise.engine.kv.store import GIB, MAX_PAGES
from branchwise.engine.runtime.runtime import Runtime

_WORKING_BYTES = 3 * GIB  # for a pass's activations and logits, and CUDA graphs
_WORKING_SHARE = 0.1  # of the free memory, for kept states and fragmentation

_runtimes: WeakSet[Runtime] = WeakSet()
_lock = threading.RLock()
_leaves_room = False


def manage(runtime: Runtime) -> None:
    """Has `resizing` size the runtime's pool."""
    _runtimes.add(runtime)


def leave_room() -> None:
    """Limits this process's pools to half of the free memory, since other processes will load models beside it."""
    global _leaves_room
    _leaves_room = True


@contextmanager
def resizing() -> Iterator[None]:
    """Frees the pools for whatever needs their memory within it, and then shares out what is left.

    Searches that are under way recompute their KV, as after any eviction.
    """
    with _lock:
        _shrink()
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the weights that had loaded
            raise
        finally:
            _share_out(_shrink())


def _shrink() -> list[Runtime]:
    if _runtimes:
        gc.collect()  # a model that nobody uses any more may still hold its weights
    runtimes = [runtime for runtime in _runtimes if not runtime.runs_on_another_thread]
    for runtime in runtimes:
        _resize(runtime, 1)
    return runtimes


def _share_out(runtimes: list[Runtime]) -> None:
    memories = {runtime: runtime.executor.memory() for runtime in runtimes}
    token_bytes = Counter[int]()
    for runtime, own in memories.items():
        for each in own:
            token_bytes[each.gpu] += each.page_bytes // runtime.cache.page_size
    for runtime, own in memories.items():
        tokens = min(
            (_budget(each.free) / token_bytes[each.gpu] for each in own), default=0
        )  # its ranks may have ended
        _resize(runtime, max(1, min(int(tokens / runtime.cache.page_size), MAX_PAGES)))


def _budget(free: int) -> float:
    return free / 2 if _leaves_room else max(free / 2, free * (1 - _WORKING_SHARE) - _WORKING_BYTES)


def _resize(runtime: Runtime, pages: int) -> None:
    runtime.cache.clear(pages)
    runtime.executor.resize(pages)
