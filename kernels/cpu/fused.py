"""A whole layer in one compiled call. At a few rows, Python between the kernels costs half as much as they do."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from branchwise.kernels.cpu import attention, rowwise
from branchwise.kernels.cpu.arrays import Array
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.matmul import Packed, product
from branchwise.kernels.cpu.packing import PackedLinear
from branchwise.kernels.layer import Layer
from branchwise.kernels.plan import AttentionPlan


def fuse(layer: Layer) -> Callable[..., Array]:
    """It gives the same bits. FP8, a rank's shard and Qwen3's norms have steps of their own, and stay unfused."""
    parts = layer.qkv, layer.out, layer.gate_up, layer.down
    matrices = tuple(part.packed for part in parts if isinstance(part, PackedLinear))
    if layer.head_norms or len(matrices) < len(parts):
        return layer
    constants: Any = *matrices, layer.mlp_norm, layer.next_norm, layer.eps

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
    mlp_norm: Array,
    next_norm: Array,
    eps: float,
    threads: int,
) -> Array:
    rows, head_dim = len(x), values.shape[3]
    heads = product(normal, qkv, threads).reshape(rows, -1, head_dim)
    queries = rowwise.rope_store_kernel(heads, cos, sin, keys, values, plan)
    attended = attention.attend_kernel(queries, keys, values, plan, threads).reshape(rows, -1)
    normal = rowwise.add_rms_norm_kernel(x, product(attended, out, threads), mlp_norm, eps)
    inner = rowwise.silu_mul_kernel(product(normal, gate_up, threads))
    return rowwise.add_rms_norm_kernel(x, product(inner, down, threads), next_norm, eps)
