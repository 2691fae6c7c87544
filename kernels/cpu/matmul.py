"""Matrix products on prepacked weights, stored in 16 bits where that loses nothing and computed in fp32."""

from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from branchwise.kernels.cpu.jit import Array, follow_torch_threads, kernel
from branchwise.kernels.cpu.simd import TILE_COLUMNS, TILE_ROWS, wide_tile

_ROW_BLOCK = 16 * TILE_ROWS  # activations that stay in L2 while every panel passes over them


def linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    follow_torch_threads()
    width, depth = weight.shape
    padded = functional.pad(_narrowest(weight), (0, 0, 0, -width % TILE_COLUMNS))
    panels = padded.view(-1, TILE_COLUMNS, depth).transpose(1, 2).contiguous().numpy()
    padded_width = len(panels) * TILE_COLUMNS

    def apply(x: Tensor) -> Tensor:
        out = torch.empty(len(x), padded_width)
        _matmul(x.contiguous().numpy(), panels, out.numpy())
        if padded_width != width:
            out = out[:, :width].contiguous()
        return out if bias is None else out.add_(bias)

    return apply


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
