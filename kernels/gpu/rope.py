"""The rotation of queries and keys, fused with the write of keys and values into their pages."""

import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels.gpu import OPTIONS
from branchwise.kernels.plan import AttentionPlan

_BLOCK_HEADS = 16


def rope_store(qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    assert keys.is_contiguous()
    assert values.is_contiguous()
    rows, all_heads, head_dim = qkv.shape
    _, kv_heads, page_size, _ = values.shape
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty((rows, heads, head_dim))
    _rope_store[rows, triton.cdiv(all_heads, _BLOCK_HEADS)](
        *(qkv.contiguous(), cos.contiguous(), sin.contiguous(), queries, keys, values),
        *(plan.tables, plan.branches, plan.positions, plan.tables.shape[1]),
        *(heads, kv_heads, head_dim, page_size, _BLOCK_HEADS),
        **OPTIONS,
    )
    return queries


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
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]  # queries, then keys, then values
    key_heads, value_heads = heads - HEADS, heads - (HEADS + KV_HEADS)
    live = value_heads < KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    low, high = tl.load(source, mask=live, other=0.0), tl.load(source + HALF, mask=live, other=0.0)
    cos, sin = tl.load(cosines + row * HALF + dims), tl.load(sines + row * HALF + dims)
    turned_low = low.to(tl.float32) * cos - high.to(tl.float32) * sin
    turned_high = high.to(tl.float32) * cos + low.to(tl.float32) * sin

    position = tl.load(positions + row)
    if position < 0:
        return
    page = tl.load(tables + tl.load(branches + row) * table_width + position // PAGE_SIZE).to(tl.int64)
    slot = position % PAGE_SIZE
    target = queries + (row * HEADS + heads) * HEAD_DIM + dims
    _store_halves(target, HALF, turned_low, turned_high, key_heads < 0)
    target = keys + ((page * KV_HEADS + key_heads) * HEAD_DIM + dims) * PAGE_SIZE + slot
    _store_halves(target, HALF * PAGE_SIZE, turned_low, turned_high, (key_heads >= 0) & (value_heads < 0))
    target = values + ((page * KV_HEADS + value_heads) * PAGE_SIZE + slot) * HEAD_DIM + dims
    _store_halves(target, HALF, low, high, (value_heads >= 0) & live)


@triton.jit
def _store_halves(target: tl.tensor, GAP: tl.constexpr, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target, low, mask=mask)
    tl.store(target + GAP, high, mask=mask)
