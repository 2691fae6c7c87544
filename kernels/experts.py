"""A mixture of experts in plain PyTorch. Rows are sorted by expert, so each expert's weights are read once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from branchwise.kernels import int8
from branchwise.kernels.fp8 import FP8Linear


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class SortedExperts:
    """In bf16 it reads nothing back from a GPU that has grouped products (compute capability 9)."""

    gate_up: object
    down: object
    count: int
    activation: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True, out_int32=True)
        inner = self.activation(_project(self.gate_up, x[order // chosen.shape[1]], experts, ends))
        out = _project(self.down, inner, experts, ends)
        out = torch.empty_like(out).index_copy_(0, order, out).unflatten(0, chosen.shape)
        return torch.sum(out * weights[..., None], 1).to(x.dtype)


def _project(linear: object, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each row by its expert's part of a stacked linear layer, and rounds as that layer does."""

    def own(stacked: Tensor) -> Tensor:
        return stacked.view(len(ends), -1)[experts]

    if isinstance(linear, FP8Linear):
        rounded, step = linear.quantize(x)
        wide = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32  # unscaled sums overflow fp16
        if len(x) < len(ends):  # widens only the experts in use
            used = own(linear.weight.view(torch.uint8)).view(linear.weight.dtype).unflatten(1, (-1, x.shape[1]))
            out = (used.to(wide) @ rounded.to(wide)[..., None])[..., 0]
        else:
            out = _grouped_product(rounded.to(wide), linear.weight.to(wide), ends)
        out = out * step * own(linear.scale)
    elif isinstance(linear, int8.Int8Linear):
        rounded, step = int8.quantize_rows(x)
        out = _grouped_product(rounded, linear.weight.values.float(), ends) * step * own(linear.weight.scale)
    else:
        assert isinstance(linear, PlainLinear)
        out = _grouped_product(x, linear.weight, ends)
    result: Tensor = out.to(x.dtype)
    return result if linear.bias is None else result + own(linear.bias)


def _grouped_product(x: Tensor, stacked: Tensor, ends: Tensor) -> Tensor:
    weights = stacked.unflatten(0, (len(ends), -1)).mT
    if x.dtype == torch.bfloat16 and all(size % 8 == 0 for size in weights.shape[1:]):  # what grouped_mm takes
        return functional.grouped_mm(x.contiguous(), weights, offs=ends)
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])
