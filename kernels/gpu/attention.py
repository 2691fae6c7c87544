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
from branchwise.kernels.gpu.narrow import as_argument, widen
from branchwise.kernels.gpu.work import FIELDS, Work, divide
from branchwise.kernels.operations import CAUSAL, AttentionOptions
from branchwise.kernels.plan import AttentionPlan

HEAD_DIMS = range(16, 257, 8)
PAGE_SIZES = (4, 8, 16, 32, 64, 128)

_LINES = 64  # of a tile, one for each query head of each row: the height of Hopper's matrix instruction
_FEW_LINES = 16  # the least that a product takes. Pages that hardly any rows share get this
_LAUNCH = {"num_warps": 4, "num_stages": 3, "maxnreg": 255}
_MERGE_PARTS = 16
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, or a line that sees no token would compute -inf minus -inf

_work: WeakKeyDictionary[AttentionPlan, dict[tuple[int, int, int], Work]] = WeakKeyDictionary()


def supports(heads: int, kv_heads: int, head_dim: int, page_size: int) -> bool:
    return head_dim in HEAD_DIMS and page_size in PAGE_SIZES and heads // kv_heads <= _LINES


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan, options: AttentionOptions = CAUSAL
) -> Tensor:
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
    width = triton.next_power_of_2(head_dim)
    keys, values = as_argument(keys), as_argument(values)
    # In tokens. Longer steps over wide heads, small pages or FP8 as bytes would spill.
    step = 16 if width > 128 else 32 if page_size < 16 or keys.dtype == torch.uint8 else 64
    scale, window, soft_cap, sinks = options
    _attend_parts[len(work.tasks) * kv_heads,](
        *(queries.contiguous(), keys, values, plan.tables, plan.branches, plan.positions),
        *(*work, sums, peaks, masses, rows, plan.tables.shape[1]),
        *(float(scale or head_dim**-0.5), window or None, float(soft_cap) if soft_cap else None),
        *(kv_heads, group, head_dim, width, page_size, _LINES, _FEW_LINES, step),
        **_LAUNCH,
        **OPTIONS,
    )
    _merge_parts[rows, heads](
        *(sums, peaks, masses, *work, sinks, out, heads, head_dim, width, tile_rows, _MERGE_PARTS),
        num_warps=1,
        **OPTIONS,
    )
    return out


@triton.jit(do_not_specialize=["row_count", "table_width", "window"])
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
    window: tl.tensor,  # or None
    soft_cap: tl.tensor,  # or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # the next power of two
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
        _attend_run(reads, writes, run, window, soft_cap, KV_HEADS, GROUP, HEAD_DIM, WIDTH, PAGE_SIZE, LINES, STEP)
    else:
        _attend_run(reads, writes, run, window, soft_cap, KV_HEADS, GROUP, HEAD_DIM, WIDTH, PAGE_SIZE, FEW_LINES, STEP)


