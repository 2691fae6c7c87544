"""How many threads the kernels use.

A pass has hundreds of barriers. When a thread loses its core to another process, the rest spin at the next one for a
whole time slice, so one thread too many costs far more than one too few.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numba
import torch  # before any kernel runs, so that Numba binds to torch's OpenMP runtime and the two share one pool

_WINDOW_SECONDS = 0.2  # over which other processes' load is averaged. Linux counts it in hundredths


class FreeCores:
    """Counts the cores that this process may run on, less those that other processes keep busy."""

    def __init__(self) -> None:
        self._since, self._busy, self._count = time.monotonic(), _others_seconds(), len(os.sched_getaffinity(0))

    def __call__(self) -> int:
        if (elapsed := time.monotonic() - self._since) > _WINDOW_SECONDS:
            before, self._busy, self._since = self._busy, _others_seconds(), self._since + elapsed
            self._count = max(1, round(len(os.sched_getaffinity(0)) - (self._busy - before) / elapsed))
        return self._count


def _others_seconds() -> float:
    """Other processes' time on our cores. Those at a low priority give way, and are left out."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(row[1]) + int(row[3]) for row in rows if row[0] in ours)  # user and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


_free_cores = FreeCores() if sys.platform == "linux" else None


@contextmanager
def share_cores() -> Iterator[None]:
    wanted = torch.get_num_threads()
    if _free_cores is None or (free := _free_cores()) >= wanted:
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
