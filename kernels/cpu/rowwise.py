"""The fused pieces of a layer that treat each row alone."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from branchwise.kernels.cpu.jit import Array, kernel
from branchwise.kernels.cpu.simd import exp
from branchwise.kernels.plan import AttentionPlan


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty(x.shape)
    _rms_norm(x.contiguous().numpy(), weight.numpy(), eps, out.numpy())
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    out = torch.empty(len(gate_up), gate_up.shape[1] // 2)
    _silu_mul(gate_up.numpy(), out.numpy())
    return out


def rope_store(qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    rows, all_heads, head_dim = qkv.shape
    queries = torch.empty(rows, all_heads - 2 * keys.shape[1], head_dim)
    tensors = (qkv, cos, sin, keys, values, plan.tables, plan.branches, plan.positions, queries)
    _rope_store(*(tensor.numpy() for tensor in tensors))
    return queries


@kernel()
def _rms_norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    rows, width = x.shape
    for row in range(rows):
        squares = np.float32(0)
        for i in range(width):
            squares += x[row, i] * x[row, i]
        scale = np.float32(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            out[row, i] = x[row, i] * scale * weight[i]


@kernel(parallel=True)
def _silu_mul(gate_up: Array, out: Array) -> None:
    rows, width = out.shape
    for row in prange(rows):
        gate, up = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            out[row, i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


@kernel()
def _rotate(head: Array, cos: Array, sin: Array, out: Array) -> None:
    half = len(cos)
    low, high, out_low, out_high = head[:half], head[half:], out[:half], out[half:]
    for i in range(half):
        out_low[i] = low[i] * cos[i] - high[i] * sin[i]
        out_high[i] = high[i] * cos[i] + low[i] * sin[i]


@kernel(parallel=True)
def _rope_store(
    qkv: Array,
    cos: Array,
    sin: Array,
    keys: Array,
    values: Array,
    tables: Array,
    branches: Array,
    positions: Array,
    queries: Array,
) -> None:
    rows, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = values.shape
    for row in prange(rows):
        key = np.empty(head_dim, np.float32)
        page, offset = tables[branches[row], positions[row] // page_size], positions[row] % page_size
        for head in range(heads):
            _rotate(qkv[row, head], cos[row], sin[row], queries[row, head])
        for head in range(kv_heads):
            _rotate(qkv[row, heads + head], cos[row], sin[row], key)
            for i in range(head_dim):
                keys[page, head, i, offset] = key[i]
                values[page, head, offset, i] = qkv[row, heads + kv_heads + head, i]