@triton.jit
def _attend_run(
    reads: tl.tuple,
    writes: tl.tuple,
    run: tl.tuple,
    window: tl.tensor,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Runs one task for one KV head. Rows are counted from the task's leader."""
    queries, keys, values, table, positions = reads
    sums, peaks, masses = writes
    shared, kv_head, first_column, end_column, scale = run
    lines, dims = tl.arange(0, LINES), tl.arange(0, WIDTH)
    real = dims < HEAD_DIM
    rows = lines // GROUP
    common = tl.minimum(tl.load(shared + rows, mask=rows < LINES // GROUP, other=0), end_column)
    live = common > first_column
    at = rows * (KV_HEADS * GROUP) + kv_head * GROUP + lines % GROUP
    query = tl.load(queries + at[:, None] * HEAD_DIM + dims, mask=live[:, None] & real, other=0.0)
    position = tl.load(positions + rows, mask=live, other=-1)
    last_seen = tl.minimum(position, common * PAGE_SIZE - 1)
    last = tl.max(last_seen)
    if window is not None:
        first_seen = position - window + 1
        first_column = tl.maximum(first_column, tl.min(tl.where(live, first_seen, last)) // PAGE_SIZE)

    peak = tl.full([LINES], _NO_PEAK, tl.float32)
    mass = tl.zeros([LINES], tl.float32)
    total = tl.zeros([LINES, WIDTH], tl.float32)
    # Page numbers are loaded a step ahead. A load that keys and values wait for in the same step would take one of the
    # pipeline's stages, and leave none to prefetch them in.
    columns = (first_column * PAGE_SIZE + tl.arange(0, STEP)) // PAGE_SIZE
    pages = tl.load(table + columns, mask=columns < end_column, other=0)
    for start in range(first_column * PAGE_SIZE, end_column * PAGE_SIZE, STEP):
        tokens = start + tl.arange(0, STEP)
        slots, inside = tokens % PAGE_SIZE, tokens // PAGE_SIZE < end_column  # by whole pages, so keys load as vectors
        blocks = (pages.to(tl.int64) * KV_HEADS + kv_head) * (PAGE_SIZE * HEAD_DIM)
        columns = (tokens + STEP) // PAGE_SIZE
        pages = tl.load(table + columns, mask=columns < end_column, other=0)
        key = tl.load(keys + (blocks + slots)[None, :] + dims[:, None] * PAGE_SIZE, real[:, None] & inside, other=0.0)
        # Slots past the last token hold what the page's earlier owner left, and 0 times its NaN would be NaN.
        written = (tokens <= last)[:, None] & real
        value = widen(tl.load(values + (blocks + slots * HEAD_DIM)[:, None] + dims, written, other=0.0), query.dtype)
        scores = tl.dot(query, widen(key, query.dtype))
        if soft_cap is not None:  # tanh, which the interpreter lacks
            scores = (2 * tl.sigmoid(scores * (2 * scale / soft_cap)) - 1) * (soft_cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        seen = tokens[None, :] <= last_seen[:, None]
        if window is not None:
            seen &= tokens[None, :] >= first_seen[:, None]
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        peak = higher

    tl.store(peaks + at, peak, mask=live)
    tl.store(masses + at, mass, mask=live)
    tl.store(sums + at[:, None] * HEAD_DIM + dims, total, mask=live[:, None] & real)


@triton.jit
def _merge_parts(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    tasks: tl.tensor,
    first_tasks: tl.tensor,
    shared: tl.tensor,
    sinks: tl.tensor,  # or None
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    end = tl.load(first_tasks + row + 1)

    peak, mass, total = tl.full([], _NO_PEAK, tl.float32), tl.zeros([], tl.float32), tl.zeros([WIDTH], tl.float32)
    if sinks is not None:  # a sink is a part with no values
        peak, mass = tl.maximum(peak, tl.load(sinks + head).to(tl.float32) * _LOG2_E), mass + 1
    for start in range(tl.load(first_tasks + row // TILE_ROWS * TILE_ROWS), end, BLOCK_PARTS):
        numbers = start + tl.arange(0, BLOCK_PARTS)
        listed = numbers < end
        leaders = tl.load(tasks + numbers * FIELDS, mask=listed, other=0)
        common = tl.load(shared + leaders * TILE_ROWS + row - leaders, mask=listed, other=0)
        present = common > tl.load(tasks + numbers * FIELDS + 1, mask=listed, other=0)
        at = (numbers.to(tl.int64) * TILE_ROWS + row - leaders) * HEADS + head
        part_peaks = tl.load(peaks + at, mask=present, other=_NO_PEAK)
        part_sums = tl.load(sums + at[:, None] * HEAD_DIM + dims, mask=present[:, None] & (dims < HEAD_DIM), other=0.0)
        higher = tl.maximum(peak, tl.max(part_peaks))
        weights, decay = tl.exp2(part_peaks - higher), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights * tl.load(masses + at, mask=present, other=0.0))
        total = total * decay + tl.sum(weights[:, None] * part_sums, 0)
        peak = higher

    merged = total / tl.where(mass == 0, 1.0, mass)  # a padding row has no parts
    tl.store(out + (row.to(tl.int64) * HEADS + head) * HEAD_DIM + dims, merged, mask=dims < HEAD_DIM)
