"""Chooses the rows of the next forward pass. There is no prefill phase and no decode phase, only pending tokens."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter

from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.offload import Offloader
from branchwise.engine.runtime.requests import Request, ScheduledChunk

Duplicates = list[Request]  # requests with the same tokens, which are computed once, for the first
Evict = Callable[[Branch], None]

_MOST_AWAITED = 1024  # pages being fetched from the offload tiers, which take pinned host memory


def schedule(
    cache: TreeCache, requests: Iterable[Request], rows: int, evict: Evict, offloader: Offloader | None
) -> list[tuple[Duplicates, ScheduledChunk]]:
    """Reserves up to `rows` pending tokens, in the order of their trees' priorities.

    A request may evict idle branches and preempt younger requests. Its path was admitted, so the oldest always
    advances. It stays the oldest until it ends or its tree has computed new tokens, of which there are finitely many.
    """
    queue = sorted(requests, key=attrgetter("usage.priority"))
    batch: list[tuple[Duplicates, ScheduledChunk]] = []
    served: list[Request] = []
    awaited = 0  # pages
    for duplicates in _group_duplicates(cache, queue):
        request = duplicates[0]
        branch, usage, copy, load = request.branch, request.usage, None, None
        start = branch.length
        if cache.take_slot(branch):  # the fast path, which most rows take
            usage.computed += 1
            tokens = branch.own[-1:]
        else:
            reached = branch.reached
            cache.reuse(branch, request.observe_from)
            usage.cached += branch.reached - reached
            if offloader and offloader.is_waiting(request):
                _follow(cache, duplicates)
                served += duplicates  # it keeps its place, so younger requests cannot take its pages meanwhile
                if (awaited := awaited + cache.pages_for(branch.pending)) >= min(cache.pool.size, _MOST_AWAITED):
                    break
                continue
            # Require room for all pending tokens, not just this chunk: a prefill that cannot finish would be wasted.
            if not cache.fits(branch, branch.pending) and not _make_room(cache, branch, served, queue, evict):
                break
            reached, load = branch.reached, offloader.restore(request) if offloader else None
            usage.cached += branch.reached - reached
            start, reached = branch.length, branch.reached
            copy = cache.extend(branch, min(branch.pending, rows))
            usage.computed += branch.reached - reached
            usage.recomputed += min(reached, branch.length) - start
            tokens = branch.between(start, branch.length)
        end, observed = branch.length, 0
        if end > request.observe_from:
            observed, request.observe_from = end - request.observe_from, end
        batch.append(
            (duplicates, ScheduledChunk(branch, start, end, tokens, observed, usage.taps, request.state, copy, load))
        )
        served += duplicates
        request.follows = False
        if duplicates[-1] is not request:
            _follow(cache, duplicates)
        if not (rows := rows - (end - start)):
            break
    return batch


def _follow(cache: TreeCache, duplicates: Duplicates) -> None:
    """Advances the other duplicates to the first one's length, by sharing its pages."""
    leader = duplicates[0]
    for duplicate in duplicates[1:]:
        reached = duplicate.branch.reached
        cache.follow(duplicate.branch, leader.branch)
        duplicate.usage.cached += duplicate.branch.reached - reached
        duplicate.observe_from, duplicate.follows = leader.observe_from, True


def _group_duplicates(cache: TreeCache, queue: Sequence[Request]) -> Iterable[Duplicates]:
    alike: dict[Hashable, Duplicates] = {}
    references = cache.pool.references
    for request in queue:
        branch = request.branch
        if branch.length and references[branch.table[-1]] == 1:
            alike[request] = [request]
        else:
            computed = branch.length and (branch.table[-1], branch.length)  # one slot identifies its whole prefix
            key = request.usage, computed, branch.between(branch.length, branch.size).tobytes(), request.observe_from
            alike.setdefault(key, []).append(request)
    return alike.values()


def _make_room(
    cache: TreeCache, branch: Branch, served: Sequence[Request], queue: Sequence[Request], evict: Evict
) -> bool:
    """Evicts until `branch` fits, sparing those already served. Evicts nothing if that would not be enough."""
    full = branch.length // cache.page_size
    pinned = set(branch.table[:full]).union(*(older.branch.table for older in served))
    if len(pinned) + cache.pages_for(branch.size) - full > cache.pool.size:
        return False
    busy, spared = {request.branch for request in queue}, {branch, *(older.branch for older in served)}
    younger = [request.branch for request in queue if request.branch not in spared]
    while not cache.fits(branch, branch.pending):
        evict(cache.coldest(busy) or younger.pop())
    return True
