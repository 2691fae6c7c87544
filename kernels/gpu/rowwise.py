"""RMSNorm, the gated activation and the FP8 quantizer. Each walks a row in blocks, so any width fits in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels import fp8
from branchwise.kernels.gpu import OPTIONS

_WIDEST_BLOCK = 2048
_LARGEST = tl.constexpr(fp8.LARGEST)
_SMALLEST_PEAK = tl.constexpr(fp8.SMALLEST_PEAK)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(x.shape)
    _rms_norm[rows,](x.contiguous(), weight.contiguous(), out, float(eps), width, _block(width), **OPTIONS)
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, block = gate_up.new_empty((rows, width)), _block(width)
    _silu_mul[rows, triton.cdiv(width, block)](gate_up.contiguous(), out, width, block, **OPTIONS)
    return out


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """As `fp8.quantize_rows`. The conversion needs sm_89 or later."""
    rows, width = x.shape
    rounded, scales = x.new_empty(x.shape, dtype=fp8.E4M3), x.new_empty((rows, 1), dtype=torch.float32)
    _quantize_rows[rows,](x.contiguous(), rounded, scales, width, _block(width), **OPTIONS)
    return rounded, scales


def _block(width: int) -> int:
    return min(1 << (width - 1).bit_length(), _WIDEST_BLOCK)


@triton.jit
def _widened(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offset = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        block = _widened(x + offset, start + tl.arange(0, BLOCK), WIDTH)
        squares += block * block
    factor = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # Rounded before the weight is applied, as the models were trained.
        normal = (_widened(x + offset, columns, WIDTH) * factor).to(out.dtype.element_ty).to(tl.float32)
        tl.store(out + offset + columns, normal * _widened(weight, columns, WIDTH), mask=columns < WIDTH)


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    offset, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, up = _widened(gate_up + 2 * offset, columns, WIDTH), _widened(gate_up + 2 * offset + WIDTH, columns, WIDTH)
    tl.store(out + offset + columns, gate * tl.sigmoid(gate) * up, mask=columns < WIDTH)


@triton.jit
def _quantize_rows(
    x: tl.tensor, rounded: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    offset = tl.program_id(0).to(tl.int64) * WIDTH
    peaks = tl.full([BLOCK], _SMALLEST_PEAK, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(_widened(x + offset, start + tl.arange(0, BLOCK), WIDTH)))
    # Exact division: 16-bit inputs often land halfway between two e4m3 values, where the last bit decides.
    scale = tl.div_rn(tl.max(peaks), _LARGEST)
    tl.store(scales + tl.program_id(0), scale)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scaled = tl.div_rn(_widened(x + offset, columns, WIDTH), scale)
        tl.store(rounded + offset + columns, scaled.to(tl.float8e4nv), mask=columns < WIDTH)
