"""Decides which pages leave for the tiers and which come back. A request waits for its own, while the others run."""

import itertools
from collections.abc import Iterable

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.kv.offload.transfers import Load, OffloadBackend
from branchwise.engine.runtime.requests import Fetch, Request


class Offloader:
    """If the tiers are `shared`, prompts are offered to other processes, and looked for before they are computed."""

    def __init__(self, cache: TreeCache, backend: OffloadBackend, shared: bool) -> None:
        self.cache, self.backend, self.shared = cache, backend, shared
        self.restored = 0  # tokens
        self._fetches: list[Fetch] = []
        self._numbers = itertools.cycle(range(2**31))  # to ranks, they travel in 32 bits

    def keep(self, branch: Branch) -> None:
        """Before an eviction. The partly filled page goes too, since most of a short step is in it."""
        self.backend.save(dict(zip(self.cache.digests(branch, 0, branch.length), branch.table, strict=True)), False)

    def offer(self, branch: Branch) -> None:
        if self.shared and branch.parent is None:
            keys = self.cache.digests(branch, 0, branch.length - branch.length % self.cache.page_size)
            self.backend.save(dict(zip(keys, branch.table, strict=False)), True)

    def is_waiting(self, request: Request) -> bool:
        """Whether pages are on their way to the request. It asks for them first, if a tier may have any."""
        branch, size = request.branch, self.cache.page_size
        if request.fetch and request.fetch.column <= branch.length // size:
            return not request.fetch.found.done()
        request.fetch, end = None, min(request.observe_from, branch.reached)
        if self.shared and branch.parent is None:
            end = max(end, request.observe_from - request.observe_from % size)
        if request.looked or end <= branch.length:
            return False
        keys = self.cache.digests(branch, column := branch.length // size, end)
        request.fetch = next((fetch for fetch in self._fetches if fetch.keys == keys), None)
        if request.fetch is None:
            if any(fetch.keys[0] == keys[0] and not fetch.found.done() for fetch in self._fetches):
                return True  # what they have in common will be in the pool soon, and is then not fetched twice
            request.fetch = Fetch(number := next(self._numbers), keys, column, end, self.backend.fetch(number, keys))
            self._fetches.append(request.fetch)
        return not request.fetch.found.done()

    def restore(self, request: Request) -> Load | None:
        """Reserves the pages that have arrived for a request which is no longer held up, and has room."""
        branch, size, fetch = request.branch, self.cache.page_size, request.fetch
        if fetch is None:
            return None
        request.fetch, request.looked = None, True
        end = min(fetch.end, (fetch.column + fetch.found.result()) * size)
        if end <= branch.length:
            return None
        start = branch.length
        self.cache.extend(branch, end - start)  # any copy is needless: whole pages are loaded
        self.restored += end - start
        return Load(fetch.number, start // size - fetch.column, branch.table[start // size :].tolist())

    def drop_unwanted(self, requests: Iterable[Request]) -> None:
        if self._fetches:
            wanted = {request.fetch for request in requests}
            for fetch in set(self._fetches) - wanted:
                self._fetches.remove(fetch)
                self.backend.drop(fetch.number)
