"""8-bit integer weights, multiplied with 16-bit integer activations.

A few activations are thousands of times larger than the rest, which ruins 8-bit ones. 16 bits hold them, and a CPU
multiplies those twice as fast as fp32.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_ACTIVATION = 32767
TINY = 1e-20  # the least scale, for a row of zeros


class Int8Weight(NamedTuple):
    values: Tensor  # [out, in]
    scale: Tensor  # [out]
    longest_input: float  # by Cauchy-Schwarz, a row of input with this norm cannot overflow a 32-bit sum


def quantize_weight(weight: Tensor) -> Int8Weight:
    scale = (weight.abs().amax(1).float() / 127).clamp_min(TINY)
    values = (weight / scale[:, None]).round()
    rounding = weight.shape[1] ** 0.5  # more than rounding can add to a row's norm
    return Int8Weight(values.to(torch.int8), scale, 2**31 / (float(values.norm(dim=1).max()) + 1) - rounding)


@dataclass(frozen=True)
class Int8Linear:
    """Rounds as the CPU kernel does, and multiplies in fp32."""

    weight: Int8Weight
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.values.nbytes + self.weight.scale.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        wide, (values, scale, longest) = x.float(), self.weight
        step = torch.maximum(wide.abs().amax(1) / LARGEST_ACTIVATION, wide.norm(dim=1) / longest)
        step = step.clamp_min(TINY)[:, None]
        out = ((wide / step).round() @ values.float().T * step * scale).to(x.dtype)
        return out if self.bias is None else out + self.bias
