"""Shares tasks among threads. Each starts on a range of its own, and then helps the others.

A fixed split would wait for the slowest core, and cores differ on a shared machine or one with efficiency cores.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from branchwise.kernels.cpu.arrays import Array
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import I64

_SPACING = 16  # int64s between two threads' ranges, which keeps them in different cache lines


def _increment(_: Any, array: Any, index: Any) -> Any:
    """Adds 1 atomically, and returns the value before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), I64(1), "monotonic")

    return types.int64(array, types.int64), emit


increment = intrinsic(_increment)


@kernel()
def share(tasks: int, threads: int) -> Array:
    """The next task and the end of each thread's range."""
    ranges = np.empty((threads, _SPACING), np.int64)
    for thread in range(threads):
        ranges[thread, 0], ranges[thread, 1] = tasks * thread // threads, tasks * (thread + 1) // threads
    return ranges


@kernel()
def take(ranges: Array, thread: np.int64) -> int:
    """A task that no other call gets, or -1 if none is left."""
    for turn in range(thread, thread + len(ranges)):
        owner = turn if turn < len(ranges) else turn - len(ranges)
        task: int = increment(ranges, owner * _SPACING)
        if task < ranges[owner, 1]:
            return task
    return -1
