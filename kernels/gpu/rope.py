"""The write of keys and values into their pages: by itself, or fused with the rotation of queries and keys."""

import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels.gpu import OPTIONS
from branchwise.kernels.gpu.narrow import as_argument, store_narrowed
from branchwise.kernels.plan import AttentionPlan

_BLOCK_HEADS = 16


def rope_store(qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    rows, all_heads, head_dim = qkv.shape
    _, kv_heads, page_size, _ = values.shape
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((rows, heads, head_dim))
    _rope_store[rows, triton.cdiv(all_heads, _BLOCK_HEADS)](
        *(qkv.contiguous(), cos.contiguous(), sin.contiguous(), queries, as_argument(keys), as_argument(values)),
        *(plan.tables, plan.branches, plan.positions, plan.tables.shape[1]),
        *(heads, kv_heads, head_dim, page_size, _BLOCK_HEADS, triton.next_power_of_2(head_dim // 2)),
        **OPTIONS,
    )
    return queries


def store(new_keys: Tensor, new_values: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> None:
    _, kv_heads, page_size, head_dim = values.shape
    _store[len(new_keys), kv_heads](
        *(new_keys.contiguous(), new_values.contiguous(), as_argument(keys), as_argument(values)),
        *(plan.tables, plan.branches, plan.positions, plan.tables.shape[1]),
        *(kv_heads, head_dim, page_size, triton.next_power_of_2(head_dim)),
        num_warps=1,
        **OPTIONS,
    )


@triton.jit(do_not_specialize=["table_width"])
def _store(
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    branches: tl.tensor,
    positions: tl.tensor,
    table_width: tl.int32,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_DIMS)
    position = tl.load(positions + row)
    if position < 0:
        return
    page = tl.load(tables + tl.load(branches + row) * table_width + position // PAGE_SIZE).to(tl.int64)
    block, slot = (page * KV_HEADS + head) * (PAGE_SIZE * HEAD_DIM), position % PAGE_SIZE
    source, live = (row * KV_HEADS + head) * HEAD_DIM + dims, dims < HEAD_DIM
    store_narrowed(keys + block + dims * PAGE_SIZE + slot, tl.load(new_keys + source, mask=live), live)
    store_narrowed(values + block + slot * HEAD_DIM + dims, tl.load(new_values + source, mask=live), live)


@triton.jit(do_not_specialize=["table_width"])
def _rope_store(
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    branches: tl.tensor,
    positions: tl.tensor,
    table_width: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]  # queries, then keys, then values
    key_heads, value_heads = heads - HEADS, heads - (HEADS + KV_HEADS)
    live = (value_heads < KV_HEADS) & (dims < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    low, high = tl.load(source, mask=live, other=0.0), tl.load(source + HALF, mask=live, other=0.0)
    cos = tl.load(cosines + row * HALF + dims, mask=dims < HALF, other=0.0)
    sin = tl.load(sines + row * HALF + dims, mask=dims < HALF, other=0.0)
    turned_low = (low.to(tl.float32) * cos - high.to(tl.float32) * sin).to(low.dtype)
    turned_high = (high.to(tl.float32) * cos + low.to(tl.float32) * sin).to(low.dtype)

    position = tl.load(positions + row)
    if position < 0:
        return
    page = tl.load(tables + tl.load(branches + row) * table_width + position // PAGE_SIZE).to(tl.int64)
    slot = position % PAGE_SIZE
    target = queries + (row * HEADS + heads) * HEAD_DIM + dims
    _store_halves(target, HALF, turned_low, turned_high, (key_heads < 0) & live)
    target = keys + ((page * KV_HEADS + key_heads) * HEAD_DIM + dims) * PAGE_SIZE + slot
    _store_halves(target, HALF * PAGE_SIZE, turned_low, turned_high, (key_heads >= 0) & (value_heads < 0) & live)
    target = values + ((page * KV_HEADS + value_heads) * PAGE_SIZE + slot) * HEAD_DIM + dims
    _store_halves(target, HALF, low, high, (value_heads >= 0) & live)


@triton.jit
def _store_halves(target: tl.tensor, GAP: tl.constexpr, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    store_narrowed(target, low, mask)
    store_narrowed(target + GAP, high, mask)
