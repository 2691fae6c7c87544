"""Rounds the rows that enter a product. They are kept as 32-bit words, typed as fp32 whatever they hold."""

import numpy as np
from numba import prange

from branchwise.kernels.cpu.amx import SIDE
from branchwise.kernels.cpu.arrays import Array, aligned_rows
from branchwise.kernels.cpu.dot_tiles import rotate_block
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import LANES, maximum, narrow
from branchwise.kernels.cpu.tiles import TILE_ROWS
from branchwise.kernels.int8 import BLOCK, LARGEST_ACTIVATION, TINY

FP32, BF16, INT8 = 1, 2, 4  # the kinds of arithmetic, by the inputs that a word holds
ZERO_POINT = LARGEST_ACTIVATION + 1  # is added to 8-bit activations, to make them unsigned


@kernel(parallel=True)
def round_rows(x: Array, arithmetic: int, depth: int, threads: int) -> tuple[Array, Array]:
    """Returns rows of at least `depth` words and, in 8 bits, the size of each row's step."""
    rows, steps = len(x), np.empty(len(x), np.float32)
    if arithmetic == FP32:
        return x, steps
    words = operand_rows(rows, depth | LANES)  # an odd number of cache lines spreads a tile over the cache's sets
    if rows <= TILE_ROWS:  # too few to pay for waking the threads
        _round(x, arithmetic, depth, words, steps, np.int64(0), np.int64(rows))
    else:
        for part in prange(threads):
            first, end = rows * np.int64(part) // threads, rows * (np.int64(part) + 1) // threads
            _round(x, arithmetic, depth, words, steps, first, end)
    return words, steps


@kernel()
def operand_rows(rows: int, width: int) -> Array:
    """Allocates words, with room after them for AMX to read a whole tile."""
    return aligned_rows(rows + SIDE, width)[:rows]


@kernel()
def _round(x: Array, arithmetic: int, depth: int, words: Array, steps: Array, first: np.int64, end: np.int64) -> None:
    padded = np.zeros(depth * arithmetic, np.float32)
    for row in range(first, end):
        for i in range(x.shape[1]):
            padded[i] = x[row, i]
        if arithmetic == INT8:
            padded[x.shape[1] :] = 0
            steps[row] = _to_integers(padded, words[row].view(np.uint8))
        else:
            halves = words[row].view(np.uint16)
            for i in range(len(padded)):
                halves[i] = narrow(padded[i], halves)


@kernel()
def _to_integers(row: Array, out: Array) -> float:
    """Rotates a row in place and rounds it as `kernels.int8` does. Returns the size of its step."""
    for block in range(0, len(row), BLOCK):
        rotate_block(row, block)
    peak, total = np.float32(0), np.float32(0)
    for i in range(len(row)):
        peak = maximum(peak, abs(row[i]))
        total += abs(row[i])
    step = max(np.float64(peak) / LARGEST_ACTIVATION, np.float64(TINY))
    inverse = np.float32(1 / step)
    for i in range(len(row)):
        out[i] = np.int32(np.rint(row[i] * inverse)) + np.int32(ZERO_POINT)
    return step if np.isfinite(total) else np.nan  # integers would hide it
