"""8-bit integer weights, multiplied with activations that are rounded to integers too.

A few activations are thousands of times larger than the rest, and would leave the rest no bits. So both sides are first
rotated by a Hadamard matrix, which spreads each outlier over a block and does not change the product (as in QuaRot,
Ashkboos et al. 2024). That needs no calibration.

Activations get 7 bits, so that a processor with no VNNI can add four products in 16 bits. Integer sums are exact, so
all processors then compute the same model.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 64  # inputs that are rotated together. A width that it does not divide is padded with zeros
LARGEST_ACTIVATION = 63
TINY = 1e-20  # the least scale, for a row of zeros
MOST_INPUTS = 2**17  # that a 32-bit sum holds

_LARGEST_PARTIAL_SUM = 256  # of four weights. Rounded, and times 2 * LARGEST_ACTIVATION + 1, it stays under 2^15
_CHUNK = 1024  # rows of a weight that are rounded at a time, in cache


class Int8Weight(NamedTuple):
    values: Tensor  # [out, in], rotated
    scale: Tensor  # [out]


def rotate(x: Tensor) -> Tensor:
    """Each block of each row, times a Hadamard matrix of ones and minus ones."""
    hadamard = torch.ones(1, 1, device=x.device)
    while len(hadamard) < BLOCK:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
    return (functional.pad(x.float(), (0, -x.shape[1] % BLOCK)).reshape(-1, BLOCK) @ hadamard).view(len(x), -1)


def quantize_weight(weight: Tensor) -> Int8Weight:
    assert weight.shape[1] <= MOST_INPUTS
    values, scales = [], []
    for rotated in map(rotate, weight.split(_CHUNK)):
        # Of each eight inputs, 0, 1, 4 and 5 share a 16-bit sum, and so do the other four.
        parts = rotated.clamp_min(0), rotated.clamp_max(0).neg_()
        halves = [(part.view(-1, 2, 4)[:, 0] + part.view(-1, 2, 4)[:, 1]).view(len(part), -1) for part in parts]
        partial = torch.maximum(*((half[:, ::2] + half[:, 1::2]).amax(1) for half in halves))
        scale = torch.maximum(rotated.abs().amax(1) / 127, partial / _LARGEST_PARTIAL_SUM).clamp_min(TINY)
        values.append(rotated.div_(scale[:, None]).round_().to(torch.int8))
        scales.append(scale / BLOCK)  # which the two rotations multiply a product by
    return Int8Weight(torch.cat(values), torch.cat(scales))


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rotated rows as whole numbers in fp32, and the size [rows, 1] of each row's step."""
    rotated = rotate(x)
    step = (rotated.abs().amax(1, keepdim=True) / LARGEST_ACTIVATION).clamp_min(TINY)
    return (rotated / step).round(), step


@dataclass(frozen=True)
class Int8Linear:
    """Rounds as the CPU kernel does, and multiplies in fp32."""

    weight: Int8Weight
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.values.nbytes + self.weight.scale.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        (rounded, step), (values, scale) = quantize_rows(x), self.weight
        out = (rounded @ values.float().T * step * scale).to(x.dtype)
        return out if self.bias is None else out + self.bias
