"""The operations of a decoder layer, and the choice of their implementation.

One layer's pool is `keys` [pages, kv_heads, head_dim, page_size] and `values` [pages, kv_heads, page_size, head_dim].
Keys are stored transposed so that both products of attention run along contiguous memory.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from branchwise.kernels import reference
from branchwise.kernels.layer import Layer
from branchwise.kernels.plan import AttentionPlan

log = logging.getLogger(__name__)

Data = Any  # a tensor, or what `Backend.adopt` makes of one. An operation answers in the type of its first argument.


class Linear(Protocol):
    @property
    def nbytes(self) -> int:
        """The memory that its weights and scales take."""

    def __call__(self, x: Data) -> Data: ...


class Backend(Protocol):
    def adopt(self, tensor: Tensor) -> Data:
        """The same memory, in the type that costs this backend least. `torch.as_tensor` is the way back."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepares `weight` [out, in] for repeated products with [rows, in]."""

    def fp8_linear(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Linear:
        """The same for e4m3 weights with a `scale` [out, 1]. They stay 8-bit, and each row of input is rounded too."""

    def int8_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The same, with the weight and each row of input rounded to integers, as `kernels.int8` does."""

    def rms_norm(self, x: Data, weight: Data, eps: float) -> Data:
        """Normalizes each row of `x` [rows, width]."""

    def add_rms_norm(self, x: Data, update: Data, weight: Data, eps: float) -> Data:
        """Adds `update` to the contiguous residual stream `x` in place, and returns the sum normalized."""

    def silu_mul(self, gate_up: Data) -> Data:
        """silu(gate) * up, for the two halves of each row."""

    def rope_store(self, qkv: Data, cos: Data, sin: Data, keys: Data, values: Data, plan: AttentionPlan) -> Data:
        """Rotates queries and keys, writes keys and values into their pages, and returns the queries.

        `qkv` is [rows, heads + 2 * kv_heads, head_dim]; `cos` and `sin` are [rows, head_dim / 2].
        """

    def attend(self, queries: Data, keys: Data, values: Data, plan: AttentionPlan) -> Data:
        """Causal attention of `queries` [rows, heads, head_dim] over each row's branch. Unused slots may hold NaN."""

    def fuse(self, layer: Layer) -> Callable[..., Data]:
        """What to call in the layer's place: the layer itself, unless there is a faster way to its result."""

    def share_cores(self) -> AbstractContextManager[None]:
        """Within it, the operations leave alone the cores that other processes keep busy."""

    def capturable(self, heads: int, kv_heads: int, head_dim: int, page_size: int) -> bool:
        """Whether a pass of this shape takes padding rows and reads no plan on the host, as a CUDA graph needs."""

    def sample(
        self, logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float
    ) -> tuple[Tensor, Tensor]:
        """A token for each row, as `kernels.sampling` draws it, and its log-probability."""


def select(device: torch.device, dtype: torch.dtype) -> Backend:
    """The fastest backend that computes in `dtype` on `device`."""
    if device.type == "cpu" and dtype == torch.float32:
        from branchwise.kernels import cpu  # Numba is slow to import, and absent from some GPU images

        return cpu
    if device.type != "cpu" and dtype in (torch.float16, torch.bfloat16):
        return _triton(device, dtype)
    return _no_kernels(device.type, dtype)


@cache
def _no_kernels(device: str, dtype: torch.dtype) -> Backend:
    log.warning("There are no kernels for %s on %s, so slower PyTorch code runs in their place.", dtype, device)
    return reference


@cache  # a generator and its verifier share the checks, and the warning
def _triton(device: torch.device, dtype: torch.dtype) -> Backend:
    try:
        from branchwise.kernels.gpu.checked import CheckedBackend
    except Exception as error:  # Triton is missing, or its native library does not load
        log.warning("Triton cannot be loaded (%s), so slower PyTorch code runs in place of its kernels.", error)
        return reference
    return CheckedBackend(device, dtype)
