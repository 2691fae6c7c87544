"""Reads a checkpoint's linear layers, or one rank's shard of them, and packs them for a device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.models.checkpoint import Weights
from branchwise.kernels.backend import Backend, Data, Linear
from branchwise.kernels.fp8 import E4M3


class Cut(NamedTuple):
    """A slice of a weight [outputs, inputs]."""

    dim: int
    start: int
    length: int


@dataclass(frozen=True)
class Shard:
    cuts: Mapping[str, Cut]  # keyed by the last part of a projection's name, since all layers are sharded alike
    reduce: Callable[[Tensor], None]  # all-reduces a sum in place


@dataclass(frozen=True)
class Projections:
    weights: Weights
    device: torch.device
    dtype: torch.dtype
    backend: Backend
    int8: bool = False
    shard: Shard | None = None

    def linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """Returns one fused linear layer that concatenates the outputs of the named projections."""
        weight = torch.cat([self._part(name, "weight", size, inputs) for name, size in outputs.items()])
        bias = None
        if any(f"{name}.bias" in self.weights for name in outputs):
            bias = self.place(torch.cat([self._part(name, "bias", size) for name, size in outputs.items()]))
        cut = self.cut(next(iter(outputs)))
        summed = cut is not None and cut.dim == 1
        if cut and summed and cut.start:
            bias = None  # the first rank adds it for all
        if weight.dtype == E4M3:
            if self.int8:
                raise InputError(
                    f"{self.weights.name} is in FP8 already, and would be rounded twice. Set quantize to null."
                )
            scale = torch.cat([self._scales(name, size) for name, size in outputs.items()])
            linear = self.backend.fp8_linear(weight.to(self.device), scale.to(self.device, torch.float32), bias)
        elif weight.itemsize < 2 or not weight.is_floating_point():
            raise InputError(f"{self.weights.name} has {weight.dtype} weights, which Branchwise does not implement.")
        else:
            linear = (self.backend.int8_linear if self.int8 else self.backend.linear)(self.place(weight), bias)
        return _Summed(linear, self.shard.reduce) if self.shard and summed else linear

    def cut(self, name: str) -> Cut | None:
        return self.shard.cuts.get(name.rpartition(".")[2]) if self.shard else None

    def place(self, tensor: Tensor) -> Tensor:
        """Copies the tensor to the device, so that the file can change under a running model."""
        return tensor.to(self.device, self.dtype, copy=True)

    def _part(self, name: str, kind: str, *shape: int) -> Tensor:
        return self._slice(name, self.weights.get(f"{name}.{kind}", *shape), is_matrix=kind == "weight")

    def _scales(self, name: str, outputs: int) -> Tensor:
        """Returns a scale for each output channel, repeating that of a whole tensor."""
        if math.prod(self.weights.shape(key := f"{name}.weight_scale")) == 1:
            return self._slice(name, self.weights.get(key).reshape(1, 1).expand(outputs, 1), is_matrix=False)
        return self._part(name, "weight_scale", outputs, 1)

    def _slice(self, name: str, tensor: Tensor, is_matrix: bool) -> Tensor:
        """Slices on the host, so that no device holds a whole matrix. Biases and scales are sliced with the outputs."""
        cut = self.cut(name)
        return tensor.narrow(*cut) if cut and (cut.dim == 0 or is_matrix) else tensor


@dataclass(frozen=True)
class _Summed:
    """A row-parallel linear layer: a matmul over one rank's share of the inputs, then an all-reduce."""

    part: Linear
    reduce: Callable[[Tensor], None]

    @property
    def nbytes(self) -> int:
        return self.part.nbytes

    def __call__(self, x: Data) -> Data:
        self.reduce(torch.as_tensor(result := self.part(x)))
        return result
