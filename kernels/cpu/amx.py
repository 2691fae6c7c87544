"""Matrix products on Intel's AMX tiles, for weights that are exact in bf16.

Tiles multiply bf16 only. Each activation goes in as the sum of two bf16 numbers, which keeps 17 of its 24 bits, and
the sums are fp32: the result is within a few parts in a million of an fp32 product, at several times its speed.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from branchwise.kernels.cpu.jit import Array, follow_torch_threads, kernel
from branchwise.kernels.cpu.simd import FEATURES

DEPTH = 32  # a tile is 16 rows of 32 bf16 numbers, or of 16 sums
_ROWS = 16
_PANEL = 32  # outputs that are computed together: two tiles
_TILE_BYTES, _LINE_BYTES = 1024, 64
_BANDS_IN_CACHE = 8  # bands of 16 rows that stay in L2 while every panel passes over them
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def available() -> bool:
    """Linux lends the tile registers only to a process that has asked for them."""
    if sys.platform != "linux" or "+amx-bf16" not in FEATURES:
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)


class TiledProduct:
    """x @ weight.T, given its bf16 bits. Its inputs are a multiple of DEPTH; outputs are padded to whole panels."""

    def __init__(self, bits: Tensor) -> None:
        follow_torch_threads()
        padded = functional.pad(bits, (0, 0, 0, -len(bits) % _PANEL))
        # A row of a weight tile holds two adjacent inputs for each of 16 outputs.
        pairs = padded.view(-1, 2, _ROWS, bits.shape[1] // DEPTH, _ROWS, 2)
        self._panels = pairs.permute(0, 3, 1, 4, 2, 5).contiguous().flatten(2).numpy()
        self.nbytes: int = self._panels.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        panels, steps, _ = self._panels.shape
        assert x.shape[1] == steps * DEPTH
        bands = -(-len(x) // _ROWS)
        halves = torch.empty(bands, steps, 2, _ROWS, DEPTH, dtype=torch.uint16)
        out = torch.empty(bands * _ROWS, panels * _PANEL)
        _matmul(x.contiguous().numpy(), halves.numpy(), self._panels, out.numpy())
        return out[: len(x)]


@kernel(parallel=True)
def _matmul(x: Array, halves: Array, panels: Array, out: Array) -> None:
    for band in prange(len(halves)):
        _split(x[band * _ROWS : (band + 1) * _ROWS], halves[band])
    for first in range(0, len(halves), _BANDS_IN_CACHE):
        for panel in prange(len(panels)):
            _multiply_panel(halves, panels, out, np.int64(panel), first, min(first + _BANDS_IN_CACHE, len(halves)))


@kernel()
def _split(x: Array, halves: Array) -> None:
    """Writes each number's nearest bf16, and the nearest bf16 to what that leaves."""
    for step in range(len(halves)):
        for row in range(len(x)):
            numbers = x[row, step * DEPTH : (step + 1) * DEPTH]
            for i in range(DEPTH):
                high = np.uint32((np.float32(numbers[i]).view(np.uint32) + 0x8000) & 0xFFFF0000)
                rest = np.float32(numbers[i] - high.view(np.float32))
                halves[step, 0, row, i] = high >> 16
                halves[step, 1, row, i] = (rest.view(np.uint32) + 0x8000) >> 16
        halves[step, :, len(x) :] = 0


@kernel()
def _multiply_panel(halves: Array, panels: Array, out: Array, panel: np.int64, first: int, end: int) -> None:
    steps, weights = panels.shape[1], panels[panel].ctypes.data
    # Each block prefetches its share of the next panel, so that reading memory overlaps the arithmetic.
    blocks = (end - first + 1) // 2
    lines = -(-2 * _TILE_BYTES // _LINE_BYTES // blocks)
    _configure()
    for block in range(blocks):
        band = first + 2 * block
        target = out[band * _ROWS, panel * _PANEL :].ctypes.data
        upcoming = weights + steps * (2 * _TILE_BYTES + block * lines * _LINE_BYTES)
        _block(target, out.strides[0], halves[band].ctypes.data, weights, upcoming, lines, steps, min(2, end - band))


def _asm(builder: Any, text: str, *operands: Any) -> None:
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(kind, text, ",".join([*"r" * len(operands), "~{memory}"]), operands, side_effect=True)


def _configure_tiles(_: Any) -> Any:
    """Makes all eight tiles full size. Another library may have changed them since the last call."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        layout = bytes([1, *[0] * 15, *[_LINE_BYTES, 0] * 8, *[0] * 16, *[_ROWS] * 8, *[0] * 8])
        _asm(builder, "ldtilecfg ($0)", context.insert_const_bytes(builder.module, layout, "tile_layout"))

    return types.void(), emit


def _emit_block(builder: Any, bands: int, args: Any) -> None:
    """Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights."""
    target, stride, activations, weights, upcoming, lines, steps, _ = args

    def at(base: Any, index: Any, size: int, offset: int = 0) -> Any:
        return builder.add(base, builder.add(builder.mul(index, index.type(size)), index.type(offset)))

    def load(tile: int, address: Any) -> None:
        _asm(builder, f"tileloadd ($0,$1), %tmm{tile}", address, address.type(_LINE_BYTES))

    sums = [(band, column) for band in range(bands) for column in range(2)]
    for band, column in sums:
        _asm(builder, f"tilezero %tmm{2 * band + column}")
    with cgutils.for_range(builder, steps) as step:
        with cgutils.for_range(builder, lines) as line:
            ahead = builder.add(builder.mul(step.index, lines), line.index)
            _asm(builder, "prefetcht1 ($0)", at(upcoming, ahead, _LINE_BYTES))
        for column in range(2):
            load(6 + column, at(weights, step.index, 2 * _TILE_BYTES, column * _TILE_BYTES))
        for half in range(2):
            for band in range(bands):
                start = at(activations, steps, band * 2 * _TILE_BYTES)
                load(4 + band, at(start, step.index, 2 * _TILE_BYTES, half * _TILE_BYTES))
                for column in range(2):
                    _asm(builder, f"tdpbf16ps %tmm{6 + column}, %tmm{4 + band}, %tmm{2 * band + column}")
    for band, column in sums:
        address = at(target, stride, band * _ROWS, column * _LINE_BYTES)
        _asm(builder, f"tilestored %tmm{2 * band + column}, ($0,$1)", address, stride)


def _multiply_block(
    _: Any, target: Any, stride: Any, activations: Any, weights: Any, upcoming: Any, lines: Any, steps: Any, bands: Any
) -> Any:
    """One or two bands times one panel, given by address. At each step it prefetches `lines` of `upcoming`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for count in (1, 2):
            with builder.if_then(builder.icmp_signed("==", args[-1], args[-1].type(count))):
                _emit_block(builder, count, args)

    return types.void(*[types.int64] * 8), emit


_configure = intrinsic(_configure_tiles)
_block = intrinsic(_multiply_block)
