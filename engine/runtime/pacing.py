"""Keeps a long prefill from slowing the short requests beside it, in a process that serves.

A pass that is full of prompt tokens takes many times as long as a decode step. Were one in every tick, a short search
would pay for it at every token. So while others want the model, each such pass is followed by as long without one.
"""

import time
from collections.abc import Callable, Sequence

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Request


class Pacer:
    """The runtimes of one event loop share one, since a pass of any of them blocks them all."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._resumes = 0.0
        self._wanted = False  # by a short request, since the last long pass

    def admit(self, cache: TreeCache, requests: Sequence[Request], rows: int) -> Sequence[Request]:
        """Returns the requests that may be scheduled now. One that lacks pages keeps its claim to them."""
        short = [
            request
            for request in requests
            if request.branch.pending <= rows or not cache.fits(request.branch, request.branch.pending)
        ]
        self._wanted |= bool(short)
        self._began = self._clock()
        return short if self._wanted and self._began < self._resumes else requests

    def ran_long_pass(self) -> float:
        """Returns the seconds that it took."""
        now = self._clock()
        self._resumes, self._wanted = 2 * now - self._began, False
        return now - self._began
