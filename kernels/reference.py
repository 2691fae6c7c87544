"""The backend in plain PyTorch: it runs on any device, and is what faster backends are tested against."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from branchwise.kernels import int8, sampling
from branchwise.kernels.experts import PlainLinear, SortedExperts
from branchwise.kernels.fp8 import E4M3, LARGEST, FP8Linear, has_fp8_products
from branchwise.kernels.layer import Layer
from branchwise.kernels.operations import CAUSAL, AttentionOptions, Linear
from branchwise.kernels.plan import AttentionPlan

sample = sampling.sample
share_cores = nullcontext


def adopt(tensor: Tensor) -> Tensor:
    return tensor


def capturable(heads: int, kv_heads: int, head_dim: int, page_size: int) -> bool:
    return False


def fuse(layer: Layer) -> Layer:
    return layer


def linear(weight: Tensor, bias: Tensor | None) -> PlainLinear:
    return PlainLinear(weight, bias)


bf16_linear = linear


def fp8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None) -> FP8Linear:
    return FP8Linear(weight, scale, bias, native=has_fp8_products(weight))


def int8_linear(weight: Tensor, bias: Tensor | None) -> int8.Int8Linear:
    return int8.Int8Linear(int8.quantize_weight(weight), bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype) * weight


def add_rms_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x.add_(update), weight, eps)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def route(logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    weights, chosen = logits.float().softmax(-1).topk(top_k)
    return chosen, weights / weights.sum(-1, keepdim=True) if normalize else weights


def experts(
    gate_up: Linear, down: Linear, count: int, activation: Callable[[Tensor], Tensor] | None = None
) -> SortedExperts:
    return SortedExperts(gate_up, down, count, activation or silu_mul)


def rope_store(qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    kv_heads = values.shape[1]
    low, high = qkv[:, :-kv_heads].chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    store(rotated[:, -kv_heads:], qkv[:, -kv_heads:], keys, values, plan)
    return rotated[:, :-kv_heads]


def store(new_keys: Tensor, new_values: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> None:
    page_size = values.shape[2]
    pages, offsets = plan.tables[plan.branches, plan.positions // page_size], plan.positions % page_size
    keys[pages, :, :, offsets] = _narrow(new_keys, keys.dtype)
    values[pages, :, offsets] = _narrow(new_values, values.dtype)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates in e4m3, where older releases of torch turn an overflow into NaN."""
    return (x.clamp(-LARGEST, LARGEST) if dtype == E4M3 else x).to(dtype)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan, options: AttentionOptions = CAUSAL
) -> Tensor:
    """Reads each run of pages once for the rows that share it, and merges the parts by log-sum-exp."""
    _, kv_heads, page_size, head_dim = values.shape
    scale, window, soft_cap, sinks = options
    scaled = queries.float().unflatten(1, (kv_heads, -1)) * (scale or head_dim**-0.5)  # [rows, kv_heads, group, dim]
    out = torch.zeros_like(scaled)
    # The mass starts finite, since a window may hide a whole run from a row.
    log_mass = torch.full_like(scaled[..., :1], torch.finfo(torch.float32).min)
    if sinks is not None:
        log_mass[:] = sinks.view(kv_heads, -1, 1)
    for rows, first_column, pages, last_position in plan.groups:
        scores = torch.einsum("rhgd,phdt->rhgpt", scaled[rows], keys[pages].float()).flatten(3)
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        key_positions = first_column * page_size + torch.arange(scores.shape[-1], device=scores.device)
        distance = plan.positions[rows, None, None, None] - key_positions
        scores.masked_fill_((distance < 0) | (distance >= window) if window else distance < 0, -torch.inf)
        merged = torch.logaddexp(log_mass[rows], scores.logsumexp(-1, keepdim=True))
        weights = (scores - merged).exp().unflatten(3, (-1, page_size))
        # Slots past the last token hold what the page's earlier owner left, and 0 times its NaN would be NaN.
        unused = (key_positions > last_position).view(-1, 1, page_size, 1)
        part = torch.einsum("rhgpt,phtd->rhgd", weights, values[pages].float().masked_fill_(unused, 0))
        out[rows] = out[rows] * (log_mass[rows] - merged).exp() + part
        log_mass[rows] = merged
    return out.flatten(1, 2).to(queries.dtype)
