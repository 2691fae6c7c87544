"""Chooses the rows of the next forward pass. There is no prefill phase and no decode phase, only pending tokens."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.jobs import Job, Span
from branchwise.engine.runtime.tiering import Tiering

Twins = list[Job]  # with the same tokens, which are computed for the first alone
Evict = Callable[[Branch], None]

_MOST_AWAITED = 1024  # pages on their way from the tiers, which take pinned host memory


def schedule(
    cache: TreeCache, jobs: Iterable[Job], rows: int, evict: Evict, tiering: Tiering | None
) -> list[tuple[Twins, Span]]:
    """Reserves up to `rows` pending tokens, oldest ticket first.

    A job may take pages from idle branches and from younger jobs. Its path was admitted, so the oldest always advances.
    It stays the oldest until it ends or its tree has computed new tokens, of which there are only so many.
    """
    queue = sorted(jobs, key=lambda job: job.account.ticket)
    batch: list[tuple[Twins, Span]] = []
    served: list[Branch] = []
    awaited = 0  # pages
    for twins in _twins(queue):
        job = twins[0]
        branch, account = job.branch, job.account
        reached = branch.reached
        cache.reuse(branch, job.observe_from)
        account.cached += branch.reached - reached
        if tiering and tiering.holds_up(job):
            served += _follow(cache, twins)  # it keeps its place, so younger jobs cannot take its pages meanwhile
            if (awaited := awaited + cache.pages_for(branch.pending)) >= min(cache.pool.size, _MOST_AWAITED):
                break
            continue
        # Room for all its known tokens, not just this chunk: a prefill that cannot end would only be thrown away.
        if not cache.fits(branch, branch.pending) and not _make_room(cache, branch, served, queue, evict):
            break
        reached, load = branch.reached, tiering.restore(job) if tiering else None
        account.cached += branch.reached - reached
        reached = branch.reached
        write = cache.reserve(branch, min(branch.pending, rows))
        assert write is not None
        account.computed += branch.reached - reached
        account.recomputed += len(write.tokens) - (branch.reached - reached)
        batch.append((twins, Span(write, max(0, branch.length - job.observe_from), account.taps, load)))
        served += _follow(cache, twins)
        rows -= len(write.tokens)
        if rows == 0:
            break
    return sorted(batch, key=lambda entry: entry[1].write.pages)  # rows that share pages become neighbours


def _follow(cache: TreeCache, twins: Twins) -> list[Branch]:
    """Brings the others level with the first, and returns the branches of them all."""
    leader = twins[0].branch
    for twin in twins:
        if twin.branch is not leader:
            reached = twin.branch.reached
            cache.follow(twin.branch, leader)
            twin.account.cached += twin.branch.reached - reached
        twin.observe_from = max(twin.observe_from, leader.length)
    return [twin.branch for twin in twins]


def _twins(queue: Sequence[Job]) -> Iterator[Twins]:
    for _, jobs in groupby(queue, key=lambda job: job.account):
        alike: dict[Hashable, Twins] = {}
        for job in jobs:
            branch = job.branch
            computed = branch.length and (branch.pages[-1], branch.length)  # one slot stands for its whole prefix
            alike.setdefault((computed, branch.tokens[branch.length :].tobytes(), job.observe_from), []).append(job)
        yield from alike.values()


def _make_room(cache: TreeCache, branch: Branch, served: Sequence[Branch], queue: Sequence[Job], evict: Evict) -> bool:
    """Evicts until `branch` fits, sparing those already served. Evicts nothing if that would not be enough."""
    full = branch.length // cache.page_size
    pinned = set(branch.pages[:full]).union(*(older.pages for older in served))
    if len(pinned) + cache.pages_for(len(branch.tokens)) - full > cache.pool.size:
        return False
    busy, spared = {job.branch for job in queue}, {branch, *served}
    younger = [job.branch for job in queue if job.branch not in spared]
    while not cache.fits(branch, branch.pending):
        evict(cache.coldest(busy) or younger.pop())
    return True
