"""A whole layer in one compiled call. At a few rows, Python between the kernels costs half as much as they do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from branchwise.kernels.cpu import attention, mixture, rowwise
from branchwise.kernels.cpu.arrays import NO_FLOATS, Array
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.matmul import Packed, product
from branchwise.kernels.cpu.packing import PackedLinear
from branchwise.kernels.layer import Layer
from branchwise.kernels.plan import AttentionPlan


def fuse(layer: Layer) -> Callable[..., Array]:
    """Returns a function with the layer's bits. FP8 and a rank's shard have steps of their own, and stay unfused."""
    parts = [layer.qkv, layer.out, layer.gate_up, layer.down, *([layer.router.logits] if layer.router else [])]
    matrices = [part.packed for part in parts if isinstance(part, PackedLinear)]
    if len(matrices) < len(parts):
        return layer
    router = (matrices.pop(), layer.router.top_k, layer.router.normalize) if layer.router else None
    weights = (
        *(layer.head_norms or (None, None)),
        *(layer.output_norms or (None, None)),
        layer.mlp_norm,
        layer.next_norm,
    )
    norms = tuple(NO_FLOATS if weight is None else weight for weight in weights)
    options = attention.kernel_options(layer.attention)
    constants: Any = *matrices, router, norms, options, layer.eps, float(layer.residual_scale)

    def fused(
        x: Array, normal: Array, cos: Array, sin: Array, keys: Array, values: Array, plan: AttentionPlan
    ) -> Array:
        if not attention.supports(values):
            return np.asarray(layer(x, normal, cos, sin, keys, values, plan))
        arguments: Any = x, normal, cos, sin, keys, values, plan.host, *constants, torch.get_num_threads()
        return _layer(*arguments)

    return fused


@kernel()
def _layer(
    x: Array,
    normal: Array,
    cos: Array,
    sin: Array,
    keys: Array,
    values: Array,
    plan: tuple[Array, Array, Array],
    qkv: Packed,
    out: Packed,
    gate_up: Packed,
    down: Packed,
    router: tuple[Packed, int, bool] | None,
    norms: tuple[Array, ...],
    options: attention.Options,
    eps: float,
    residual_scale: float,
    threads: int,
) -> Array:
    rows, (_, kv_heads, _, head_dim) = len(x), values.shape
    query_norm, key_norm, attention_norm, output_norm, mlp_norm, next_norm = norms
    heads = product(normal, qkv, threads)
    if len(query_norm):
        first_key, first_value = qkv.width - 2 * kv_heads * head_dim, qkv.width - kv_heads * head_dim
        _normalize_columns(heads, np.int64(0), first_key, query_norm, eps)
        _normalize_columns(heads, first_key, first_value, key_norm, eps)
    queries = rowwise.rope_store_kernel(heads.reshape(rows, -1, head_dim), cos, sin, keys, values, plan)
    attended = attention.attend_kernel(queries, keys, values, plan, options, threads).reshape(rows, -1)
    normal = _add(x, product(attended, out, threads), attention_norm, residual_scale, mlp_norm, eps)
    if router is None:
        update = product(rowwise.silu_mul_kernel(product(normal, gate_up, threads)), down, threads)
    else:
        chosen, weights = mixture.route_kernel(product(normal, router[0], threads), router[1], router[2])
        places, ends = mixture.sort_by_expert(chosen, router[0].width)
        inner = rowwise.silu_mul_kernel(mixture.grouped_product(normal, gate_up, places, ends, threads))
        update = mixture.combine(mixture.grouped_product(inner, down, places[:0], ends, threads), places, weights)
    return _add(x, update, output_norm, residual_scale, next_norm, eps)


@kernel()
def _normalize_columns(x: Array, first: np.int64, end: np.int64, weight: Array, eps: float) -> None:
    normal = np.empty(len(weight), np.float32)
    for row in range(len(x)):
        for start in range(first, end, len(weight)):
            part = x[row, start : start + len(weight)]
            rowwise.rms_norm_row(part, weight, eps, normal)
            for i in range(len(part)):
                part[i] = normal[i]


@kernel()
def _add(x: Array, update: Array, update_norm: Array, scale: float, sum_norm: Array, eps: float) -> Array:
    if len(update_norm):
        update = rowwise.rms_norm_kernel(update, update_norm, eps)
    for row in range(len(x) if scale != 1 else 0):
        for i in range(x.shape[1]):
            update[row, i] *= np.float32(scale)
    return rowwise.add_rms_norm_kernel(x, update, sum_norm, eps)
