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
from branchwise.kernels.gpu.work import Task, Work, divide
from branchwise.kernels.plan import AttentionPlan

HEAD_DIMS = (64, 128)
PAGE_SIZES = (4, 8, 16, 32, 64, 128)

_LINES = 64  # of a tile, one for each query head of each row: the height of Hopper's matrix instruction
_MERGE_HEADS = 8
_MERGE_PARTS = 4
_FIELDS = tl.constexpr(len(Task._fields))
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
    known, tiling = _work.setdefault(plan, {}), (_LINES // group, kv_heads, page_size)
    if tiling not in known:
        known[tiling] = divide(plan, *tiling)
    work = known[tiling]
    sums = queries.new_empty((work.parts, heads, head_dim), dtype=torch.float32)
    peaks, masses = sums.new_empty((work.parts, heads)), sums.new_empty((work.parts, heads))
    out = queries.new_empty(queries.shape)
    step = 64 if page_size >= 16 else 32  # in tokens: the addresses of many small pages would spill
    _attend_parts[len(work.tasks) * kv_heads,](
        *(queries.contiguous(), keys, values, plan.tables, plan.positions, work.tasks, work.first_parts),
        *(sums, peaks, masses, plan.tables.shape[1], head_dim**-0.5 * math.log2(math.e)),
        *(kv_heads, group, head_dim, page_size, _LINES, step),
        num_warps=4,
        num_stages=3,
        **OPTIONS,
    )
    _merge_parts[rows, triton.cdiv(heads, _MERGE_HEADS)](
        sums, peaks, masses, work.first_parts, out, heads, head_dim, _MERGE_HEADS, _MERGE_PARTS, **OPTIONS
    )
    return out


@triton.jit(do_not_specialize=["table_width"])
def _attend_parts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    tasks: tl.tensor,
    first_parts: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    table_width: tl.int32,
    scale: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    task, kv_head = tasks + tl.program_id(0) // KV_HEADS * _FIELDS, tl.program_id(0) % KV_HEADS
    first_row, end_row = tl.load(task), tl.load(task + 1)
    table = tables + tl.load(task + 2).to(tl.int64) * table_width
    first_column, end_column = tl.load(task + 3), tl.load(task + 4)

    lines, dims = tl.arange(0, LINES), tl.arange(0, HEAD_DIM)
    rows, heads = first_row + lines // GROUP, kv_head * GROUP + lines % GROUP
    live = rows < end_row
    at = (rows.to(tl.int64) * (KV_HEADS * GROUP) + heads) * HEAD_DIM
    query = tl.load(queries + at[:, None] + dims, mask=live[:, None], other=0.0)
    last_seen = tl.minimum(tl.load(positions + rows, mask=live, other=0).to(tl.int32), end_column * PAGE_SIZE - 1)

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
        value = tl.load(values + (blocks + slots * HEAD_DIM)[:, None] + dims, mask=inside[:, None], other=0.0)
        scores = tl.where(tokens[None, :] <= last_seen[:, None], tl.dot(query, key) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        peak = higher

    parts = tl.load(first_parts + rows, mask=live, other=0) + tl.load(task + 5)
    at = parts.to(tl.int64) * (KV_HEADS * GROUP) + heads
    tl.store(peaks + at, peak, mask=live)
    tl.store(masses + at, mass, mask=live)
    tl.store(sums + at[:, None] * HEAD_DIM + dims, total, mask=live[:, None])


@triton.jit
def _merge_parts(
    sums: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    first_parts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0), tl.arange(0, HEAD_DIM)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    live = heads < HEADS
    end = tl.load(first_parts + row + 1)

    peak = tl.full([BLOCK_HEADS], _NO_PEAK, tl.float32)
    mass = tl.zeros([BLOCK_HEADS], tl.float32)
    total = tl.zeros([BLOCK_HEADS, HEAD_DIM], tl.float32)
    for start in range(tl.load(first_parts + row), end, BLOCK_PARTS):
        parts = start + tl.arange(0, BLOCK_PARTS)
        at, present = parts.to(tl.int64)[:, None] * HEADS + heads, (parts < end)[:, None] & live[None, :]
        part_peaks = tl.load(peaks + at, mask=present, other=_NO_PEAK)
        part_sums = tl.load(sums + at[:, :, None] * HEAD_DIM + dims, mask=present[:, :, None], other=0.0)
        higher = tl.maximum(peak, tl.max(part_peaks, 0))
        weights, decay = tl.exp2(part_peaks - higher[None, :]), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights * tl.load(masses + at, mask=present, other=0.0), 0)
        total = total * decay[:, None] + tl.sum(weights[:, :, None] * part_sums, 0)
        peak = higher

    merged = total / tl.where(live, mass, 1.0)[:, None]  # a row sees position 0 at least, so it has mass
    tl.store(out + (row.to(tl.int64) * HEADS + heads)[:, None] * HEAD_DIM + dims, merged, mask=live[:, None])
