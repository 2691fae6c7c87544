"""Moves pages between a pool and its offload tiers. Anything that can block or fail runs on other threads."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from branchwise.engine.credentials import redact
from branchwise.engine.errors import first_line
from branchwise.engine.kv.offload.host import Data, PageStore

PAUSE_SECONDS = 30  # how long a tier is skipped after a failure
_PATIENCE_SECONDS = 0.25  # how long a fetch waits for pending saves of its pages. It blocks all other fetches
_BACKLOG_BYTES = 2**30  # of pending saves per tier. Pages beyond it are not saved


@dataclass(frozen=True, slots=True)
class Load:
    """An instruction to copy a fetch's pages, from index `first` on, into these `pages` of the pool."""

    fetch: int
    first: int
    pages: list[int]


class PageTensors(Protocol):
    """The tensor operations that transfers need. `KVStore` implements them."""

    page_bytes: int

    def export(self, pages: Sequence[int]) -> Callable[[], list[bytes]]: ...

    def stage(self, pages: Sequence[Data]) -> Any: ...

    def land(self, staged: Any, pages: Sequence[int]) -> None: ...


class OffloadBackend(Protocol):
    """The scheduler's interface to offloading. No call waits for a transfer."""

    def save(self, pages: Mapping[bytes, int], share: bool) -> None:
        """Saves the pages' current contents: to the bus if `share`, and otherwise to the nearest tier."""

    def fetch(self, number: int, keys: Sequence[bytes]) -> "Future[int]":
        """Starts a fetch. The future gives how many leading pages are ready for a `Load`, until `drop`."""

    def drop(self, number: int) -> None: ...

    def clear(self) -> None: ...


class Transfers:
    """An `OffloadBackend` for a pool in this process. `stores` are ordered nearest first, with any bus last."""

    def __init__(self, pool: PageTensors, stores: Sequence[PageStore], warn: Callable[[str], None]) -> None:
        self._pool, self._tiers = pool, [_Tier(store, warn) for store in stores]
        self._fetching = ThreadPoolExecutor(1, "kv-fetch")
        self._staged: dict[int, Any] = {}

    def save(self, pages: Mapping[bytes, int], share: bool) -> None:
        self._tiers[-1 if share else 0].save(pages, self._pool)

    def fetch(self, number: int, keys: Sequence[bytes]) -> "Future[int]":
        return self._fetching.submit(self._fetch, number, keys)

    def load(self, load: Load) -> None:
        self._pool.land(self._staged[load.fetch][load.first : load.first + len(load.pages)], load.pages)

    def drop(self, number: int) -> None:
        self._fetching.submit(self._staged.pop, number, None)

    def clear(self) -> None:
        """Waits for pending saves, then clears each store."""
        for tier in self._tiers:
            wait(list(tier.unsent.copy().values()))
            tier.store.clear()

    def _fetch(self, number: int, keys: Sequence[bytes]) -> int:
        pages: list[Data] = []
        for tier in self._tiers:
            pages += tier.get(keys[len(pages) :])
        with self._tiers[0].trying("read"):
            self._staged[number] = self._pool.stage(pages)
            return len(pages)
        return 0


class _Tier:
    """Turns a store's failures into warnings. Reads and writes pause separately, since a full store can be read."""

    def __init__(self, store: PageStore, warn: Callable[[str], None]) -> None:
        self.store, self._warn = store, warn
        self.unsent: dict[bytes, Future[None]] = {}
        self._writing = ThreadPoolExecutor(1, "kv-save")
        self._paused_until: dict[str, float] = {}
        self._pausing = threading.Lock()  # a read and a write can fail at once, each on its own thread

    def save(self, pages: Mapping[bytes, int], pool: PageTensors) -> None:
        if self._paused("written") or len(self.unsent) * pool.page_bytes > _BACKLOG_BYTES:
            return
        # In reverse, so that an LRU store keeps the prefix that the other pages depend on.
        if keys := [key for key in reversed(list(pages)) if not (key in self.unsent or self.store.holds(key))]:
            sent: Future[None] = Future()
            with self.trying("written"):
                contents = pool.export([pages[key] for key in keys])
                self.unsent |= dict.fromkeys(keys, sent)
                self._writing.submit(self._put, keys, contents, sent)

    def get(self, keys: Sequence[bytes]) -> list[Data]:
        if keys and not self._paused("read"):
            wait({sent for key in keys if (sent := self.unsent.get(key))}, _PATIENCE_SECONDS)
            with self.trying("read"):
                return self.store.get(keys)
        return []

    @contextmanager
    def trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the error, the pages can be recomputed
            if self._pause(action):
                self._warn(
                    redact(f"{self.store.name} cannot be {action}: {first_line(error).rstrip('.')}. ")
                    + "Pages are computed instead, until it is mended or has room, or you unset it."
                )

    def _pause(self, action: str) -> bool:
        """Returns whether this starts an outage. Failures count as one outage for as long as attempts keep coming."""
        with self._pausing:
            now = time.monotonic()
            first = all(now > until + PAUSE_SECONDS for until in self._paused_until.values())
            self._paused_until[action] = now + PAUSE_SECONDS
        return first

    def _paused(self, action: str) -> bool:
        return time.monotonic() < self._paused_until.get(action, 0.0)

    def _put(self, keys: Sequence[bytes], contents: Callable[[], list[bytes]], sent: "Future[None]") -> None:
        if not self._paused("written"):
            with self.trying("written"):
                self.store.put(dict(zip(keys, contents(), strict=True)))
        for key in keys:
            del self.unsent[key]
        sent.set_result(None)
