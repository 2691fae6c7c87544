"""The fused pieces of a layer that treat each row alone."""

import numpy as np
from numba import prange

from branchwise.kernels.cpu.arrays import Array, Data, as_array, like
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import exp
from branchwise.kernels.plan import AttentionPlan


def rms_norm(x: Data, weight: Data, eps: float) -> Data:
    out = np.empty(x.shape, np.float32)
    _rms_norm(np.ascontiguousarray(as_array(x)), as_array(weight), eps, out)
    return like(x, out)


def add_rms_norm(x: Data, update: Data, weight: Data, eps: float) -> Data:
    out = np.empty(x.shape, np.float32)
    _add_rms_norm(as_array(x), as_array(update), as_array(weight), eps, out)
    return like(x, out)


def silu_mul(gate_up: Data) -> Data:
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    _silu_mul(as_array(gate_up), out)
    return like(gate_up, out)


def rope_store(qkv: Data, cos: Data, sin: Data, keys: Data, values: Data, plan: AttentionPlan) -> Data:
    rows, all_heads, head_dim = qkv.shape
    queries = np.empty((rows, all_heads - 2 * keys.shape[1], head_dim), np.float32)
    _rope_store(as_array(qkv), as_array(cos), as_array(sin), as_array(keys), as_array(values), *plan.host, queries)
    return like(qkv, queries)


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


@kernel()
def _add_rms_norm(x: Array, update: Array, weight: Array, eps: float, out: Array) -> None:
    for row in range(len(x)):
        for i in range(x.shape[1]):
            x[row, i] += update[row, i]
        _rms_norm(x[row : row + 1], weight, eps, out[row : row + 1])


@kernel(parallel=True)
def _silu_mul(gate_up: Array, out: Array) -> None:
    rows, width = out.shape
    for row in prange(rows):
        gate, up = gate_up[row, :width], gate_up[row, width:]
        for i in range(width):
            out[row, i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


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
    (_, kv_heads, page_size, _), half = values.shape, np.uint64(head_dim // 2)  # unsigned indices need no wrapping
    for row in prange(rows):
        page, offset = tables[branches[row], positions[row] // page_size], positions[row] % page_size
        for head in range(heads):
            for i in range(half):
                low, high = qkv[row, head, i], qkv[row, head, half + i]
                queries[row, head, i] = low * cos[row, i] - high * sin[row, i]
                queries[row, head, half + i] = high * cos[row, i] + low * sin[row, i]
        for head in range(kv_heads):
            for i in range(half):
                low, high = qkv[row, heads + head, i], qkv[row, heads + head, half + i]
                keys[page, head, i, offset] = low * cos[row, i] - high * sin[row, i]
                keys[page, head, half + i, offset] = high * cos[row, i] + low * sin[row, i]
            for j in range(head_dim):
                values[page, head, offset, j] = qkv[row, heads + kv_heads + head, j]
