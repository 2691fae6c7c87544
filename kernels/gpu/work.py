"""Cuts a pass's attention into tasks, once for all layers. It runs on the device, so a CUDA graph can hold it.

Adjacent rows form tiles. A row leads the pages that it does not share with the row before it in its tile, and reads
them for all the later rows that have them too. Long runs are split, so that a small batch still fills the GPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels.gpu import OPTIONS
from branchwise.kernels.plan import AttentionPlan

PROGRAMS = 512  # splitting aims at this many: a few for each multiprocessor of a large GPU
FIELDS = tl.constexpr(3)  # of a task: its leading row, its first column and its end column
_SHORTEST_SPLIT = 128  # tokens. A multiple of the attention kernel's step, and of every page size that it takes
_BLOCK_ROWS = 1024
_BLOCK_CELLS = 2048  # of the page tables, compared at a time
_ALL = tl.constexpr(2**30)


class Work(NamedTuple):
    tasks: Tensor  # [an upper bound, FIELDS], in the order of their rows
    first_tasks: Tensor  # [rows + 1]: where each row's tasks begin, and then their number
    shared: Tensor  # [rows, tile_rows]: how many columns a row has in common with itself and each row after it


def divide(plan: AttentionPlan, tile_rows: int, kv_heads: int, page_size: int) -> Work:
    """Splitting adds at most `PROGRAMS / kv_heads` tasks, so scratch memory does not grow with the context."""
    rows, splits = len(plan.positions), triton.cdiv(PROGRAMS, kv_heads)
    tiles, block = triton.cdiv(rows, tile_rows), triton.next_power_of_2(tile_rows)
    starts, first_tasks, shared, tasks = (
        plan.positions.new_empty(shape, dtype=torch.int32)
        for shape in (rows, rows + 1, (rows, tile_rows), (min(rows, plan.runs + tiles) + splits, FIELDS.value))
    )
    _compare_tables[tiles,](
        *(plan.tables, plan.branches, plan.positions, starts, shared, rows, plan.tables.shape[1]),
        *(page_size, tile_rows, block, _BLOCK_CELLS // block),
        **OPTIONS,
    )
    _list_tasks[1,](
        *(starts, shared, tasks, first_tasks, rows, splits, _SHORTEST_SPLIT // page_size, tile_rows, _BLOCK_ROWS),
        **OPTIONS,
    )
    return Work(tasks, first_tasks, shared)


@triton.jit
def _least(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit(do_not_specialize=["row_count", "table_width"])
def _compare_tables(
    tables: tl.tensor,
    branches: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    shared: tl.tensor,
    row_count: tl.int32,
    table_width: tl.int32,
    PAGE_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    places = tl.arange(0, BLOCK_ROWS)
    rows = tl.program_id(0) * TILE_ROWS + places
    live = (places < TILE_ROWS) & (rows < row_count)
    branch = tl.load(branches + rows, mask=live, other=-1)
    before = tl.load(branches + rows - 1, mask=live & (places > 0), other=-2)
    reach = (tl.load(positions + rows, mask=live, other=-1) + PAGE_SIZE) // PAGE_SIZE
    # A branch's first row leads for all its rows, so it reaches as far as the last.
    end = tl.max(tl.where(branch[:, None] == branch[None, :], reach[None, :], 0), 1)
    start = tl.minimum(end, tl.max(tl.where(before[:, None] == branch[None, :], reach[None, :], 0), 1))
    compared = tl.where(branch == before, 0, start)
    own, other = tables + branch.to(tl.int64) * table_width, tables + before.to(tl.int64) * table_width
    for first in range(0, tl.max(compared), BLOCK_COLUMNS):
        columns = (first + tl.arange(0, BLOCK_COLUMNS))[None, :]
        wanted = columns < compared[:, None]
        differ = tl.load(own[:, None] + columns, wanted, 0) != tl.load(other[:, None] + columns, wanted, 0)
        start = tl.minimum(start, tl.min(tl.where(differ, columns, _ALL), 1))
    tl.store(starts + rows, start, mask=live)

    ahead = places[None, :] - places[:, None]
    common = tl.associative_scan(tl.where(ahead > 0, start[None, :], end[:, None]), 1, _least)
    # The cells before a row in its tile wrap around, and give the zeros for the rows past the tile's end.
    at = rows[:, None] * TILE_ROWS + (ahead + TILE_ROWS) % TILE_ROWS
    tl.store(shared + at, tl.where(ahead >= 0, common, 0), mask=live[:, None] & (places < TILE_ROWS)[None, :])


@triton.jit
def _led_columns(
    starts: tl.tensor, shared: tl.tensor, rows: tl.tensor, row_count: tl.tensor, TILE_ROWS: tl.constexpr
) -> tl.tuple:
    live = rows < row_count
    return tl.load(starts + rows, mask=live, other=0), tl.load(shared + rows * TILE_ROWS, mask=live, other=0)


@triton.jit(do_not_specialize=["row_count", "splits"])
def _list_tasks(
    starts: tl.tensor,
    shared: tl.tensor,
    tasks: tl.tensor,
    first_tasks: tl.tensor,
    row_count: tl.int32,
    splits: tl.int32,
    SHORTEST: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    columns = 1
    for first in range(0, row_count, BLOCK_ROWS):
        start, end = _led_columns(starts, shared, first + tl.arange(0, BLOCK_ROWS), row_count, TILE_ROWS)
        columns += tl.sum(end - start)
    span = tl.cdiv(columns, splits * SHORTEST) * SHORTEST
    listed = 0
    for first in range(0, row_count, BLOCK_ROWS):
        rows = first + tl.arange(0, BLOCK_ROWS)
        start, end = _led_columns(starts, shared, rows, row_count, TILE_ROWS)
        pieces = tl.cdiv(end - start, span)
        own = listed + tl.cumsum(pieces, 0) - pieces
        tl.store(first_tasks + rows, own, mask=rows < row_count)
        for piece in range(tl.max(pieces)):
            task, wanted = tasks + (own + piece) * FIELDS, piece < pieces
            tl.store(task, rows, mask=wanted)
            tl.store(task + 1, start + piece * span, mask=wanted)
            tl.store(task + 2, tl.minimum(start + (piece + 1) * span, end), mask=wanted)
        listed += tl.sum(pieces)
    tl.store(first_tasks + row_count, listed)
