"""Chooses the rows of the next forward pass. There is no prefill phase and no decode phase, only pending tokens."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.offload import Tiering
from branchwise.engine.runtime.requests import Job, Span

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
    queue = sorted(jobs, key=attrgetter("account.ticket"))
    batch: list[tuple[Twins, Span]] = []
    served: list[Job] = []
    awaited = 0  # pages
    for twins in _twins(cache, queue):
        job = twins[0]
        branch, account, copy, load = job.branch, job.account, None, None
        start = branch.length
        if cache.take_slot(branch):  # as most rows do
            account.computed += 1
            tokens = branch.own[-1:]
        else:
            reached = branch.reached
            cache.reuse(branch, job.observe_from)
            account.cached += branch.reached - reached
            if tiering and tiering.holds_up(job):
                _follow(cache, twins)
                served += twins  # it keeps its place, so younger jobs cannot take its pages meanwhile
                if (awaited := awaited + cache.pages_for(branch.pending)) >= min(cache.pool.size, _MOST_AWAITED):
                    break
                continue
            # Room for all its known tokens, not just this chunk: a prefill that cannot end would only be thrown away.
            if not cache.fits(branch, branch.pending) and not _make_room(cache, branch, served, queue, evict):
                break
            reached, load = branch.reached, tiering.restore(job) if tiering else None
            account.cached += branch.reached - reached
            start, reached = branch.length, branch.reached
            copy = cache.extend(branch, min(branch.pending, rows))
            account.computed += branch.reached - reached
            account.recomputed += min(reached, branch.length) - start
            tokens = branch.between(start, branch.length)
        end, observed = branch.length, 0
        if end > job.observe_from:
            observed, job.observe_from = end - job.observe_from, end
        batch.append((twins, Span(branch, start, end, tokens, observed, account.taps, job.state, copy, load)))
        served += twins
        job.follows = False
        if twins[-1] is not job:
            _follow(cache, twins)
        if not (rows := rows - (end - start)):
            break
    return batch


def _follow(cache: TreeCache, twins: Twins) -> None:
    """Brings the others level with the first."""
    leader = twins[0]
    for twin in twins[1:]:
        reached = twin.branch.reached
        cache.follow(twin.branch, leader.branch)
        twin.account.cached += twin.branch.reached - reached
        twin.observe_from, twin.follows = leader.observe_from, True


def _twins(cache: TreeCache, queue: Sequence[Job]) -> Iterable[Twins]:
    alike: dict[Hashable, Twins] = {}
    references = cache.pool.references
    for job in queue:
        branch = job.branch
        if branch.length and references[branch.table[-1]] == 1:
            alike[job] = [job]
        else:
            computed = branch.length and (branch.table[-1], branch.length)  # one slot stands for its whole prefix
            key = job.account, computed, branch.between(branch.length, branch.size).tobytes(), job.observe_from
            alike.setdefault(key, []).append(job)
    return alike.values()


def _make_room(cache: TreeCache, branch: Branch, served: Sequence[Job], queue: Sequence[Job], evict: Evict) -> bool:
    """Evicts until `branch` fits, sparing those already served. Evicts nothing if that would not be enough."""
    full = branch.length // cache.page_size
    pinned = set(branch.table[:full]).union(*(older.branch.table for older in served))
    if len(pinned) + cache.pages_for(branch.size) - full > cache.pool.size:
        return False
    busy, spared = {job.branch for job in queue}, {branch, *(older.branch for older in served)}
    younger = [job.branch for job in queue if job.branch not in spared]
    while not cache.fits(branch, branch.pending):
        evict(cache.coldest(busy) or younger.pop())
    return True
