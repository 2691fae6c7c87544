"""Lets a tree skip the pass for a token that it has sampled before, after the same prefix."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import CachedState, Request, State, TreeUsage

Key = TypeVar("Key", bound=Hashable)

# Limits in tokens, since states are stored outside the pool. A tree keeps its earliest, which repeat the most.
_MOST_IN_A_TREE = 4096
_MOST_IN_ALL = 65536


@dataclass
class _Tries:
    """One tree's states: a trie of tokens for each prefix that it has decoded from."""

    roots: dict[bytes, CachedState] = field(default_factory=dict)  # by prefix hash
    size: int = 0


class StateCache:
    """Keeps the hidden states of the trees that it is told to `remember`. A request walks a trie as it samples."""

    def __init__(self, cache: TreeCache, keep: Callable[[State], State]) -> None:
        self._cache, self._keep = cache, keep
        self._trees: dict[TreeUsage, _Tries] = {}
        self._size = 0

    def remember(self, usage: TreeUsage) -> None:
        self._trees.setdefault(usage, _Tries())

    def forget(self, usage: TreeUsage) -> None:
        self._size -= self._trees.pop(usage, _Tries()).size

    def attach(self, request: Request) -> None:
        """Puts a new request at the root of its prefix's trie."""
        if tries := self._trees.get(request.usage):
            branch = request.branch
            column = min(branch.length, branch.size - 1) // self._cache.page_size
            self._enter(request, tries.roots, self._cache.digests(branch, column, branch.size)[-1])

    def advance(self, request: Request, state: State, token: int) -> None:
        """Keeps the state that the request has sampled `token` from, and moves on to that token."""
        assert request.cached_state
        self.store(request, state)
        self._enter(request, request.cached_state.successors, token)

    def store(self, request: Request, state: State) -> None:
        """Keeps the state after the request's confirmed tokens."""
        if (cached := request.cached_state) and cached.holder is None:
            cached.state, cached.holder = self._keep(state), request.branch

    def resume(self, request: Request) -> None:
        """Gives the request its last token's state, if cached. Evicted KV is recomputed only when it is needed."""
        branch, cached = request.branch, request.cached_state
        if cached is None or cached.holder is None:
            return
        request.state, request.observed = cached.state, branch.size
        if cached.holder.length >= branch.size:
            reached = branch.reached
            self._cache.follow(branch, cached.holder)
            request.usage.cached += branch.reached - reached
        else:
            cached.holder = branch

    def _enter(self, request: Request, entries: dict[Key, CachedState], key: Key) -> None:
        tries = self._trees.get(request.usage)
        if key not in entries and tries and tries.size < _MOST_IN_A_TREE and self._size < _MOST_IN_ALL:
            entries[key] = CachedState()
            tries.size, self._size = tries.size + 1, self._size + 1
        request.cached_state = entries.get(key)
