"""Lets a tree skip the pass for a token that it has sampled before, after the same prefix."""

from collections.abc import Callable, Sequence

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Account, Job, Known, State

# In tokens, whose states lie outside the pool. A tree's earliest are the most repeated.
_MOST_IN_A_TREE = 4096
_MOST_IN_ALL = 65536


class Recall:
    """Serves the accounts whose `known` is not None."""

    def __init__(self, cache: TreeCache) -> None:
        self._cache, self._remembered = cache, 0

    def look_up(self, job: Job, size: int) -> Known | None:
        """The tokens that have followed the job's first `size`. None if there are none, and no more can be kept."""
        branch, known = job.branch, job.account.known
        assert known is not None
        column = min(branch.length, size - 1) // self._cache.page_size
        prefix = self._cache.digests(branch, column, size)[-1]
        return known.setdefault(prefix, {}) if self._has_room(job.account) else known.get(prefix)

    def resume(self, job: Job) -> bool:
        """Gives the job its last token's state, if that is known. KV that is gone waits until it is needed."""
        branch = job.branch
        if job.known is None or (token := branch.own[-1]) not in job.known:
            return False
        job.state, holder = job.known[token]
        if holder.length >= branch.size:
            reached = branch.reached
            self._cache.follow(branch, holder)
            job.account.cached += branch.reached - reached
        else:
            job.known[token] = job.state, branch
        job.observe_from = branch.size
        return True

    def remember(self, jobs: Sequence[Job], keep: Callable[[Sequence[State]], Sequence[State]]) -> None:
        """Keeps the states of these jobs' last tokens."""
        for job, state in zip(jobs, keep([job.state for job in jobs]), strict=True):
            self.add(job, job.branch.own[-1], state)

    def add(self, job: Job, token: int, state: State) -> None:
        """Keeps the state of a token that followed the prefix which was last looked up."""
        if job.known is not None and token not in job.known and self._has_room(job.account):
            job.known[token] = state, job.branch
            job.account.remembered += 1
            self._remembered += 1

    def forget(self, account: Account) -> None:
        self._remembered -= account.remembered
        account.known, account.remembered = None, 0

    def _has_room(self, account: Account) -> bool:
        return account.remembered < _MOST_IN_A_TREE and self._remembered < _MOST_IN_ALL
