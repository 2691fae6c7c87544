"""What a backend offers a model, and the choice of a backend."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from branchwise.kernels import reference
from branchwise.kernels.layer import Layer
from branchwise.kernels.operations import Data, Linear, Operations

__all__ = ["Backend", "Data", "Linear", "select"]

log = logging.getLogger(__name__)


class Backend(Operations, Protocol):
    def adopt(self, tensor: Tensor) -> Data:
        """The same memory, in the type that costs this backend least. `torch.as_tensor` is the way back."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepares `weight` [out, in] for repeated products with [rows, in]."""

    def bf16_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The same, but rounds the input to bf16 if the weight is bf16 and that is faster. Sums stay in fp32."""

    def fp8_linear(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Linear:
        """The same for e4m3 weights with a `scale` [out, 1]. They stay 8-bit, and each row of input is rounded too."""

    def int8_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The same, with the weight and each row of input rounded to integers, as `kernels.int8` does."""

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
