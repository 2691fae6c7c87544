"""Matrix products on prepacked weights, which stay narrow in memory.

Weights are cut into panels of TILE_COLUMNS outputs, each contiguous in the order in which a tile reads it.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from branchwise.kernels.cpu.amx import PREFETCHES, SIDE, amx_tile
from branchwise.kernels.cpu.arrays import Array
from branchwise.kernels.cpu.integer_tiles import INTEGER_ROWS, STEP, integer_tile, rotate_block
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import LANES, maximum
from branchwise.kernels.cpu.tasks import share, take
from branchwise.kernels.cpu.tiles import TILE_COLUMNS, TILE_ROWS, wide_tile
from branchwise.kernels.int8 import BLOCK, LARGEST_ACTIVATION, TINY

Integers = tuple[Array, Array, Array, bool]  # panels, each output's scale, what cancels the zero point, and AMX

ZERO_POINT = LARGEST_ACTIVATION + 1  # is added to the activations, to make them unsigned

_LINE = 64  # bytes in a cache line
_NEARBY = 1024  # elements ahead, at which a lone tile prefetches
_ROW_BLOCK = 96  # activations that stay in L2 while every panel passes over them


class Packed(NamedTuple):
    """Panels are [panels, depth, TILE_COLUMNS]. There are those of one kind."""

    floats: Array | None
    integers: Integers | None
    bias: Array | None
    width: int


@kernel()
def product(x: Array, weight: Packed, threads: int) -> Array:
    return _product(x, weight.floats, weight.integers, weight.bias, weight.width, threads)


@kernel()
def _product(
    x: Array, floats: Array | None, integers: Integers | None, bias: Array | None, width: int, threads: int
) -> Array:
    """Numba leaves out the branch for an argument that is None, but not for a field."""
    out = np.empty((len(x), -(-width // TILE_COLUMNS) * TILE_COLUMNS), np.float32)
    if floats is not None:
        _matmul(x, floats, out, threads)
    if integers is not None:
        _integer_matmul(x, *integers, out, threads)
    if out.shape[1] > width:
        out = out[:, :width].copy()
    if bias is not None:
        for row in range(len(out)):
            for i in range(width):
                out[row, i] += bias[i]
    return out


@kernel(parallel=True)
def _matmul(x: Array, panels: Array, out: Array, threads: int) -> None:
    tasks = share(-(-len(x) // _ROW_BLOCK) * len(panels), threads)
    for thread in prange(threads):
        _multiply_panels(x, panels, out, tasks, np.int64(thread))


@kernel()
def _multiply_panels(x: Array, panels: Array, out: Array, tasks: Array, thread: np.int64) -> None:
    (count, depth, stride), width = panels.shape, out.shape[1]
    while True:
        task = take(tasks, thread)
        if task < 0:
            break
        first, panel = task // count * _ROW_BLOCK, task % count
        here, block = panel * depth * stride, min(_ROW_BLOCK, len(x) - first)
        tiles = -(-block // TILE_ROWS)
        for tile in range(tiles):
            row, rows, ahead, pace = _tile(first, block, tile, tiles, depth * stride, depth)
            c, a = (out, row * width + panel * TILE_COLUMNS, width), (x, row * depth, depth)
            wide_tile(c, a, (panels, here, stride), (panels, here + ahead, pace), rows, depth, False)


@kernel(parallel=True)
def _integer_matmul(
    x: Array, panels: Array, scales: Array, corrections: Array, amx: bool, out: Array, threads: int
) -> None:
    rows, amx = len(x), amx and len(x) > SIDE  # fewer rows are bound by memory
    width, steps = 4 * panels.shape[1], np.empty(rows, np.float32)
    # AMX reads whole tiles, whose spare rows' sums are not used. An odd pitch spreads a tile over the cache's sets.
    rounded = _aligned(-(-rows // SIDE) * SIDE, width | _LINE) if amx else _aligned(rows, width)
    if rows <= TILE_ROWS:  # too few to pay for waking the threads
        _round_rows(x, rounded, width, steps, np.int64(0), np.int64(rows))
    else:
        for part in prange(threads):
            first, end = rows * np.int64(part) // threads, rows * (np.int64(part) + 1) // threads
            _round_rows(x, rounded, width, steps, first, end)
    words = rounded.view(np.int32)
    tasks = share(-(-len(x) // _ROW_BLOCK) * len(panels), threads)
    for thread in prange(threads):
        if amx:
            _multiply_on_amx(words, steps, panels, scales, corrections, out, tasks, np.int64(thread))
        else:
            _multiply_integer_panels(words, steps, panels, scales, corrections, out, tasks, np.int64(thread))


@kernel()
def _multiply_integer_panels(
    x: Array, steps: Array, panels: Array, scales: Array, corrections: Array, out: Array, tasks: Array, thread: np.int64
) -> None:
    (count, depth, stride), width = panels.shape, out.shape[1]
    while True:
        task = take(tasks, thread)
        if task < 0:
            break
        first, panel = task // count * _ROW_BLOCK, task % count
        here, block, column = panel * depth * stride, min(_ROW_BLOCK, len(x) - first), panel * TILE_COLUMNS
        tiles, turns = -(-block // INTEGER_ROWS), depth // STEP
        for tile in range(tiles):
            row, rows, ahead, pace = _tile(first, block, tile, tiles, depth * stride, depth * stride // LANES)
            c, a, b = (out, row * width + column, width), (x, row * depth, depth), (panels, here, stride)
            bias, left, right = (corrections, column, 0), (steps, row, 1), (scales, column, 0)
            integer_tile(c, a, b, (panels, here + ahead, pace), bias, left, right, rows, turns)


@kernel()
def _multiply_on_amx(
    x: Array, steps: Array, panels: Array, scales: Array, corrections: Array, out: Array, tasks: Array, thread: np.int64
) -> None:
    """The register tile scales the sums, over no depth, so that a row's result is the same on either path."""
    (count, depth, stride), width = panels.shape, out.shape[1]
    sums, across, pitch = _aligned(_ROW_BLOCK, 4 * stride).view(np.int32), stride // SIDE, x.shape[1]
    while True:
        task = take(tasks, thread)
        if task < 0:
            break
        first, panel = task // count * _ROW_BLOCK, task % count
        here, block, column = panel * depth * stride, min(_ROW_BLOCK, len(out) - first), panel * TILE_COLUMNS
        tiles, turns = -(-block // SIDE) * across, depth // LANES
        pace = min(LANES, -(-depth * stride // (tiles * turns * PREFETCHES)))  # at most a cache line
        for tile in range(tiles):
            row, part = tile // across * SIDE, tile % across * SIDE
            c, a, b = (
                (sums, row * stride + part, stride),
                (x, (first + row) * pitch, pitch),
                (panels, here + part, stride),
            )
            upcoming = (panels, here + depth * stride + tile * turns * PREFETCHES * pace, pace)
            amx_tile(c, a, b, upcoming, (corrections, column + part, 0), turns)
        for row in range(0, block, INTEGER_ROWS):
            target, none = (out, (first + row) * width + column, width), (panels, 0, 0)
            bias, left, right = (sums, row * stride, stride), (steps, first + row, 1), (scales, column, 0)
            integer_tile(target, none, none, none, bias, left, right, min(INTEGER_ROWS, block - row), 0)


@kernel()
def _aligned(rows: int, width: int) -> Array:
    """Bytes that begin at a cache line."""
    memory = np.empty(rows * width + _LINE, np.uint8)
    start = -np.int64(memory.ctypes.data) % _LINE
    return memory[start : start + rows * width].reshape(rows, width)


@kernel()
def _tile(first: int, block: int, tile: int, tiles: int, panel: int, prefetches: int) -> tuple[int, int, int, int]:
    """The first row and the height of a tile in a block of rows, and the offset and stride of what it prefetches.

    Each tile prefetches its share of the next panel, so that reading memory overlaps the arithmetic. A lone tile
    is bound by memory, and a whole panel ahead it would fetch one that is another thread's.
    """
    pace = -(-panel // (prefetches * tiles))
    low, high = block * tile // tiles, block * (tile + 1) // tiles
    return first + low, high - low, panel + tile * pace * prefetches if tiles > 1 else _NEARBY, pace


@kernel()
def _round_rows(x: Array, rounded: Array, padded: int, steps: Array, first: np.int64, end: np.int64) -> None:
    """Rotates rows and puts them into bytes, with the size of each one's step, as `kernels.int8` does."""
    width, rotated = x.shape[1], np.empty(padded, np.float32)
    for row in range(first, end):
        for i in range(width):
            rotated[i] = x[row, i]
        rotated[width:] = 0
        for block in range(0, len(rotated), BLOCK):
            rotate_block(rotated, block)
        peak, total = np.float32(0), np.float32(0)
        for i in range(len(rotated)):
            peak = maximum(peak, abs(rotated[i]))
            total += abs(rotated[i])
        step = max(np.float64(peak) / LARGEST_ACTIVATION, np.float64(TINY))
        steps[row] = step if np.isfinite(total) else np.nan  # integers would hide it
        inverse = np.float32(1 / step)
        for i in range(len(rotated)):
            rounded[row, i] = np.int32(np.rint(rotated[i] * inverse)) + np.int32(ZERO_POINT)
