"""Paged tree attention in two launches: one computes the parts that `work` lists, and one merges each row's parts.

A part is a softmax that is not yet normalized: its highest score (the peak), the sum of its weights relative to that
peak (the mass), and the weighted sum of values. Scores are in units of log 2, since the hardware's exponential is.
"""

import math
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels.gpu import OPTIONS
from branchwise.kernels.gpu.work import FIELDS, Work, divide
from branchwise.kernels.plan import AttentionPlan

HEAD_DIMS = (64, 128)
PAGE_SIZES = (4, 8, 16, 32, 64, 128)

_LINES = 64  # of a tile, one for each query head of each row: the height of Hopper's matrix instruction
_FEW_LINES = 16  # the least that a product takes. Pages that hardly any rows share get this
_STEP = 64
_LAUNCH = {"num_warps": 4, "num_stages": 3, "maxnreg": 255}
_MERGE_PARTS = 16
_NO_PEAK = tl.constexpr(-1e30)  # finite, or a line that sees no token would compute -inf minus -inf

_work: WeakKeyDictionary[AttentionPlan, dict[tuple[int, int, int], Work]] = WeakKeyDictionary()


def supports(heads: int, kv_heads: int, head_dim: int, page_size: int) -> bool:
    return head_dim in HEAD_DIMS and page_size in PAGE_SIZES and heads // kv_heads <= _LINES


