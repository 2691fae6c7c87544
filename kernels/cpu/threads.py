"""How many threads the kernels use.

A pass has hundreds of barriers. When a thread loses its core to another process, the rest spin at the next one for a
whole time slice, so one thread too many costs far more than one too few.
"""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numba
import torch  # before any kernel runs, so that Numba binds to torch's OpenMP runtime and the two share one pool

_WINDOW_SECONDS = 0.2  # over which other processes' load is averaged. Linux counts it in hundredths


class _Load:
    """The cores that other processes kept busy while this one last worked."""

    def __init__(self) -> None:
        self._cores, self._worked, self._since, self._seconds = 0.0, -math.inf, 0.0, 0.0

    @contextmanager
    def working(self) -> Iterator[float]:
        now = time.monotonic()
        if now - self._worked > _WINDOW_SECONDS:  # what ran during a pause may well have ended
            self._cores, self._since, self._seconds = 0.0, now, _others_seconds()
        elif now - self._since > _WINDOW_SECONDS:
            before, self._seconds = self._seconds, _others_seconds()
            self._cores, self._since = (self._seconds - before) / (now - self._since), now
        yield self._cores
        self._worked = time.monotonic()


def _others_seconds() -> float:
    """Other processes' time on our cores. Those at a low priority give way, and are left out."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(row[1]) + int(row[3]) for row in rows if row[0] in ours)  # user and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


_load = _Load()


@contextmanager
def share_cores() -> Iterator[None]:
    wanted = torch.get_num_threads()
    with _load.working() if sys.platform == "linux" and wanted > 1 else nullcontext(0) as busy:
        if not round(busy) or (free := max(1, len(os.sched_getaffinity(0)) - round(busy))) >= wanted:
            yield
            return
        torch.set_num_threads(free)
        follow_torch_threads()
        try:
            yield
        finally:
            torch.set_num_threads(wanted)


def follow_torch_threads() -> None:
    """Makes `torch.set_num_threads` govern these kernels too. Numba keeps a count for each calling thread."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if (numba.get_num_threads(), torch.get_num_threads()) != (threads, threads):
        numba.set_num_threads(threads)
        torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
