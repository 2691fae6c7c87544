"""The backend in plain PyTorch: it runs on any device, and is what faster backends are tested against."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from branchwise.kernels import int8, sampling
from branchwise.kernels.fp8 import FP8Linear, has_fp8_products
from branchwise.kernels.layer import Layer
from branchwise.kernels.plan import AttentionPlan

sample = sampling.sample
share_cores = nullcontext


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


def adopt(tensor: Tensor) -> Tensor:
    return tensor


def capturable(heads: int, kv_heads: int, head_dim: int, page_size: int) -> bool:
    return False


def fuse(layer: Layer) -> Layer:
    return layer


def linear(weight: Tensor, bias: Tensor | None) -> _Linear:
    return _Linear(weight, bias)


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


def rope_store(qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    _, kv_heads, page_size, _ = values.shape
    low, high = qkv[:, :-kv_heads].chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    pages, offsets = plan.tables[plan.branches, plan.positions // page_size], plan.positions % page_size
    keys[pages, :, :, offsets] = rotated[:, -kv_heads:].to(keys.dtype)
    values[pages, :, offsets] = qkv[:, -kv_heads:].to(values.dtype)
    return rotated[:, :-kv_heads]


def attend(queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
    """Reads each run of pages once for the rows that share it, and merges the parts by log-sum-exp."""
    _, kv_heads, page_size, head_dim = values.shape
    scaled = queries.float().unflatten(1, (kv_heads, -1)) * head_dim**-0.5  # [rows, kv_heads, group, head_dim]
    out = torch.zeros_like(scaled)
    log_mass = torch.full_like(scaled[..., :1], -torch.inf)
    for rows, first_column, pages, last_position in plan.groups:
        scores = torch.einsum("rhgd,phdt->rhgpt", scaled[rows], keys[pages].float()).flatten(3)
        key_positions = first_column * page_size + torch.arange(scores.shape[-1], device=scores.device)
        scores.masked_fill_(key_positions > plan.positions[rows, None, None, None], -torch.inf)
        # Finite even where a row sees none of this run: the group that holds position 0 came first.
        merged = torch.logaddexp(log_mass[rows], scores.logsumexp(-1, keepdim=True))
        weights = (scores - merged).exp().unflatten(3, (-1, page_size))
        # Slots past the last token hold what the page's earlier owner left, and 0 times its NaN would be NaN.
        unused = (key_positions > last_position).view(-1, 1, page_size, 1)
        part = torch.einsum("rhgpt,phtd->rhgd", weights, values[pages].float().masked_fill_(unused, 0))
        out[rows] = out[rows] * (log_mass[rows] - merged).exp() + part
        log_mass[rows] = merged
    return out.flatten(1, 2).to(queries.dtype)