def attend(queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    assert keys.is_contiguous()
    assert values.is_contiguous()
    rows, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = values.shape
    group = heads // kv_heads
    tile_rows = _LINES // group
    known, tiling = _work.setdefault(plan, {}), (tile_rows, kv_heads, page_size)
    if tiling not in known:
        known[tiling] = divide(plan, *tiling)
    work = known[tiling]
    # A part for each task and each row that it might serve. Only those that it does serve are written and read.
    sums = queries.new_empty((len(work.tasks), tile_rows, heads, head_dim), dtype=torch.float32)
    peaks, masses = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    out = queries.new_empty(queries.shape)
    step = _STEP if page_size >= 16 else 32  # in tokens: the addresses of many small pages would spill
    _attend_parts[len(work.tasks) * kv_heads,](
        *(queries.contiguous(), keys, values, plan.tables, plan.branches, plan.positions, *work, sums, peaks, masses),
        *(rows, plan.tables.shape[1], head_dim**-0.5 * math.log2(math.e)),
        *(kv_heads, group, head_dim, page_size, _LINES, _FEW_LINES, step),
        **_LAUNCH,
        **OPTIONS,
    )
    _merge_parts[rows, heads](
        sums, peaks, masses, *work, out, heads, head_dim, tile_rows, _MERGE_PARTS, num_warps=1, **OPTIONS
    )
    return out


@triton.jit(do_not_specialize=["row_count", "table_width"])
def _attend_parts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    branches: tl.tensor,
    positions: tl.tensor,
    tasks: tl.tensor,
    first_tasks: tl.tensor,
    shared: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    row_count: tl.int32,
    table_width: tl.int32,
    scale: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    FEW_LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    TILE_ROWS: tl.constexpr = LINES // GROUP
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    task = tasks + number * FIELDS
    leader, first_column, end_column = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    if number >= tl.load(first_tasks + row_count):
        return
    table = tables + tl.load(branches + leader).to(tl.int64) * table_width
    shared += leader * TILE_ROWS
    part = number.to(tl.int64) * (TILE_ROWS * KV_HEADS * GROUP)
    reads = queries + leader.to(tl.int64) * (KV_HEADS * GROUP * HEAD_DIM), keys, values, table, positions + leader
    writes = sums + part * HEAD_DIM, peaks + part, masses + part
    run = shared, kv_head, first_column, end_column, scale
    if tl.load(shared + FEW_LINES // GROUP, mask=FEW_LINES < LINES, other=0) > first_column:
        _attend_run(reads, writes, run, KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, LINES, STEP)
    else:
        _attend_run(reads, writes, run, KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, FEW_LINES, STEP)


@triton.jit
def _attend_run(
    reads: tl.tuple,
    writes: tl.tuple,
    run: tl.tuple,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One task for one KV head. Rows are counted from the task's leader."""
    queries, keys, values, table, positions = reads
    sums, peaks, masses = writes
    shared, kv_head, first_column, end_column, scale = run
    lines, dims = tl.arange(0, LINES), tl.arange(0, HEAD_DIM)
    rows = lines // GROUP
    common = tl.minimum(tl.load(shared + rows, mask=rows < LINES // GROUP, other=0), end_column)
    live = common > first_column
    at = rows * (KV_HEADS * GROUP) + kv_head * GROUP + lines % GROUP
    query = tl.load(queries + at[:, None] * HEAD_DIM + dims, mask=live[:, None], other=0.0)
    last_seen = tl.minimum(tl.load(positions + rows, mask=live, other=-1), common * PAGE_SIZE - 1)
    last = tl.max(last_seen)

    peak = tl.full([LINES], _NO_PEAK, tl.float32)
    mass = tl.zeros([LINES], tl.float32)
    total = tl.zeros([LINES, HEAD_DIM], tl.float32)
    for start in range(first_column * PAGE_SIZE, end_column * PAGE_SIZE, STEP):
        tokens = start + tl.arange(0, STEP)
        columns, slots = tokens // PAGE_SIZE, tokens % PAGE_SIZE
        inside = columns < end_column  # by whole pages, which lets a page's keys load as vectors
        pages = tl.load(table + columns, mask=inside, other=0).to(tl.int64)
        blocks = (pages * KV_HEADS + kv_head) * (PAGE_SIZE * HEAD_DIM)
        key = tl.load(keys + (blocks + slots)[None, :] + dims[:, None] * PAGE_SIZE, mask=inside[None, :], other=0.0)
        # Slots past the last token hold what the page's earlier owner left, and 0 times its NaN would be NaN.
        value = tl.load(values + (blocks + slots * HEAD_DIM)[:, None] + dims, mask=(tokens <= last)[:, None], other=0.0)
        scores = tl.where(tokens[None, :] <= last_seen[:, None], tl.dot(query, key) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        peak = higher

    tl.store(peaks + at, peak, mask=live)
    tl.store(masses + at, mass, mask=live)
    tl.store(sums + at[:, None] * HEAD_DIM + dims, total, mask=live[:, None])


@triton.jit
def _merge_parts(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    tasks: tl.tensor,
    first_tasks: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD_DIM)
    end = tl.load(first_tasks + row + 1)

    peak, mass, total = tl.full([], _NO_PEAK, tl.float32), tl.zeros([], tl.float32), tl.zeros([HEAD_DIM], tl.float32)
    for start in range(tl.load(first_tasks + row // TILE_ROWS * TILE_ROWS), end, BLOCK_PARTS):
        numbers = start + tl.arange(0, BLOCK_PARTS)
        listed = numbers < end
        leaders = tl.load(tasks + numbers * FIELDS, mask=listed, other=0)
        common = tl.load(shared + leaders * TILE_ROWS + row - leaders, mask=listed, other=0)
        present = common > tl.load(tasks + numbers * FIELDS + 1, mask=listed, other=0)
        at = (numbers.to(tl.int64) * TILE_ROWS + row - leaders) * HEADS + head
        part_peaks = tl.load(peaks + at, mask=present, other=_NO_PEAK)
        part_sums = tl.load(sums + at[:, None] * HEAD_DIM + dims, mask=present[:, None], other=0.0)
        higher = tl.maximum(peak, tl.max(part_peaks))
        weights, decay = tl.exp2(part_peaks - higher), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights * tl.load(masses + at, mask=present, other=0.0))
        total = total * decay + tl.sum(weights[:, None] * part_sums, 0)
        peak = higher

    merged = total / tl.where(mass == 0, 1.0, mass)  # a padding row has no parts
    tl.store(out + (row.to(tl.int64) * HEADS + head) * HEAD_DIM + dims, merged)
