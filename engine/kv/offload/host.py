"""Where pages are kept outside the pool. A tier is only a cache: what it lacks is computed again."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Protocol

Data = bytes | memoryview


class PageStore(Protocol):
    """Pages by the digest of their tokens. `get` and `put` each have a thread, and may be slow or raise anything."""

    name: str  # with its setting, for a warning

    def holds(self, key: bytes) -> bool:
        """Whether to spare it this page, which counts as used. It answers at once, and may guess."""

    def get(self, keys: Sequence[bytes]) -> list[Data]:
        """The pages up to the first that it lacks."""

    def put(self, pages: Mapping[bytes, bytes]) -> None: ...

    def clear(self) -> None:
        """Forgets what only this process has."""


class HostStore:
    """Drops the pages that were used longest ago, to stay within `limit` bytes."""

    name = "Host memory (kv.host_gb)"

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._pages: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def holds(self, key: bytes) -> bool:
        with self._lock:
            if found := key in self._pages:
                self._pages.move_to_end(key)
        return found

    def get(self, keys: Sequence[bytes]) -> list[Data]:
        with self._lock:
            return [self._pages[key] for key in takewhile(self._pages.__contains__, keys)]

    def put(self, pages: Mapping[bytes, bytes]) -> None:
        with self._lock:
            for key, data in pages.items():
                self.used += len(data) - len(self._pages.pop(key, b""))
                self._pages[key] = data
                while self.used > self.limit:
                    self.used -= len(self._pages.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._pages.clear()
            self.used = 0
