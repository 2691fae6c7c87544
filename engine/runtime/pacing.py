"""Keeps a long prefill from slowing the short requests beside it, in a process that serves.

A pass that is full of prompt tokens takes many times as long as a decode step. Were one in every tick, a short search
would pay for it at every token. So while others want the model, each such pass is followed by as long without one.

A search also waits for the pass in progress each time it comes back from another process, such as its verifier's. So
the passes stay small for a while after a short request.
"""

import time
from collections.abc import Callable, Sequence

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Request

_SPLIT = 4  # small passes to a full one. With 8, a CPU's prefill takes a fifth longer
# Counts of long passes after a short request:
_RESTED = 2  # that are held back until the previous one's rest is over
_SMALL = 32  # that are small


class Pacer:
    """The runtimes of one event loop share one, since a pass of any of them blocks them all."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._resumes = 0.0
        self._long_passes = _SMALL  # since the last short request

    def admit(self, cache: TreeCache, requests: Sequence[Request], rows: int) -> tuple[Sequence[Request], int]:
        """Returns the requests that may be scheduled now, and their rows. One that lacks pages keeps its claim."""
        small, short = -(-rows // _SPLIT), []
        for request in requests:
            request.paced = request.branch.pending > (small if request.paced else rows)
            if not (request.paced and cache.fits(request.branch, request.branch.pending)):
                short.append(request)
        if short:
            self._long_passes = 0
        self._began = self._clock()
        if len(short) == len(requests) or (self._long_passes < _RESTED and self._began < self._resumes):
            return short, rows
        return requests, min(rows, small + len(short)) if self._long_passes < _SMALL else rows

    def ran_long_pass(self) -> float:
        """Returns the seconds that it took."""
        now = self._clock()
        self._resumes = 2 * now - self._began
        self._long_passes += 1
        return now - self._began
