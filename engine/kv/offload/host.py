"""The interface of an offload tier, and the host-memory tier. A tier is only a cache: a miss is recomputed."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Protocol

Data = bytes | memoryview


class PageStore(Protocol):
    """Stores pages by prefix hash. `get` and `put` each run on their own thread, and may be slow or raise anything."""

    name: str  # for warnings; includes the name of its setting

    def holds(self, key: bytes) -> bool:
        """Returns whether saving this page can be skipped, and marks it as used. Never blocks, and may guess."""

    def get(self, keys: Sequence[bytes]) -> list[Data]:
        """Returns the pages up to the first miss."""

    def put(self, pages: Mapping[bytes, bytes]) -> None: ...

    def clear(self) -> None:
        """Drops what is local to this process."""


class HostStore:
    """An LRU cache of pages in host memory, of at most `limit` bytes."""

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
