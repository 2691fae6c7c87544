"""Chooses the rows of the next forward pass. There is no prefill phase and no decode phase, only pending tokens."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from weakref import WeakKeyDictionary

from branchwise.engine.errors import require_positive
from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.offload import Offloader
from branchwise.engine.runtime.requests import Plan, Request, TreeUsage, Turn

_TURN_TOKENS = 1024  # that a tree computes before a fair scheduler sends it to the back of the queue
_LONG_ALONE, _LONG_BESIDE = 4, 48  # a fair scheduler gives long prefills one such part of a pass's rows
_LINGER = 32  # passes after a short request that count as beside it: its search may be away at its verifier
_MOST_AWAITED = 1024  # pages being fetched from the offload tiers, which take pinned host memory


class Scheduler:
    """Serves the oldest tree first, so that trees finish and free their pages, and little is computed again.

    A `fair` one, for a process that serves, keeps a huge search from holding up the rest. Trees take turns, and a
    prefill that is longer than a pass gets only a few rows of each.
    """

    def __init__(self, cache: TreeCache, rows: int, offloader: Offloader | None, fair: bool) -> None:
        require_positive("model", batch_tokens=rows)
        self._cache, self._rows, self._offloader, self._fair = cache, rows, offloader, fair
        self._turns: WeakKeyDictionary[TreeUsage, Turn] = WeakKeyDictionary()
        self._next_priority = itertools.count().__next__
        self._lingering = self.evictions = 0

    def turn(self, usage: TreeUsage) -> Turn:
        """Returns the tree's place in the queue, which it takes with its first request."""
        tree = usage.part_of or usage
        return self._turns.get(tree) or self._turns.setdefault(tree, Turn(self._next_priority()))

    def schedule(self, requests: Mapping[Branch, Request]) -> Plan:
        """Reserves pending tokens, in the order of their trees' turns, until the rows or the pages run out.

        A request may evict idle branches and preempt younger requests. Its path was admitted, so the oldest always
        advances. It stays the oldest until it ends or its tree has computed new tokens, which are finitely many.
        """
        cache, offloader, plan = self._cache, self._offloader, Plan()
        queue = [request for request in requests.values() if request.observed < request.branch.size]
        queue.sort(key=attrgetter("turn.priority"))
        queue, duplicates = _deduplicate(cache, queue)
        rows, long_rows = self._rows, self._long_rows(queue)
        decodes: list[Request] = []
        awaited = 0  # pages
        for place, request in enumerate(queue):
            branch = request.branch
            if cache.take_slot(branch):  # the fast path, which most rows take
                decodes.append(request)
                request.usage.computed += 1
                request.observed, request.shares_rows = branch.size, False
                rows -= 1
            else:
                reached = branch.reached
                cache.reuse(branch, request.observed)
                request.usage.cached += branch.reached - reached
                if offloader and offloader.is_waiting(request):  # younger requests cannot take its pages meanwhile
                    if (awaited := awaited + cache.pages_for(branch.pending)) >= min(cache.pool.size, _MOST_AWAITED):
                        rows = 0
                elif most := min(rows, long_rows) if request.is_long else rows:
                    # Require room for all pending tokens, not just this chunk: an unfinished prefill would be wasted.
                    if not (cache.fits(branch, branch.pending) or self._make_room(place, queue, duplicates, requests)):
                        break
                    taken = self._reserve(request, most, plan)
                    rows, long_rows = rows - taken, long_rows - taken * request.is_long
            if duplicates and request in duplicates:
                self._follow(request, duplicates[request], plan)
            if not rows:
                break
        plan.add_decodes(decodes)
        if self._fair:
            self._end_turns(plan, decodes)
        return plan

    def _reserve(self, request: Request, most: int, plan: Plan) -> int:
        """Adds up to `most` of the request's pending tokens to the plan, after offloaded pages. Returns how many."""
        branch, usage = request.branch, request.usage
        reached = branch.reached
        if self._offloader and (load := self._offloader.restore(request)):
            plan.loads.append(load)
            usage.cached += branch.reached - reached
        start, reached = branch.length, branch.reached
        if copy := self._cache.extend(branch, min(branch.pending, most), len(request.unconfirmed)):
            plan.copies.append(copy)
        end = branch.length
        usage.computed += branch.reached - reached
        request.turn.computed += branch.reached - reached
        usage.recomputed += min(reached, end) - start
        plan.add(request, start, end, max(0, end - request.observed))
        request.observed, request.shares_rows = max(end, request.observed), False
        return end - start

    def _follow(self, first: Request, duplicates: Sequence[Request], plan: Plan) -> None:
        """Advances the duplicates to the first one's length, by sharing its pages."""
        for duplicate in duplicates:
            reached = duplicate.branch.reached
            self._cache.follow(duplicate.branch, first.branch)
            duplicate.usage.cached += duplicate.branch.reached - reached
            if duplicate.observed < first.observed:
                duplicate.observed, duplicate.shares_rows = first.observed, True
                plan.duplicates.append((duplicate, first))

    def _make_room(
        self,
        place: int,
        queue: Sequence[Request],
        duplicates: Mapping[Request, Sequence[Request]],
        requests: Mapping[Branch, Request],
    ) -> bool:
        """Evicts until `queue[place]` fits, sparing those before it. Evicts nothing if that would not be enough."""
        cache, branch = self._cache, queue[place].branch
        cache.admit(branch.size - len(queue[place].unconfirmed))
        groups = [[each.branch for each in (first, *duplicates.get(first, ()))] for first in queue]
        full = branch.length // cache.page_size
        pinned = set(branch.table[:full]).union(*(older.table for group in groups[:place] for older in group))
        if len(pinned) + cache.pages_for(branch.size) - full > cache.pool.size:
            return False
        busy = {each for group in groups for each in group}
        younger = [each for group in groups[place:] for each in group if each is not branch]
        while not cache.fits(branch, branch.pending):
            victim = cache.coldest(busy) or younger.pop()
            if self._offloader:
                self._offloader.keep(victim)
            if request := requests.get(victim):
                request.offload_checked = False
            cache.evict(victim)
            self.evictions += 1
        return True

    def _long_rows(self, queue: Sequence[Request]) -> int:
        """Marks the long prefills of a fair scheduler, and returns how many rows they may have together."""
        if not self._fair:
            return self._rows
        for request in queue:
            request.is_long = request.branch.pending > (1 if request.is_long else self._rows)
        self._lingering = max(0, self._lingering - 1) if all(request.is_long for request in queue) else _LINGER
        return -(-self._rows // (_LONG_BESIDE if self._lingering else _LONG_ALONE))

    def _end_turns(self, plan: Plan, decodes: Sequence[Request]) -> None:
        """Requeues the trees that have had their turn. Recomputed tokens do not count, so each turn makes progress."""
        for request in decodes:
            request.turn.computed += 1
        for request in plan.requests:
            if request.turn.computed >= _TURN_TOKENS:
                request.turn.priority, request.turn.computed = self._next_priority(), 0


def _deduplicate(cache: TreeCache, queue: list[Request]) -> tuple[list[Request], dict[Request, list[Request]]]:
    """Takes out the requests that have the same tokens as an earlier one, and returns them under that one."""
    references = cache.pool.references
    firsts: dict[Hashable, Request] = {}
    duplicates: dict[Request, list[Request]] = {}
    for request in [each for each in queue if not each.branch.length or references[each.branch.table[-1]] > 1]:
        branch = request.branch
        computed = branch.length and (branch.table[-1], branch.length)  # one slot identifies its whole prefix
        key = request.usage, computed, branch.between(branch.length, branch.size).tobytes(), request.observed
        if (first := firsts.setdefault(key, request)) is not request:
            duplicates.setdefault(first, []).append(request)
    if taken := {request for group in duplicates.values() for request in group}:
        queue = [request for request in queue if request not in taken]
    return queue, duplicates
