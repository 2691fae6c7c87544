"""Matrix products on prepacked weights, which stay narrow in memory and are widened in registers.

Weights are cut into panels of TILE_COLUMNS outputs, each contiguous in the order in which a tile reads it.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from branchwise.kernels import int8
from branchwise.kernels.cpu.arrays import Array, Data, as_array, like
from branchwise.kernels.cpu.jit import follow_torch_threads, kernel
from branchwise.kernels.cpu.simd import maximum
from branchwise.kernels.cpu.tasks import share, take
from branchwise.kernels.cpu.tiles import E4M3_SHRINKAGE, TILE_COLUMNS, TILE_ROWS, integer_tile, wide_tile
from branchwise.kernels.fp8 import quantize_rows
from branchwise.kernels.int8 import LARGEST_ACTIVATION, TINY

_ROW_BLOCK = 16 * TILE_ROWS  # activations that stay in L2 while every panel passes over them


class _Packed:
    def __init__(self, weight: Tensor, panels: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        follow_torch_threads()
        self._width, self._depth = weight.shape
        self._panels, self._bias = panels.numpy(), None if bias is None else bias.numpy()
        self.nbytes = panels.nbytes + (0 if scale is None else scale.nbytes)

    def __call__(self, x: Data) -> Data:
        assert x.shape[1] == self._depth
        out = np.empty((x.shape[0], len(self._panels) * TILE_COLUMNS), np.float32)
        self._multiply(np.ascontiguousarray(as_array(x)), out)
        if out.shape[1] > self._width:
            out = out[:, : self._width].copy()
        if self._bias is not None:
            out += self._bias
        return like(x, out)

    def _multiply(self, x: Array, out: Array) -> None:
        _matmul(x, self._panels, out, torch.get_num_threads())


class _PackedFP8(_Packed):
    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, _panels(weight.view(torch.uint8)), scale, bias)
        self._scale = _padded(scale).T * E4M3_SHRINKAGE

    def _multiply(self, x: Array, out: Array) -> None:
        rounded, row_scale = quantize_rows(torch.from_numpy(x))
        super()._multiply(rounded.float().numpy(), out)
        torch.from_numpy(out).mul_(row_scale).mul_(self._scale)


class _PackedInt8(_Packed):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        values, scale, self._longest = int8.quantize_weight(weight)
        pairs = functional.pad(values, (0, values.shape[1] % 2)).view(torch.int16)
        super().__init__(weight, _panels(pairs).view(torch.int8), scale, bias)
        self._scale = _padded(scale[:, None]).flatten().numpy()

    def _multiply(self, x: Array, out: Array) -> None:
        _integer_matmul(x, self._longest, self._panels, self._scale, out, torch.get_num_threads())


def linear(weight: Tensor, bias: Tensor | None) -> _Packed:
    """Keeps the weight in a 16-bit format if one holds it exactly."""
    for dtype, bits in ((torch.bfloat16, torch.uint16), (torch.float16, torch.int16)):
        if torch.equal((narrow := weight.to(dtype)).to(weight.dtype), weight):
            return _Packed(weight, _panels(narrow).view(bits), None, bias)
    return _Packed(weight, _panels(weight.float()), None, bias)


def fp8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None) -> _Packed:
    return _PackedFP8(weight, scale, bias)


def int8_linear(weight: Tensor, bias: Tensor | None) -> _Packed:
    return _PackedInt8(weight, bias)


def _padded(weight: Tensor) -> Tensor:
    return functional.pad(weight, (0, 0, 0, -len(weight) % TILE_COLUMNS))


def _panels(weight: Tensor) -> Tensor:
    panels = _padded(weight).view(-1, TILE_COLUMNS, weight.shape[1]).transpose(1, 2)
    return panels.clone(memory_format=torch.contiguous_format)


@kernel(parallel=True)
def _matmul(x: Array, panels: Array, out: Array, threads: int) -> None:
    tasks = share(-(-len(x) // _ROW_BLOCK) * len(panels), threads)
    for thread in prange(threads):
        _multiply_panels(x, panels, out, tasks, np.int64(thread))


@kernel()
def _multiply_panels(x: Array, panels: Array, out: Array, tasks: Array, thread: np.int64) -> None:
    (count, depth, stride), width = panels.shape, out.shape[1]
    while True:
        task = take(tasks, thread)
        if task < 0:
            break
        first, panel = task // count * _ROW_BLOCK, task % count
        here, block = panel * depth * stride, min(_ROW_BLOCK, len(x) - first)
        for tile in range(-(-block // TILE_ROWS)):
            row, rows, ahead, pace = _tile(first, block, tile, depth, stride)
            c, a = (out, row * width + panel * TILE_COLUMNS, width), (x, row * depth, depth)
            wide_tile(c, a, (panels, here, stride), (panels, here + ahead, pace), rows, depth, False)


@kernel(parallel=True)
def _integer_matmul(x: Array, longest: float, panels: Array, scales: Array, out: Array, threads: int) -> None:
    rows = len(x)
    rounded, steps = np.empty((rows, 2 * panels.shape[1]), np.int16), np.empty(rows, np.float32)
    if rows <= TILE_ROWS:  # too few to pay for waking the threads
        _round_rows(x, longest, rounded, steps, np.int64(0), np.int64(rows))
    else:
        for part in prange(threads):
            first, end = rows * np.int64(part) // threads, rows * (np.int64(part) + 1) // threads
            _round_rows(x, longest, rounded, steps, first, end)
    pairs = rounded.view(np.int32)
    tasks = share(-(-len(x) // _ROW_BLOCK) * len(panels), threads)
    for thread in prange(threads):
        _multiply_integer_panels(pairs, steps, panels, scales, out, tasks, np.int64(thread))


@kernel()
def _multiply_integer_panels(
    x: Array, steps: Array, panels: Array, scales: Array, out: Array, tasks: Array, thread: np.int64
) -> None:
    (count, depth, stride), width = panels.shape, out.shape[1]
    while True:
        task = take(tasks, thread)
        if task < 0:
            break
        first, panel = task // count * _ROW_BLOCK, task % count
        here, block = panel * depth * stride, min(_ROW_BLOCK, len(x) - first)
        for tile in range(-(-block // TILE_ROWS)):
            row, rows, ahead, pace = _tile(first, block, tile, depth, stride)
            c, a = (out, row * width + panel * TILE_COLUMNS, width), (x, row * depth, depth)
            left, right = (steps, row, 1), (scales, panel * TILE_COLUMNS, 0)
            integer_tile(c, a, (panels, here, stride), (panels, here + ahead, pace), left, right, rows, depth)


@kernel()
def _tile(first: int, block: int, tile: int, depth: int, stride: int) -> tuple[int, int, int, int]:
    """The first row and the height of a tile in a block of rows, and the offset and stride of what it prefetches.

    Each tile prefetches its share of the next panel, so that reading memory overlaps the arithmetic.
    """
    tiles = -(-block // TILE_ROWS)
    pace = -(-stride // tiles)
    low, high = block * tile // tiles, block * (tile + 1) // tiles
    return first + low, high - low, (stride + tile * pace) * depth, pace


@kernel()
def _round_rows(x: Array, longest: float, rounded: Array, steps: Array, first: np.int64, end: np.int64) -> None:
    """Puts rows into int16, with the size of each one's step as `kernels.int8` sets it."""
    width = x.shape[1]
    for row in range(first, end):
        peak, squares = np.float32(0), np.float32(0)
        for i in range(width):
            peak = maximum(peak, abs(x[row, i]))
            squares += x[row, i] * x[row, i]
        step = max(peak / LARGEST_ACTIVATION, np.sqrt(squares) / longest, TINY)
        steps[row] = step if np.isfinite(squares) else np.nan  # integers would hide it
        inverse = np.float32(1 / step)
        rounded[row, -1] = 0  # pads an odd width
        for i in range(width):
            rounded[row, i] = np.int32(np.rint(x[row, i] * inverse))
