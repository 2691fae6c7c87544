"""Lets a tree skip the pass for a token that it has sampled before, after the same prefix."""

from collections.abc import Callable, Sequence

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Known, Request, State, TreeUsage

# Limits in tokens, since states are stored outside the pool. A tree keeps its earliest, which repeat the most.
_MOST_IN_A_TREE = 4096
_MOST_IN_ALL = 65536


class StateCache:
    """Caches hidden states for each tree whose `TreeUsage.known` is not None."""

    def __init__(self, cache: TreeCache) -> None:
        self._cache, self._remembered = cache, 0

    def look_up(self, request: Request, size: int) -> Known | None:
        """Returns the tokens seen after the request's first `size`, or None if there are none and no room for any."""
        branch, known = request.branch, request.usage.known
        assert known is not None
        column = min(branch.length, size - 1) // self._cache.page_size
        prefix = self._cache.digests(branch, column, size)[-1]
        return known.setdefault(prefix, {}) if self._has_room(request.usage) else known.get(prefix)

    def resume(self, request: Request) -> bool:
        """Gives the request its last token's state, if cached. Evicted KV is recomputed only when it is needed."""
        branch = request.branch
        if request.known is None or (token := branch.own[-1]) not in request.known:
            return False
        request.state, holder = request.known[token]
        if holder.length >= branch.size:
            reached = branch.reached
            self._cache.follow(branch, holder)
            request.usage.cached += branch.reached - reached
        else:
            request.known[token] = request.state, branch
        request.observe_from = branch.size
        return True

    def remember(self, requests: Sequence[Request], keep: Callable[[Sequence[State]], Sequence[State]]) -> None:
        """Keeps the states of these requests' last tokens."""
        for request, state in zip(requests, keep([request.state for request in requests]), strict=True):
            self.add(request, request.branch.own[-1], state)

    def add(self, request: Request, token: int, state: State) -> None:
        """Keeps the state of a token that followed the prefix which was last looked up."""
        if request.known is not None and token not in request.known and self._has_room(request.usage):
            request.known[token] = state, request.branch
            request.usage.remembered += 1
            self._remembered += 1

    def forget(self, usage: TreeUsage) -> None:
        self._remembered -= usage.remembered
        usage.known, usage.remembered = None, 0

    def _has_room(self, usage: TreeUsage) -> bool:
        return usage.remembered < _MOST_IN_A_TREE and self._remembered < _MOST_IN_ALL
