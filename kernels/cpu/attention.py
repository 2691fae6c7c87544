"""Tree attention that reads pages where they lie.

A task is one KV head and a block of adjacent rows. It walks the page tables column by column, and multiplies each page
with all the rows that share it at once. The block's scores fit in cache, so the softmax is exact and needs no merging.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from branchwise.kernels import reference
from branchwise.kernels.cpu.jit import Array, kernel
from branchwise.kernels.cpu.simd import LANES, TILE_COLUMNS, TILE_ROWS, exp, maximum, narrow_tile, wide_tile
from branchwise.kernels.plan import AttentionPlan

_BLOCK_ROWS = 16


def attend(queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    _, _, page_size, head_dim = values.shape
    if page_size % LANES or head_dim % LANES:
        return reference.attend(queries, keys, values, plan)
    out = torch.empty(queries.shape)
    tensors = (queries, keys, values, plan.tables, plan.branches, plan.positions, out)
    _attend(*(tensor.numpy() for tensor in tensors))
    return out


@kernel(parallel=True)
def _attend(
    queries: Array, keys: Array, values: Array, tables: Array, branches: Array, positions: Array, out: Array
) -> None:
    rows, kv_heads = len(queries), keys.shape[1]
    blocks = -(-rows // _BLOCK_ROWS)
    for task in prange(kv_heads * blocks):
        head, block = divmod(np.int64(task), blocks)
        low, high = rows * block // blocks, rows * (block + 1) // blocks
        visits = _visits(tables, branches[low:high], positions[low:high], keys.shape[3])
        _attend_block(queries[low:high], keys, values, head, visits, positions[low:high], out[low:high])


@kernel()
def _visits(tables: Array, branches: Array, positions: Array, page_size: int) -> Array:
    """(page, its first position, first row, end row) for each run of rows that read one page, in position order."""
    columns = positions.max() // page_size + 1
    visits = np.empty((columns * len(positions), 4), np.int64)
    count = 0
    for column in range(columns):
        previous = -1
        for row in range(len(positions)):
            page = tables[branches[row], column] if column * page_size <= positions[row] else -1
            if page >= 0:
                if page != previous:
                    visits[count, 0], visits[count, 1], visits[count, 2] = page, column * page_size, row
                    count += 1
                visits[count - 1, 3] = row + 1
            previous = page
    return visits[:count]


@kernel()
def _attend_block(
    queries: Array, keys: Array, values: Array, head: np.int64, visits: Array, positions: Array, out: Array
) -> None:
    rows, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = values.shape
    group = heads // kv_heads
    # One line for each query head of each row. The extra vector keeps lines from falling into one cache set.
    span = visits[-1, 1] + page_size + LANES
    scores = np.empty((rows * group, span), np.float32)
    lines = np.empty((rows * group, head_dim), np.float32)
    scale = np.float32(head_dim**-0.5)
    for line in range(rows * group):
        row, query_head = line // group, head * group + line % group
        for i in range(head_dim):
            lines[line, i] = queries[row, query_head, i] * scale

    for visit in range(len(visits)):
        here, ahead = _page_offsets(keys, head, visits, visit)
        start, end = visits[visit, 1], visits[visit, 3] * group
        for line in range(visits[visit, 2] * group, end, TILE_ROWS):
            for at in range(0, page_size, LANES):
                target, left = (scores, line * span + start + at, span), (lines, line * head_dim, head_dim)
                right, upcoming = (keys, here + at, page_size), (keys, ahead + at, page_size)
                narrow_tile(target, left, right, upcoming, min(TILE_ROWS, end - line), head_dim, False)

    masses = np.empty(rows * group, np.float32)
    for line in range(rows * group):
        masses[line] = _exponentiate(scores[line], positions[line // group] + 1, page_size)

    step = LANES if head_dim % TILE_COLUMNS else TILE_COLUMNS
    for visit in range(len(visits)):
        here, ahead = _page_offsets(values, head, visits, visit)
        start, end = visits[visit, 1], visits[visit, 3] * group
        for line in range(visits[visit, 2] * group, end, TILE_ROWS):
            for at in range(0, head_dim, step):
                target, left = (lines, line * head_dim + at, head_dim), (scores, line * span + start, span)
                right, upcoming = (values, here + at, head_dim), (values, ahead + at, head_dim)
                if step == LANES:
                    narrow_tile(target, left, right, upcoming, min(TILE_ROWS, end - line), page_size, start > 0)
                else:
                    wide_tile(target, left, right, upcoming, min(TILE_ROWS, end - line), page_size, start > 0)

    for line in range(rows * group):
        row, query_head = line // group, head * group + line % group
        for i in range(head_dim):
            out[row, query_head, i] = lines[line, i] / masses[line]


@kernel()
def _page_offsets(pool: Array, head: np.int64, visits: Array, visit: int) -> tuple[int, int]:
    """Where `head` starts in this visit's page, and in a later one that is worth prefetching."""
    size, kv_heads = pool.shape[2] * pool.shape[3], pool.shape[1]
    ahead = min(visit + 2, len(visits) - 1)
    return (visits[visit, 0] * kv_heads + head) * size, (visits[ahead, 0] * kv_heads + head) * size


@kernel()
def _exponentiate(scores: Array, length: int, page_size: int) -> np.float32:
    """Turns the first `length` scores into softmax numerators, zeroes the rest of their page, and returns the sum."""
    padded = -(-length // page_size) * page_size
    scores[length:padded] = -np.inf
    peak = np.float32(-np.inf)
    for i in range(padded):
        peak = maximum(peak, scores[i])
    for i in range(padded):
        scores[i] = exp(scores[i] - peak)
    scores[length:padded] = 0
    mass = np.float32(0)
    for i in range(padded):
        mass += scores[i]
    return mass
