"""Runs a Triton kernel only on shapes for which it has agreed with the reference, on this very device."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from branchwise.kernels import fp8, reference
from branchwise.kernels.gpu import attention, rope, rowwise, sampling
from branchwise.kernels.gpu.probes import Probes, require_agreement
from branchwise.kernels.operations import CAUSAL, AttentionOptions, Experts, Linear
from branchwise.kernels.plan import AttentionPlan

log = logging.getLogger(__name__)

_Operation = TypeVar("_Operation", bound=Callable[..., Any])


class CheckedBackend:
    """A shape's first use compiles and checks its kernel, and so waits for the device. Later uses do not.

    After one failure, whatever has not passed yet runs on the reference, which shares the pool's layout. What has
    passed stays in use, since a CUDA graph may hold it.
    """

    adopt = staticmethod(reference.adopt)
    fuse = staticmethod(reference.fuse)
    share_cores = staticmethod(reference.share_cores)
    linear = bf16_linear = staticmethod(reference.linear)
    route = staticmethod(reference.route)
    int8_linear = staticmethod(reference.int8_linear)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.passed: set[tuple[str, tuple[Any, ...]]] = set()
        self.unsupported: set[tuple[int, ...]] = set()
        self.failed = False
        self._probes = Probes(device, dtype)

    def fp8_linear(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> fp8.FP8Linear:
        if fp8.has_fp8_products(weight):
            return fp8.FP8Linear(weight, scale, bias, native=True, quantize=self._quantize_rows)
        return reference.fp8_linear(weight, scale, bias)

    def experts(
        self, gate_up: Linear, down: Linear, count: int, activation: Callable[[Tensor], Tensor] | None = None
    ) -> Experts:
        return reference.experts(gate_up, down, count, activation or self.silu_mul)

    # Triton launches on the current device, whichever holds the tensors: hence `device_of`.

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        with torch.cuda.device_of(x):
            return self._choose("rms_norm", rowwise.rms_norm, reference.rms_norm, x.shape[1])(x, weight, eps)

    def add_rms_norm(self, x: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        with torch.cuda.device_of(x):
            operation = self._choose("add_rms_norm", rowwise.add_rms_norm, reference.add_rms_norm, x.shape[1])
            return operation(x, update, weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        with torch.cuda.device_of(gate_up):
            return self._choose("silu_mul", rowwise.silu_mul, reference.silu_mul, gate_up.shape[1])(gate_up)

    def rope_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan
    ) -> Tensor:
        with torch.cuda.device_of(qkv):
            heads = qkv.shape[1] - 2 * keys.shape[1]
            operation = self._choose_paged("rope_store", rope.rope_store, reference.rope_store, heads, keys)
            return operation(qkv, cos, sin, keys, values, plan)

    def store(self, new_keys: Tensor, new_values: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> None:
        with torch.cuda.device_of(keys):
            operation = self._choose_paged("store", rope.store, reference.store, keys.shape[1], keys)
            operation(new_keys, new_values, keys, values, plan)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan, options: AttentionOptions = CAUSAL
    ) -> Tensor:
        with torch.cuda.device_of(queries):
            variant = bool(options.window), bool(options.soft_cap), options.sinks is not None
            operation = self._choose_paged(
                "attend", attention.attend, reference.attend, queries.shape[1], keys, *variant
            )
            return operation(queries, keys, values, plan, options)

    def capturable(self, heads: int, kv_heads: int, head_dim: int, page_size: int) -> bool:
        """The answer holds only after the model's first pass, which has checked every kernel."""
        return not self.failed and (kv_heads, head_dim, page_size) not in {shape[1:] for shape in self.unsupported}

    def sample(
        self, logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float
    ) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(logits):
            operation = self._choose("sample", sampling.sample, reference.sample, logits.shape[1])
            return operation(logits, keys, temperature, top_k, top_p)

    def _quantize_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(x):
            return self._choose("quantize_rows", rowwise.quantize_rows, fp8.quantize_rows, x.shape[1])(x)

    def _choose_paged(
        self, name: str, kernel: _Operation, plain: _Operation, heads: int, keys: Tensor, *variant: bool
    ) -> _Operation:
        if attention.supports(*(shape := (heads, *keys.shape[1:]))):
            return self._choose(name, kernel, plain, *shape, keys.dtype, *variant)
        if shape not in self.unsupported:
            self.unsupported.add(shape)
            log.warning(
                "No Triton kernel takes %d query heads on %d KV heads of size %d with kv.page_size=%d, so slower "
                "PyTorch code runs attention.",
                *shape,
            )
        return plain

    def _choose(self, name: str, kernel: _Operation, plain: _Operation, *shape: Any) -> _Operation:
        if (name, shape) in self.passed:
            return kernel
        if not self.failed:
            probe = getattr(self._probes, name)
            try:
                require_agreement(probe(kernel, *shape), probe(plain, *shape))
                self.passed.add((name, shape))
            except Exception as error:  # a mismatch, or any fault of the compiler, the driver or the C toolchain
                self.failed = True
                log.warning(
                    "The Triton kernel %s failed its check for the shape %s, so slower PyTorch code runs in place of "
                    "each kernel that has not passed yet. %s: %.400s",
                    *(name, list(shape), type(error).__name__, " ".join(str(error).split())),
                )
        return plain if self.failed else kernel
