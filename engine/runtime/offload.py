"""KV offloading policy: which pages to save and restore. A request waits for its pages while the others run."""

import itertools
from collections.abc import Iterable

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.kv.offload.transfers import Load, OffloadBackend
from branchwise.engine.runtime.requests import Fetch, Request


class Offloader:
    """If the tiers are `shared`, it publishes prompts to other processes, and looks them up before their prefill."""

    def __init__(self, cache: TreeCache, backend: OffloadBackend, shared: bool) -> None:
        self.cache, self.backend, self.shared = cache, backend, shared
        self.restored = 0  # tokens
        self._fetches: list[Fetch] = []
        self._numbers = itertools.cycle(range(2**31))  # they are sent to ranks as int32

    def keep(self, branch: Branch) -> None:
        """Saves a branch before eviction, including its partly filled page, which holds most of a short step."""
        self.backend.save(dict(zip(self.cache.digests(branch, 0, branch.length), branch.table, strict=True)), False)

    def offer(self, branch: Branch) -> None:
        if self.shared and branch.parent is None:
            keys = self.cache.digests(branch, 0, branch.length - branch.length % self.cache.page_size)
            self.backend.save(dict(zip(keys, branch.table, strict=False)), True)

    def is_waiting(self, request: Request) -> bool:
        """Returns whether the request is waiting for a fetch. Starts one first, if a tier may have its pages."""
        branch, size = request.branch, self.cache.page_size
        if request.fetch and request.fetch.column <= branch.length // size:
            return not request.fetch.found.done()
        request.fetch, end = None, min(request.observed, branch.reached)
        if self.shared and branch.parent is None:
            end = max(end, request.observed - request.observed % size)
        if request.offload_checked or end <= branch.length:
            return False
        keys = self.cache.digests(branch, column := branch.length // size, end)
        request.fetch = next((fetch for fetch in self._fetches if fetch.keys == keys), None)
        if request.fetch is None:
            if any(fetch.keys[0] == keys[0] and not fetch.found.done() for fetch in self._fetches):
                return True  # their common prefix will be in the pool soon, so it need not be fetched twice
            request.fetch = Fetch(number := next(self._numbers), keys, column, end, self.backend.fetch(number, keys))
            self._fetches.append(request.fetch)
        return not request.fetch.found.done()

    def restore(self, request: Request) -> Load | None:
        """Reserves the fetched pages of a request that has stopped waiting and has room."""
        branch, size, fetch = request.branch, self.cache.page_size, request.fetch
        if fetch is None:
            return None
        request.fetch, request.offload_checked = None, True
        end = min(fetch.end, (fetch.column + fetch.found.result()) * size)
        if end <= branch.length:
            return None
        start = branch.length
        self.cache.extend(branch, end - start)  # no copy-on-write is needed, since whole pages are loaded
        self.restored += end - start
        return Load(fetch.number, start // size - fetch.column, branch.table[start // size :].tolist())

    def drop_unwanted(self, requests: Iterable[Request]) -> None:
        if self._fetches:
            wanted = {request.fetch for request in requests}
            for fetch in set(self._fetches) - wanted:
                self._fetches.remove(fetch)
                self.backend.drop(fetch.number)
