"""Decides which pages leave for the tiers and which come back. A job waits for its own, while the others run."""

import itertools
from collections.abc import Iterable

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.kv.offload.transfers import Load, Mover
from branchwise.engine.runtime.requests import Fetch, Job


class Tiering:
    """If the tiers are `shared`, prompts are offered to other processes, and looked for before they are computed."""

    def __init__(self, cache: TreeCache, mover: Mover, shared: bool) -> None:
        self.cache, self.mover, self.shared = cache, mover, shared
        self.restored = 0  # tokens
        self._fetches: list[Fetch] = []
        self._numbers = itertools.cycle(range(2**31))  # to ranks, they travel in 32 bits

    def keep(self, branch: Branch) -> None:
        """Before an eviction. The partly filled page goes too, since most of a short step is in it."""
        self.mover.save(dict(zip(self.cache.digests(branch, 0, branch.length), branch.table, strict=True)), False)

    def offer(self, branch: Branch) -> None:
        if self.shared and branch.parent is None:
            keys = self.cache.digests(branch, 0, branch.length - branch.length % self.cache.page_size)
            self.mover.save(dict(zip(keys, branch.table, strict=False)), True)

    def holds_up(self, job: Job) -> bool:
        """Whether pages are on their way to the job. It asks for them first, if a tier may have any."""
        branch, size = job.branch, self.cache.page_size
        if job.fetch and job.fetch.column <= branch.length // size:
            return not job.fetch.found.done()
        job.fetch, end = None, min(job.observe_from, branch.reached)
        if self.shared and branch.parent is None:
            end = max(end, job.observe_from - job.observe_from % size)
        if job.looked or end <= branch.length:
            return False
        keys = self.cache.digests(branch, column := branch.length // size, end)
        job.fetch = next((fetch for fetch in self._fetches if fetch.keys == keys), None)
        if job.fetch is None:
            if any(fetch.keys[0] == keys[0] and not fetch.found.done() for fetch in self._fetches):
                return True  # what they have in common will be in the pool soon, and is then not fetched twice
            job.fetch = Fetch(number := next(self._numbers), keys, column, end, self.mover.fetch(number, keys))
            self._fetches.append(job.fetch)
        return not job.fetch.found.done()

    def restore(self, job: Job) -> Load | None:
        """Reserves the pages that have arrived for a job which is no longer held up, and has room."""
        branch, size, fetch = job.branch, self.cache.page_size, job.fetch
        if fetch is None:
            return None
        job.fetch, job.looked = None, True
        end = min(fetch.end, (fetch.column + fetch.found.result()) * size)
        if end <= branch.length:
            return None
        start = branch.length
        self.cache.extend(branch, end - start)  # any copy is needless: whole pages are loaded
        self.restored += end - start
        return Load(fetch.number, start // size - fetch.column, branch.table[start // size :].tolist())

    def drop_unwanted(self, jobs: Iterable[Job]) -> None:
        if self._fetches:
            wanted = {job.fetch for job in jobs}
            for fetch in set(self._fetches) - wanted:
                self._fetches.remove(fetch)
                self.mover.drop(fetch.number)
