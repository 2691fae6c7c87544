"""Small inputs on which a kernel must agree with the reference before it is trusted with a shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from branchwise.kernels.fp8 import E4M3
from branchwise.kernels.operations import AttentionOptions
from branchwise.kernels.plan import AttentionPlan, Segment

Operation = Callable[..., Any]

# Absolute and relative. A few roundings for 16 bits, and one step for e4m3, where a tie may fall either way.
_TOLERANCES = {torch.int64: 0, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 3e-2, E4M3: 0.13}
_PREFIX_TOKENS = 640  # long enough to be split


def require_agreement(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = _TOLERANCES[theirs.dtype]
        torch.testing.assert_close(ours.float(), theirs.float(), atol=tolerance, rtol=tolerance)


@dataclass(frozen=True)
class Probes:
    """Each method runs an operation of its name, on the same inputs every time, and returns all that it wrote."""

    device: torch.device
    dtype: torch.dtype

    def rms_norm(self, operation: Operation, width: int) -> list[Tensor]:
        x, weight = self._noise((3, width), (width,))
        return [operation(x * 5, weight, 1e-5)]

    def add_rms_norm(self, operation: Operation, width: int) -> list[Tensor]:
        x, update, weight = self._noise((3, width), (3, width), (width,))
        return [operation(x, update, weight, 1e-5), x]

    def sample(self, operation: Operation, vocabulary: int) -> list[Tensor]:
        """The leading logits are distinct, since the reference ranks equal ones in no fixed order."""
        places = torch.rand(8, vocabulary, generator=torch.Generator().manual_seed(0)).argsort()
        logits, keys = (-places.clamp_max(200) / 8).to(self.device, self.dtype), torch.arange(8, device=self.device)
        settings = (0, None, 1.0), (3.0, 5, 1.0), (1.0, None, 0.7), (2.0, 9, 0.8), (1.0, None, 1.0)
        return [result for each in settings for result in operation(logits, keys, *each)]

    def silu_mul(self, operation: Operation, width: int) -> list[Tensor]:
        return [operation(*self._noise((3, width)))]

    def quantize_rows(self, operation: Operation, width: int) -> list[Tensor]:
        return list(operation(*self._noise((3, width))))

    def rope_store(
        self, operation: Operation, heads: int, kv_heads: int, head_dim: int, page_size: int, stored: torch.dtype
    ) -> list[Tensor]:
        plan, pool = self._writes(page_size), self._pool(4, kv_heads, head_dim, page_size, stored)
        qkv, angles = self._noise((4, heads + 2 * kv_heads, head_dim), (4, head_dim // 2))
        return [operation(qkv, angles.float().cos(), angles.float().sin(), *pool, plan), *pool]

    def store(
        self, operation: Operation, heads: int, kv_heads: int, head_dim: int, page_size: int, stored: torch.dtype
    ) -> list[Tensor]:
        pool = self._pool(4, kv_heads, head_dim, page_size, stored)
        operation(*self._noise((4, kv_heads, head_dim), (4, kv_heads, head_dim)), *pool, self._writes(page_size))
        return pool

    def attend(
        self,
        operation: Operation,
        heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        stored: torch.dtype,
        window: bool = False,
        soft_cap: bool = False,
        sinks: bool = False,
    ) -> list[Tensor]:
        """Three levels of sharing, a prefill across a page boundary, and a second tree."""
        prefix = list(range(6, 6 + _PREFIX_TOKENS // page_size))[::-1]
        runs = [
            Segment([*prefix, 0, 1], _PREFIX_TOKENS + page_size, 1),
            Segment([*prefix, 0, 2], _PREFIX_TOKENS + 2 * page_size - 1, 1),
            Segment([*prefix, 3, 4], _PREFIX_TOKENS + page_size - 2, 4),
            Segment([5], 0, 3),
        ]
        pool = self._pool(6 + len(prefix), kv_heads, head_dim, page_size, stored)
        queries, noise = self._noise((9, heads, head_dim), (heads,))
        # Sharp attention: an even mean of so many values would be near 0, whichever of them were read.
        scale = 4 * head_dim**-0.5
        options = AttentionOptions(
            scale, 200 if window else None, 12 if soft_cap else None, 10 + noise.float() if sinks else None
        )
        return [operation(queries, *pool, AttentionPlan.of(runs, self.device), options)]

    def _writes(self, page_size: int) -> AttentionPlan:
        return AttentionPlan.of([Segment([3, 1], page_size - 1, 3), Segment([2], 0, 1)], self.device)

    def _pool(self, pages: int, kv_heads: int, head_dim: int, page_size: int, stored: torch.dtype) -> list[Tensor]:
        shapes = (pages, kv_heads, head_dim, page_size), (pages, kv_heads, page_size, head_dim)
        return [part.to(stored) for part in self._noise(*shapes, seed=1)]

    def _noise(self, *shapes: tuple[int, ...], seed: int = 0) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).to(self.device, self.dtype) for shape in shapes]
