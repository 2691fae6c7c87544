"""Lays weights out as `matmul` reads them, and makes linear layers and experts of them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from branchwise.kernels import int8, reference
from branchwise.kernels.cpu import amx, mixture
from branchwise.kernels.cpu.arrays import Array, Data, as_array, like
from branchwise.kernels.cpu.dot_tiles import BF16_PRODUCTS, INTEGER_ROWS, PATH, STEP
from branchwise.kernels.cpu.matmul import Packed, product
from branchwise.kernels.cpu.rounding import BF16, FP32, INT8, ZERO_POINT
from branchwise.kernels.cpu.rowwise import silu_mul_kernel
from branchwise.kernels.cpu.threads import follow_torch_threads
from branchwise.kernels.cpu.tiles import E4M3_SHRINKAGE, TILE_COLUMNS
from branchwise.kernels.fp8 import quantize_rows
from branchwise.kernels.operations import Experts, Linear

log = logging.getLogger(__name__)

# Names what `PackedLinear.tensors` hold on this processor. Raise the number when packing or rounding changes.
LAYOUT = f"1-{TILE_COLUMNS}-{'bf16' if BF16_PRODUCTS else 'fp32'}"


class PackedLinear:
    """`tensors` are all of its state, so they can be stored and mapped again under the same LAYOUT."""

    def __init__(self, tensors: Mapping[str, Tensor], on_amx: bool | None = None) -> None:
        follow_torch_threads()
        self.tensors, (width, self._depth) = dict(tensors), tensors["shape"].tolist()
        kinds = {"panels": None, "scales": np.float32, "corrections": np.int32, "bias": np.float32}
        panels, scales, corrections, bias = (
            tensors[name].numpy() if name in tensors else np.empty(0, kind) for name, kind in kinds.items()
        )
        arithmetic = {torch.int32: INT8, torch.uint32: BF16}.get(tensors["panels"].dtype, FP32)
        if on_amx is None:
            on_amx = arithmetic == INT8 and amx.available() and _amx_agrees()
        self.packed = Packed(panels, scales, corrections, bias, width, arithmetic, on_amx)
        self.nbytes = panels.nbytes + scales.nbytes + corrections.nbytes

    def __call__(self, x: Data) -> Data:
        return like(x, product(self._rows(x), self.packed, torch.get_num_threads()))

    def grouped(self, x: Array, places: Array, ends: Array) -> Array:
        return mixture.grouped_product(self._rows(x), self.packed, places, ends, torch.get_num_threads())

    def _rows(self, x: Data) -> Array:
        assert x.shape[1] == self._depth
        return np.ascontiguousarray(as_array(x))


class _FP8Linear:
    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        self._unscaled = PackedLinear(_pack(weight, weight.view(torch.uint8), None))
        self._scale, self._bias, self.nbytes = scale.T * E4M3_SHRINKAGE, bias, self._unscaled.nbytes + scale.nbytes

    def __call__(self, x: Data) -> Data:
        rounded, row_scale = quantize_rows(torch.as_tensor(x))
        out = self._unscaled(rounded.float()).mul_(row_scale).mul_(self._scale)
        return like(x, (out if self._bias is None else out.add_(self._bias)).numpy())

    def grouped(self, x: Array, places: Array, ends: Array) -> Array:
        x = x[places.argsort(None) // places.shape[1]] if len(places) else x
        rounded, row_scale = quantize_rows(torch.from_numpy(x))
        experts = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        out = torch.from_numpy(self._unscaled.grouped(rounded.float().numpy(), places[:0], ends))
        out.mul_(row_scale).mul_(self._scale.view(len(ends), -1)[experts])
        return (out if self._bias is None else out.add_(self._bias.view(len(ends), -1)[experts])).numpy()


@dataclass(frozen=True)
class _ReferenceInt8Linear(int8.Int8Linear):
    def __call__(self, x: Data) -> Data:
        return like(x, super().__call__(torch.as_tensor(x)).numpy())


def linear(weight: Tensor, bias: Tensor | None) -> PackedLinear:
    """Keeps the weight in a 16-bit format if one holds it exactly."""
    for dtype, bits in ((torch.bfloat16, torch.uint16), (torch.float16, torch.int16)):
        if (narrow := _exactly(weight, dtype)) is not None:
            return PackedLinear(_pack(weight, narrow.view(bits), bias))
    return PackedLinear(_pack(weight, weight.float(), bias))


def bf16_linear(weight: Tensor, bias: Tensor | None) -> PackedLinear:
    if not BF16_PRODUCTS or (narrow := _exactly(weight, torch.bfloat16)) is None:
        return linear(weight, bias)
    pairs = functional.pad(narrow, (0, -weight.shape[1] % (BF16 * STEP))).contiguous()
    return PackedLinear(_pack(weight, pairs.view(torch.uint32), bias))


def fp8_linear(weight: Tensor, scale: Tensor, bias: Tensor | None) -> _FP8Linear:
    return _FP8Linear(weight, scale, bias)


def int8_linear(weight: Tensor, bias: Tensor | None) -> PackedLinear | _ReferenceInt8Linear:
    if _integer_tile_agrees():
        return PackedLinear(_pack_int8(weight, bias))
    return _ReferenceInt8Linear(int8.quantize_weight(weight), bias)


def experts(gate_up: Linear, down: Linear, count: int, activation: Callable[[Tensor], Tensor] | None = None) -> Experts:
    def mix(x: Data, chosen: Data, weights: Data) -> Data:
        if not (isinstance(gate_up, PackedLinear | _FP8Linear) and isinstance(down, PackedLinear | _FP8Linear)):
            plain = reference.experts(gate_up, down, count, activation)
            return like(x, plain(*map(torch.as_tensor, (x, chosen, weights))).numpy())
        places, ends = mixture.sort_by_expert(np.ascontiguousarray(as_array(chosen)), count)
        gated = gate_up.grouped(as_array(x), places, ends)
        inner = activation(torch.from_numpy(gated)).numpy() if activation else silu_mul_kernel(gated)
        outputs = down.grouped(inner, places[:0], ends)
        return like(x, mixture.combine(outputs, places, np.ascontiguousarray(as_array(weights))))

    return mix


def _exactly(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    narrow = weight.to(dtype)
    return narrow if narrow is weight or torch.equal(narrow.to(weight.dtype), weight) else None


def _pack(weight: Tensor, elements: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    panels = _padded(elements).view(-1, TILE_COLUMNS, elements.shape[1]).transpose(1, 2)
    tensors = {"shape": torch.tensor(weight.shape), "panels": panels.clone(memory_format=torch.contiguous_format)}
    return tensors if bias is None else tensors | {"bias": bias.float().contiguous()}


def _pack_int8(weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    values, scale = int8.quantize_weight(weight)
    sums = torch.cat([rows.sum(1, dtype=torch.int32) for rows in values.split(1024)])  # a sum widens all that it reads
    parts = {"scales": scale, "corrections": -ZERO_POINT * sums}
    rounding = {name: _padded(part[:, None]).flatten() for name, part in parts.items()}
    return _pack(weight, values.view(torch.int32), bias) | rounding


def _padded(weight: Tensor) -> Tensor:
    missing = -len(weight) % TILE_COLUMNS
    return functional.pad(weight, (0, 0, 0, missing)) if missing else weight.contiguous()


@cache
def _integer_tile_agrees() -> bool:
    """Checks each height on this processor. The inputs rotate to whole numbers, so that both sides round alike."""
    generator, largest = torch.Generator().manual_seed(0), int8.LARGEST_ACTIVATION
    weight = torch.randn(2 * TILE_COLUMNS, 3 * int8.BLOCK, generator=generator)
    rotated = torch.randint(-largest, largest + 1, (INTEGER_ROWS, weight.shape[1]), generator=generator)
    x = int8.rotate(rotated.index_fill(1, torch.tensor(0), largest)) / int8.BLOCK
    ours, expected = PackedLinear(_pack_int8(weight, None)), int8.Int8Linear(int8.quantize_weight(weight), None)(x)
    if all(torch.allclose(ours(x[:rows]), expected[:rows], atol=1e-3) for rows in range(1, INTEGER_ROWS + 1)):
        return True
    log.warning("The 8-bit kernel (%s) failed its check, so slower PyTorch code runs in its place.", PATH)
    return False


@cache
def _amx_agrees() -> bool:
    """Checks that AMX gives the register tile's bits, since the size of a batch chooses between the two."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (
        torch.randn(rows, 3 * int8.BLOCK, generator=generator) for rows in (2 * TILE_COLUMNS, 2 * amx.SIDE + 1)
    )
    tensors = _pack_int8(weight, None)
    if torch.equal(PackedLinear(tensors, on_amx=True)(x), PackedLinear(tensors, on_amx=False)(x)):
        return True
    log.warning("The 8-bit kernel on AMX failed its check, so the slower one (%s) runs in its place.", PATH)
    return False
