"""Lays weights out as `matmul` reads them."""

import logging
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from branchwise.kernels import int8
from branchwise.kernels.cpu import amx
from branchwise.kernels.cpu.arrays import Data, as_array, like
from branchwise.kernels.cpu.integer_tiles import INTEGER_ROWS, PATH
from branchwise.kernels.cpu.matmul import ZERO_POINT, Packed, product
from branchwise.kernels.cpu.threads import follow_torch_threads
from branchwise.kernels.cpu.tiles import E4M3_SHRINKAGE, TILE_COLUMNS
from branchwise.kernels.fp8 import quantize_rows

log = logging.getLogger(__name__)


class PackedLinear:
    def __init__(
        self, weight: Tensor, panels: Tensor, bias: Tensor | None, *rounding: Tensor, on_amx: bool = False
    ) -> None:
        follow_torch_threads()
        parts = [part.numpy() for part in (panels, *rounding)]
        integers = (parts[0], parts[1], parts[2], on_amx) if rounding else None
        self.packed = Packed(
            None if rounding else parts[0], integers, None if bias is None else bias.numpy(), len(weight)
        )
        self.nbytes, self._depth = sum(part.nbytes for part in parts), weight.shape[1]

    def __call__(self, x: Data) -> Data:
        assert x.shape[1] == self._depth
        return like(x, product(np.ascontiguousarray(as_array(x)), self.packed, torch.get_num_threads()))


class _FP8Linear:
    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        self._unscaled = PackedLinear(weight, _panels(weight.view(torch.uint8)), None)
        self._scale, self._bias, self.nbytes = scale.T * E4M3_SHRINKAGE, bias, self._unscaled.nbytes + scale.nbytes

    def __call__(self, x: Data) -> Data:
        rounded, row_scale = quantize_rows(torch.as_tensor(x))
        out = self._unscaled(rounded.float()).mul_(row_scale).mul_(self._scale)
        return like(x, (out if self._bias is None else out.add_(self._bias)).numpy())


@dataclass(frozen=True)
class _ReferenceInt8Linear(int8.Int8Linear):
    def __call__(self, x: Data) -> Data:
        return like(x, super().__call__(torch.as_tensor(x)).numpy())


def linear(weight: Tensor, bias: Tensor | None) -> PackedLinear:
    """Keeps the weight in a 16-bit format if one holds it exactly."""
    for dtype, bits in ((torch.bfloat16, torch.uint16), (torch.float16, torch.int16)):
        if torch.equal((narrow := weight.to(dtype)).to(weight.dtype), weight):
            return PackedLinear(weight, _panels(narrow).view(bits), bias)
    return PackedLinear(weight, _panels(weight.float()), bias)


def fp8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None) -> _FP8Linear:
    return _FP8Linear(weight, scale, bias)


def int8_linear(weight: Tensor, bias: Tensor | None) -> PackedLinear | _ReferenceInt8Linear:
    if _integer_tile_agrees():
        return _pack_int8(weight, bias, amx.available() and _amx_agrees())
    return _ReferenceInt8Linear(int8.quantize_weight(weight), bias)


def _pack_int8(weight: Tensor, bias: Tensor | None, on_amx: bool = False) -> PackedLinear:
    values, scale = int8.quantize_weight(weight)
    parts = scale, -ZERO_POINT * values.sum(1, dtype=torch.int32)
    scales, corrections = (_padded(part[:, None]).flatten() for part in parts)
    return PackedLinear(weight, _panels(values.view(torch.int32)), bias, scales, corrections, on_amx=on_amx)


@cache
def _integer_tile_agrees() -> bool:
    """On this very processor, at every height. The inputs rotate to whole numbers, so that both sides round alike."""
    generator, largest = torch.Generator().manual_seed(0), int8.LARGEST_ACTIVATION
    weight = torch.randn(2 * TILE_COLUMNS, 3 * int8.BLOCK, generator=generator)
    rotated = torch.randint(-largest, largest + 1, (INTEGER_ROWS, weight.shape[1]), generator=generator)
    x = int8.rotate(rotated.index_fill(1, torch.tensor(0), largest)) / int8.BLOCK
    ours, expected = _pack_int8(weight, None), int8.Int8Linear(int8.quantize_weight(weight), None)(x)
    if all(torch.allclose(ours(x[:rows]), expected[:rows], atol=1e-3) for rows in range(1, INTEGER_ROWS + 1)):
        return True
    log.warning("The 8-bit kernel (%s) failed its check, so slower PyTorch code runs in its place.", PATH)
    return False


@cache
def _amx_agrees() -> bool:
    """To the bit, since the size of a batch chooses between the two."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (
        torch.randn(rows, 3 * int8.BLOCK, generator=generator) for rows in (2 * TILE_COLUMNS, 2 * amx.SIDE + 1)
    )
    if torch.equal(_pack_int8(weight, None, on_amx=True)(x), _pack_int8(weight, None)(x)):
        return True
    log.warning("The 8-bit kernel on AMX failed its check, so the slower one (%s) runs in its place.", PATH)
    return False


def _padded(weight: Tensor) -> Tensor:
    return functional.pad(weight, (0, 0, 0, -len(weight) % TILE_COLUMNS))


def _panels(weight: Tensor) -> Tensor:
    panels = _padded(weight).view(-1, TILE_COLUMNS, weight.shape[1]).transpose(1, 2)
    return panels.clone(memory_format=torch.contiguous_format)
