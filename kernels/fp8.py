"""e4m3 with one scale a row: an output channel of a weight, or a token of an activation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max
SMALLEST_PEAK = 1e-12  # gives a row of zeros a scale


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 values and fp32 scales [rows, 1], whose product is nearest to `x`."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / LARGEST
    return (x / scale).to(E4M3), scale


def has_fp8_products(weight: Tensor) -> bool:
    aligned = all(size % 16 == 0 for size in weight.shape)
    return weight.is_cuda and aligned and torch.cuda.get_device_capability(weight.device) >= (8, 9)


@dataclass(frozen=True)
class FP8Linear:
    """Multiplies in FP8 where `native`. Elsewhere it rounds alike, and widens the weight for this one product."""

    weight: Tensor
    scale: Tensor
    bias: Tensor | None
    native: bool
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]] = quantize_rows

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.scale.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        rounded, row_scale = self.quantize(x)
        if self.native:  # row-wise scaling gives 16-bit results only
            out = torch._scaled_mm(rounded, self.weight.T, row_scale, self.scale.T, out_dtype=torch.bfloat16)
        else:
            out = functional.linear(rounded.float(), self.weight.float()) * row_scale * self.scale.T
        out = out.to(x.dtype)
        return out if self.bias is None else out + self.bias
