"""e4m3 with one scale a row: an output channel of a weight, or a token of an activation."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max
SMALLEST_PEAK = 1e-12  # gives a row of zeros a scale

Product = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of rounded rows, their scales, a weight and its scales

_MOST_PROBED = 11  # log2 of the rows
_products: dict[tuple[torch.device, torch.Size, bool], list[Product]] = {}  # for a weight's shape, by log2 of the rows


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns e4m3 values and fp32 scales [rows, 1], whose product is nearest to `x`."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / LARGEST
    return (x / scale).to(E4M3), scale


@cache
def is_native(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def has_fp8_products(weight: Tensor) -> bool:
    return is_native(weight.device) and all(size % 16 == 0 for size in weight.shape)


@dataclass(frozen=True)
class FP8Linear:
    """Multiplies in FP8 where `native`. Elsewhere it rounds alike, and widens the weight for this one product.

    cuBLAS lacks FP8 products for some shapes, so the first pass tries each shape with 1 to 2,048 rows.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor | None
    native: bool
    quantize: Callable[[Tensor], tuple[Tensor, Tensor]] = quantize_rows

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.scale.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        operands = *self.quantize(x), self.weight, self.scale
        if (key := (x.device, self.weight.shape, self.native)) not in _products:
            _products[key] = [self._choose(power) for power in range(_MOST_PROBED + 1)]
            if _widened in _products[key] and x.is_cuda:
                _warn_of_widening(x.device)
        try:
            out = _products[key][min((len(x) - 1).bit_length(), _MOST_PROBED)](*operands).to(x.dtype)
        except RuntimeError:  # a number of rows between those that were tried
            out = _widened(*operands).to(x.dtype)
        return out if self.bias is None else out + self.bias

    def _choose(self, power: int) -> Product:
        """Returns the fastest product that is right for the fewest and the most rows that round up to 2 ** power."""
        for product in (_scaled_by_rows, _scaled_afterwards) if self.native else ():
            with suppress(RuntimeError):
                if self._is_right(product, 2**power // 2 + 1) and self._is_right(product, 2**power):
                    return product
        return _widened

    def _is_right(self, product: Product, rows: int) -> bool:
        device = self.weight.device
        x = torch.randn(rows, self.weight.shape[1], generator=torch.Generator(device).manual_seed(0), device=device)
        operands = *quantize_rows(x), self.weight, self.scale
        expected = _widened(*operands)
        return bool((product(*operands) - expected).norm() <= 0.02 * expected.norm())


def _scaled_by_rows(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return torch._scaled_mm(x, weight.T, x_scale, scale.T, out_dtype=torch.bfloat16)  # it gives 16-bit results only


def _scaled_afterwards(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Uses the FP8 product with one scale a tensor, which cuBLAS has for more shapes."""
    one = scale.new_ones(())
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.float32) * x_scale * scale.T


def _widened(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    wide = torch.float32 if x.is_cpu else torch.bfloat16  # both hold e4m3 exactly. Unscaled sums would overflow fp16
    return functional.linear(x.to(wide), weight.to(wide)) * x_scale * scale.T


@cache
def _warn_of_widening(device: torch.device) -> None:
    log.warning(
        "%s has no FP8 product for some of this model's matrices. They stay 8-bit in memory and are multiplied in "
        "bfloat16, which is slower than a 16-bit checkpoint.",
        torch.cuda.get_device_name(device),
    )
