"""Matrix products on prepacked weights, which stay narrow in memory.

Weights are cut into panels of TILE_COLUMNS outputs, each contiguous in the order in which a tile reads it. A task is
one panel and one block of rows. A block is (first row, rows, first output): the last is 0 unless the weight stacks
experts, where it says whose rows these are.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from branchwise.kernels.cpu.amx import PREFETCHES, SIDE, amx_tile
from branchwise.kernels.cpu.arrays import Array, aligned_rows
from branchwise.kernels.cpu.dot_tiles import INTEGER_ROWS, STEP, panel_tile
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.rounding import FP32, INT8, round_rows
from branchwise.kernels.cpu.simd import LANES
from branchwise.kernels.cpu.tasks import share, take
from branchwise.kernels.cpu.tiles import TILE_COLUMNS, TILE_ROWS

ROW_BLOCK = 96  # activations that stay in L2 while every panel passes over them

# A panel is multiplied in parts of about this depth, so that one part and the next stay in L2. A few tiles are bound by
# memory, and do better with parts that stay in L1.
_DEEP, _SHALLOW, _FEW_TILES = 49152 // TILE_COLUMNS, 6144 // TILE_COLUMNS, 4
_NEARBY = 1024  # elements ahead, at which a lone tile prefetches


class Packed(NamedTuple):
    """An array that does not apply is empty, so that only the panels' type makes Numba compile again."""

    panels: Array  # [panels, depth, TILE_COLUMNS]
    scales: Array  # of each output, in 8 bits
    corrections: Array  # cancel the activations' zero point, in 8 bits
    bias: Array
    width: int
    arithmetic: int  # FP32, BF16 or INT8
    amx: bool


@kernel()
def product(x: Array, weight: Packed, threads: int) -> Array:
    blocks = np.zeros((-(-len(x) // ROW_BLOCK), 3), np.int64)
    for block in range(len(blocks)):
        blocks[block, 0], blocks[block, 1] = block * ROW_BLOCK, min(ROW_BLOCK, len(x) - block * ROW_BLOCK)
    words, steps = round_rows(x, weight.arithmetic, weight.panels.shape[1], threads)
    return multiply(words, steps, weight, blocks, weight.width, threads)


@kernel()
def multiply(x: Array, steps: Array, weight: Packed, blocks: Array, width: int, threads: int) -> Array:
    """Computes `width` outputs for each row that `round_rows` made."""
    straddles = width < weight.width and width % TILE_COLUMNS > 0  # an expert may begin inside a panel
    padded = aligned_rows(len(x), (-(-width // TILE_COLUMNS) + straddles) * TILE_COLUMNS)
    _multiply(x, steps, weight, blocks, padded, threads)
    if padded.shape[1] == width and not len(weight.bias):
        return padded
    out = np.empty((len(x), width), np.float32)
    for block in range(len(blocks)):
        first, output = blocks[block, 0], blocks[block, 2]
        bias = weight.bias[output:]
        for row in range(first, first + blocks[block, 1]):
            sums = padded[row, output % TILE_COLUMNS :]
            for i in range(width):
                out[row, i] = sums[i] + bias[i] if len(bias) else sums[i]
    return out


@kernel(parallel=True)
def _multiply(x: Array, steps: Array, weight: Packed, blocks: Array, out: Array, threads: int) -> None:
    panels, scales, corrections, _, _, arithmetic, amx = weight
    tasks = share(len(blocks) * (out.shape[1] // TILE_COLUMNS), threads)
    for thread in prange(threads):
        _run_tasks(x, steps, panels, scales, corrections, arithmetic, amx, blocks, out, tasks, np.int64(thread))


@kernel()
def _run_tasks(
    x: Array,
    steps: Array,
    panels: Array,
    scales: Array,
    corrections: Array,
    arithmetic: int,
    amx: bool,
    blocks: Array,
    out: Array,
    tasks: Array,
    thread: np.int64,
) -> None:
    depth, pitch, width = panels.shape[1], x.shape[1], out.shape[1]
    height = INTEGER_ROWS if arithmetic == INT8 else TILE_ROWS
    prefetches = 1 if arithmetic == FP32 else TILE_COLUMNS // LANES  # for each step of depth
    shallow, deep = _even_part(depth, _SHALLOW), _even_part(depth, _DEEP)
    sums = aligned_rows(ROW_BLOCK, TILE_COLUMNS) if amx else out
    while True:
        task = take(tasks, thread)
        if task < 0:
            break
        block, across = divmod(task, width // TILE_COLUMNS)
        first, count, panel = blocks[block, 0], blocks[block, 1], blocks[block, 2] // TILE_COLUMNS + across
        if panel >= len(panels):
            continue
        column, tiles = across * TILE_COLUMNS, -(-count // height)
        summed = amx and count > SIDE  # fewer rows are bound by memory
        if summed:  # the register tiles then add nothing, and only scale the sums
            _sum_on_amx(x, first, count, panels, panel, sums)
            for row in range(count):
                for i in range(TILE_COLUMNS):
                    out[first + row, column + i] = sums[row, i]
        part = depth if summed else shallow if 1 < tiles <= _FEW_TILES else deep
        (rows, taller), pace = divmod(count, tiles), -(-TILE_COLUMNS // (prefetches * tiles))
        for start in range(0, depth, part):
            size, here, end = 0 if summed else min(part, depth - start), (panel * depth + start) * TILE_COLUMNS, first
            for tile in range(tiles):
                row, end = end, end + rows + (tile < taller)
                # Each tile prefetches its share of what follows, so that reading memory overlaps the arithmetic. A lone
                # tile is bound by memory, and so far ahead it would fetch a panel that is another thread's.
                ahead = size * (TILE_COLUMNS + tile * pace * prefetches) if tiles > 1 else _NEARBY
                c, a = (out, row * width + column, width), (x, row * pitch + start, pitch)
                b, upcoming = (panels, here, TILE_COLUMNS), (panels, here + ahead, pace)
                scaling = (corrections, panel * TILE_COLUMNS, 0), (scales, panel * TILE_COLUMNS, 0), (steps, row, 1)
                panel_tile(c, a, b, upcoming, end - row, size, summed or start > 0, start + part >= depth, scaling)


@kernel()
def _even_part(depth: int, most: int) -> int:
    parts = -(-depth // most)
    return -(-depth // (parts * STEP)) * STEP


@kernel()
def _sum_on_amx(x: Array, first: int, count: int, panels: Array, panel: int, sums: Array) -> None:
    """Reads whole tiles of rows. The sums of those past `count` are not used."""
    (_, depth, stride), pitch = panels.shape, x.shape[1]
    here, across = panel * depth * stride, stride // SIDE
    tiles, turns = -(-count // SIDE) * across, depth // LANES
    pace = min(LANES, -(-depth * stride // (tiles * turns * PREFETCHES)))  # at most a cache line
    for tile in range(tiles):
        row, part = tile // across * SIDE, tile % across * SIDE
        c, a, b = (sums, row * stride + part, stride), (x, (first + row) * pitch, pitch), (panels, here + part, stride)
        amx_tile(c, a, b, (panels, here + depth * stride + tile * turns * PREFETCHES * pace, pace), turns)
