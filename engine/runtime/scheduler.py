"""Chooses the rows of the next forward pass. There is no prefill phase and no decode phase, only pending tokens."""

from collections.abc import Iterable, Sequence

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.jobs import Job, Span


def schedule(cache: TreeCache, jobs: Iterable[Job], rows: int) -> list[tuple[Job, Span]]:
    """Reserves up to `rows` pending tokens, oldest job first.

    A job may take pages from idle branches and from younger jobs. Its path was admitted, so the oldest always advances.
    """
    queue = sorted(jobs, key=lambda job: job.account.arrival)
    busy = [job.branch for job in queue]
    batch: list[tuple[Job, Span]] = []
    for index, job in enumerate(queue):
        branch, account = job.branch, job.account
        reached = branch.reached
        cache.reuse(branch, job.observe_from)
        account.cached += branch.reached - reached
        # Room for all its known tokens, not just this chunk: a prefill that cannot end would only be thrown away.
        if not cache.fits(branch, branch.pending) and not _make_room(cache, busy, index):
            break
        reached = branch.reached
        write = cache.reserve(branch, min(branch.pending, rows))
        assert write is not None
        account.computed += branch.reached - reached
        account.recomputed += len(write.tokens) - (branch.reached - reached)
        batch.append((job, Span(write, max(0, branch.length - job.observe_from), account.taps)))
        job.observe_from = max(job.observe_from, branch.length)
        rows -= len(write.tokens)
        if rows == 0:
            break
    return sorted(batch, key=lambda entry: entry[1].write.pages)  # rows that share pages become neighbours


def _make_room(cache: TreeCache, busy: Sequence[Branch], index: int) -> bool:
    """Evicts until `busy[index]` fits, sparing the branches before it. Evicts nothing if that would not be enough."""
    branch = busy[index]
    full = branch.length // cache.page_size
    pinned = set(branch.pages[:full]).union(*(older.pages for older in busy[:index]))
    if len(pinned) + cache.pages_for(len(branch.tokens)) - full > cache.pool.size:
        return False
    spare, younger = set(busy), list(busy[index + 1 :])
    while not cache.fits(branch, branch.pending):
        cache.evict(cache.coldest(spare) or younger.pop())
    return True
