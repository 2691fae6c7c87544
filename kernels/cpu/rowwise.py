"""The fused pieces of a layer that treat each row alone."""

import numpy as np
from numba import prange

from branchwise.kernels.cpu.arrays import Array, Data, as_array, like
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import exp, narrow
from branchwise.kernels.plan import AttentionPlan

FEW_ROWS = 4  # too few to pay for waking the threads


def rms_norm(x: Data, weight: Data, eps: float) -> Data:
    return like(x, rms_norm_kernel(np.ascontiguousarray(as_array(x)), as_array(weight), eps))


def add_rms_norm(x: Data, update: Data, weight: Data, eps: float) -> Data:
    return like(x, add_rms_norm_kernel(as_array(x), as_array(update), as_array(weight), eps))


def silu_mul(gate_up: Data) -> Data:
    return like(gate_up, silu_mul_kernel(as_array(gate_up)))


def rope_store(qkv: Data, cos: Data, sin: Data, keys: Data, values: Data, plan: AttentionPlan) -> Data:
    pool = as_array(keys), as_array(values)
    return like(qkv, rope_store_kernel(as_array(qkv), as_array(cos), as_array(sin), *pool, plan.host))


def store(new_keys: Data, new_values: Data, keys: Data, values: Data, plan: AttentionPlan) -> None:
    rows = np.ascontiguousarray(as_array(new_keys)), np.ascontiguousarray(as_array(new_values))
    _store(*rows, as_array(keys), as_array(values), plan.host)


@kernel()
def rms_norm_row(x: Array, weight: Array, eps: float, out: Array) -> None:
    squares = np.float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@kernel()
def rms_norm_kernel(x: Array, weight: Array, eps: float) -> Array:
    out = np.empty(x.shape, np.float32)
    for row in range(len(x)):
        rms_norm_row(x[row], weight, eps, out[row])
    return out


@kernel()
def add_rms_norm_kernel(x: Array, update: Array, weight: Array, eps: float) -> Array:
    """With an empty weight, it only adds."""
    out = np.empty(x.shape, np.float32) if len(weight) else x
    for row in range(len(x)):
        for i in range(x.shape[1]):
            x[row, i] += update[row, i]
        if len(weight):
            rms_norm_row(x[row], weight, eps, out[row])
    return out


@kernel(parallel=True)
def silu_mul_kernel(gate_up: Array) -> Array:
    out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
    if len(out) <= FEW_ROWS:
        for row in range(len(out)):
            _silu_mul_row(gate_up[row], out[row])
    else:
        for row in prange(len(out)):
            _silu_mul_row(gate_up[row], out[row])
    return out


@kernel()
def _silu_mul_row(gate_up: Array, out: Array) -> None:
    gate, up = gate_up[: len(out)], gate_up[len(out) :]
    for i in range(len(out)):
        out[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]


@kernel()
def _store(new_keys: Array, new_values: Array, keys: Array, values: Array, plan: tuple[Array, Array, Array]) -> None:
    (_, kv_heads, page_size, head_dim), (tables, branches, positions) = values.shape, plan
    for row in range(len(new_keys)):
        page, offset = tables[branches[row], positions[row] // page_size], positions[row] % page_size
        for head in range(kv_heads):
            for i in range(head_dim):
                keys[page, head, i, offset] = narrow(new_keys[row, head, i], keys)
            for i in range(head_dim):
                values[page, head, offset, i] = narrow(new_values[row, head, i], values)


@kernel(parallel=True)
def rope_store_kernel(
    qkv: Array, cos: Array, sin: Array, keys: Array, values: Array, plan: tuple[Array, Array, Array]
) -> Array:
    (_, kv_heads, page_size, head_dim), (tables, branches, positions) = values.shape, plan
    queries = np.empty((len(qkv), qkv.shape[1] - 2 * kv_heads, head_dim), np.float32)
    if len(qkv) <= FEW_ROWS:
        for row in range(len(qkv)):
            page, offset = tables[branches[row], positions[row] // page_size], positions[row] % page_size
            _rope_store_row(qkv[row], cos[row], sin[row], keys[page], values[page], offset, queries[row])
    else:
        for row in prange(len(qkv)):
            page, offset = tables[branches[row], positions[row] // page_size], positions[row] % page_size
            _rope_store_row(qkv[row], cos[row], sin[row], keys[page], values[page], offset, queries[row])
    return queries


@kernel()
def _rope_store_row(
    qkv: Array, cos: Array, sin: Array, keys: Array, values: Array, offset: int, queries: Array
) -> None:
    (heads, head_dim), kv_heads, half = queries.shape, len(keys), np.uint64(len(cos))  # unsigned needs no wrapping
    for head in range(heads):
        for i in range(half):
            low, high = qkv[head, i], qkv[head, half + i]
            queries[head, i] = low * cos[i] - high * sin[i]
            queries[head, half + i] = high * cos[i] + low * sin[i]
    for head in range(kv_heads):
        for i in range(half):
            low, high = qkv[heads + head, i], qkv[heads + head, half + i]
            keys[head, i, offset] = narrow(low * cos[i] - high * sin[i], keys)
            keys[head, half + i, offset] = narrow(high * cos[i] + low * sin[i], keys)
        for j in range(head_dim):
            values[head, offset, j] = narrow(qkv[heads + kv_heads + head, j], values)
