"""Conversions to and from a KV pool's type. A GPU before sm_89 has no e4m3 type, so its kernels get the bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels import fp8

_LARGEST = tl.constexpr(fp8.LARGEST)
_REBIAS = tl.constexpr(2.0**-120)  # turns fp32's exponent field into e4m3's, for subnormal values too


def as_argument(pool: Tensor) -> Tensor:
    assert pool.is_contiguous()
    return pool.view(torch.uint8) if pool.dtype == fp8.E4M3 and not fp8.is_native(pool.device) else pool


@triton.jit
def widen(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        shifted = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        wide = (shifted.to(tl.float16, bitcast=True).to(tl.float32) * 256).to(DTYPE)
    else:
        wide = stored.to(DTYPE)
    return wide


@triton.jit
def store_narrowed(target: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """In e4m3 it saturates, and rounds to the nearest even value."""
    if target.dtype.element_ty.primitive_bitwidth == 8:
        wide = value.to(tl.float32)
        bits = (tl.minimum(tl.abs(wide), _LARGEST) * _REBIAS).to(tl.int32, bitcast=True)
        byte = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) | ((wide.to(tl.int32, bitcast=True) >> 24) & 0x80)
        tl.store(target, byte.to(tl.uint8).to(target.dtype.element_ty, bitcast=True), mask=mask)
    else:
        tl.store(target, value, mask=mask)
