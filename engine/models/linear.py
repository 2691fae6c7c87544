"""The quantize and shard passes: makes a backend's linear layers from matrices, or from a rank's part of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.models.cache import DiskCache
from branchwise.engine.models.parameters import Parameters
from branchwise.kernels.backend import Backend, Data, Linear
from branchwise.kernels.fp8 import quantize_rows

_GRAIN = 16  # FP8 matmuls need sizes that are multiples of this


class Cut(NamedTuple):
    """A slice of a weight [outputs, inputs]."""

    dim: int
    start: int
    length: int


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int
    reduce: Callable[[Tensor], None]  # all-reduces a sum in place

    def cut(self, dim: int, size: int, grain: int = _GRAIN) -> Cut:
        """Returns this rank's share of `size`, in whole grains if it has enough of them."""
        grain = grain if size % grain == 0 and size >= grain * self.ranks else 1
        start, end = (-(-size // grain * rank // self.ranks) * grain for rank in (self.rank, self.rank + 1))
        return Cut(dim, start, end - start)

    def gather(self, part: Tensor, start: int, size: int) -> Tensor:
        """Joins the ranks' parts along dimension 1."""
        whole = part.new_zeros(len(part), size, *part.shape[2:])
        whole[:, start : start + part.shape[1]] = part
        self.reduce(whole)
        return whole


class Matrix(NamedTuple):
    """A parameter as a matrix [outputs, inputs]. Experts are stacked along the outputs."""

    name: str
    cut: Cut | None = None
    groups: int = 1  # of outputs, each of which is cut alike
    transposed: bool = False  # as it is stored

    @property
    def bias(self) -> str:
        return self.name.removesuffix("weight") + "bias" if self.name.endswith(".weight") else f"{self.name}_bias"

    def take(self, tensor: Tensor, inputs: bool = True) -> Tensor:
        """Slices on the host, so that no device holds a whole matrix. Biases and scales have no `inputs` to cut."""
        if self.cut and self.cut.dim == 0:
            return torch.unflatten(tensor, 0, (self.groups, -1)).narrow(1, *self.cut[1:]).flatten(0, 1)
        return tensor.narrow(*self.cut) if self.cut and inputs else tensor


@dataclass(frozen=True)
class Projections:
    parameters: Parameters
    device: torch.device
    dtype: torch.dtype
    backend: Backend
    precision: str = "linear"  # the backend's function: linear, bf16_linear or int8_linear
    shard: Shard | None = None
    cache: DiskCache | None = None  # for the CPU kernels' packed weights
    sizes: list[tuple[int, int]] = field(default_factory=list)  # each layer made so far: its weights, and its bytes

    def linear(self, *matrices: Matrix, exact: bool = False) -> Linear:
        """Returns one layer that concatenates the matrices' outputs. An `exact` one is never rounded."""
        precision = "linear" if exact else self.precision
        if self.cache is None:
            linear, size = self._pack(matrices, precision)
        else:
            from branchwise.kernels.cpu.packing import LAYOUT, PackedLinear

            if tensors := self.cache.map(key := (LAYOUT, precision, matrices)):
                size, linear = int(tensors.pop("elements")), PackedLinear(tensors)
            else:
                made, size = self._pack(matrices, precision)
                if isinstance(linear := made, PackedLinear):
                    self._store(key, {**linear.tensors, "elements": torch.tensor(size)})
        self.sizes.append((size, linear.nbytes))
        return linear

    def tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns copies of parameters, as they are stored, so that the file can change under a running model."""
        if self.cache and (tensors := self.cache.map(names)):
            return tensors
        tensors = {name: self.parameters.get(name).to(self.device, copy=True) for name in names}
        self._store(names, tensors)
        return tensors

    def _store(self, key: Any, tensors: Mapping[str, Tensor]) -> None:
        if self.cache and tensors:
            self.parameters.weights.require_unchanged()
            self.cache.store(key, tensors)

    def _pack(self, matrices: Sequence[Matrix], precision: str) -> tuple[Linear, int]:
        parameters, first, bias = self.parameters, matrices[0], None
        if first.bias in parameters and not (first.cut and first.cut.dim == 1 and first.cut.start):  # one rank adds it
            parts = [matrix.take(parameters.get(matrix.bias).flatten(), inputs=False) for matrix in matrices]
            bias = torch.cat(parts).to(self.device, self.dtype)
        stored = [
            (matrix, pair) for matrix in matrices if not matrix.transposed and (pair := parameters.fp8(matrix.name))
        ]
        if len(stored) == len(matrices):
            if precision == "int8_linear":
                raise InputError(
                    f"{parameters.name} is in FP8 already, and would be rounded twice. Set quantize to null."
                )
            weight = torch.cat([matrix.take(values) for matrix, (values, _) in stored])
            scale = torch.cat([matrix.take(scales, inputs=False) for matrix, (_, scales) in stored])
        else:
            parts = [matrix.take(self._read(matrix)) for matrix in matrices]
            weight = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
            if self.device.type == "cpu" or not parameters.is_fp8(first.name):
                if self.cache is None:  # the CPU kernels pack from any float type, and a wider copy would be the peak
                    weight = weight.to(self.device, self.dtype, copy=True)
                return getattr(self.backend, precision)(weight, bias), weight.numel()
            weight, scale = quantize_rows(weight.to(self.device))  # so that it still takes 8 bits on a GPU
        return self.backend.fp8_linear(
            weight.to(self.device), scale.to(self.device, torch.float32), bias
        ), weight.numel()

    def _read(self, matrix: Matrix) -> Tensor:
        weight = self.parameters.get(matrix.name)
        return (weight.mT if matrix.transposed else weight).flatten(0, -2)


@dataclass(frozen=True)
class Summed:
    """A row-parallel linear layer: a matmul over one rank's share of the inputs, then an all-reduce."""

    part: Linear
    reduce: Callable[[Tensor], None]

    @property
    def nbytes(self) -> int:
        return self.part.nbytes

    def __call__(self, x: Data) -> Data:
        self.reduce(torch.as_tensor(result := self.part(x)))
        return result
