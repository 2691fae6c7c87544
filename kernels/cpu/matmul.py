"""Matrix products on prepacked weights, stored as narrow as they were saved and widened to fp32 in registers."""

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from branchwise.kernels.cpu.jit import Array, follow_torch_threads, kernel
from branchwise.kernels.cpu.simd import E4M3_SHRINKAGE, TILE_COLUMNS, TILE_ROWS, wide_tile
from branchwise.kernels.fp8 import quantize_rows

_ROW_BLOCK = 16 * TILE_ROWS  # activations that stay in L2 while every panel passes over them


class _Packed:
    """Panels of TILE_COLUMNS outputs, each contiguous in the order in which a tile reads it."""

    def __init__(self, bits: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        follow_torch_threads()
        self._width, depth = bits.shape
        padded = functional.pad(bits, (0, 0, 0, -self._width % TILE_COLUMNS))
        self._panels = padded.view(-1, TILE_COLUMNS, depth).transpose(1, 2).contiguous().numpy()
        self._scale, self._bias = scale, bias
        self.nbytes = self._panels.nbytes + (0 if scale is None else scale.nbytes)

    def __call__(self, x: Tensor) -> Tensor:
        if self._scale is None:
            out = self._product(x)
        else:
            rounded, row_scale = quantize_rows(x)
            out = self._product(rounded.float()).mul_(row_scale).mul_(self._scale)
        return out if self._bias is None else out.add_(self._bias)

    def _product(self, x: Tensor) -> Tensor:
        assert x.shape[1] == self._panels.shape[1]
        out = torch.empty(x.shape[0], len(self._panels) * TILE_COLUMNS)
        _matmul(x.contiguous().numpy(), self._panels, out.numpy())
        return out if out.shape[1] == self._width else out[:, : self._width].contiguous()


def linear(weight: Tensor, bias: Tensor | None) -> _Packed:
    return _Packed(_narrowest(weight), None, bias)


def fp8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None) -> _Packed:
    return _Packed(weight.view(torch.uint8), scale.T * E4M3_SHRINKAGE, bias)


def _narrowest(weight: Tensor) -> Tensor:
    """The weight's bits in a 16-bit format that holds it exactly, else in fp32. Numba has no 16-bit floats."""
    for dtype, bits in ((torch.bfloat16, torch.uint16), (torch.float16, torch.int16)):
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow.view(bits)
    return weight.float()


@kernel(parallel=True)
def _matmul(x: Array, panels: Array, out: Array) -> None:
    for first in range(0, len(x), _ROW_BLOCK):
        for panel in prange(len(panels)):
            _multiply_panel(x, panels, out, np.int64(panel), first, min(first + _ROW_BLOCK, len(x)))


@kernel()
def _multiply_panel(x: Array, panels: Array, out: Array, panel: np.int64, first: int, end: int) -> None:
    depth, width = x.shape[1], out.shape[1]
    size = depth * TILE_COLUMNS
    tiles = -((first - end) // TILE_ROWS)
    # Each tile prefetches its share of the next panel, so that reading memory overlaps the arithmetic.
    pace = -(-TILE_COLUMNS // tiles)
    for tile in range(tiles):
        row = first + (end - first) * tile // tiles
        rows = first + (end - first) * (tile + 1) // tiles - row
        target = (out, row * width + panel * TILE_COLUMNS, width)
        upcoming = (panels, (panel + 1) * size + tile * pace * depth, pace)
        wide_tile(target, (x, row * depth, depth), (panels, panel * size, TILE_COLUMNS), upcoming, rows, depth, False)
