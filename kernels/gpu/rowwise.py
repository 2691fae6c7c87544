"""RMSNorm, the gated activation and the FP8 quantizer. The last two walk a row in blocks, since it may be wide."""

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
    return add_rms_norm(x.contiguous(), None, weight, eps)


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    assert x.is_contiguous()
    rows, width = x.shape
    out, block = x.new_empty(x.shape), triton.next_power_of_2(width)
    update = None if update is None else update.contiguous()
    warps = min(max(block // 512, 1), 16)
    _rms_norm[rows,](x, update, weight.contiguous(), out, float(eps), width, block, num_warps=warps, **OPTIONS)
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
    x: tl.tensor,
    update: tl.tensor,  # or None
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    row, scale = _widened(x + offset, columns, WIDTH), _widened(weight, columns, WIDTH)
    if update is not None:
        rounded = (row + _widened(update + offset, columns, WIDTH)).to(out.dtype.element_ty)
        tl.store(x + offset + columns, rounded, mask=columns < WIDTH)
        row = rounded.to(tl.float32)
    # Rounded before the weight is applied, as the models were trained.
    normal = (row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps)).to(out.dtype.element_ty).to(tl.float32)
    tl.store(out + offset + columns, normal * scale, mask=columns < WIDTH)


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
