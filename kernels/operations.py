"""The operations of a decoder layer, which each backend implements.

One layer's pool is `keys` [pages, kv_heads, head_dim, page_size] and `values` [pages, kv_heads, page_size, head_dim].
Keys are stored transposed so that both products of attention run along contiguous memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from branchwise.kernels.plan import AttentionPlan

Data = Any  # a tensor, or what `Backend.adopt` makes of one. An operation answers in the type of its first argument.


class AttentionOptions(NamedTuple):
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    window: int | None = None  # how many positions a row sees, its own included
    soft_cap: float | None = None  # scaled scores become soft_cap * tanh(score / soft_cap)
    sinks: Data | None = None  # [heads] in fp32: one more score in each head's softmax, which has no value


CAUSAL = AttentionOptions()


class Linear(Protocol):
    @property
    def nbytes(self) -> int:
        """The memory that its weights and scales take."""

    def __call__(self, x: Data) -> Data: ...


class Experts(Protocol):
    def __call__(self, x: Data, chosen: Data, weights: Data) -> Data:
        """Returns the weighted sum of each row's experts. `chosen` (int64) and `weights` are [rows, top_k]."""


class Operations(Protocol):
    def rms_norm(self, x: Data, weight: Data, eps: float) -> Data:
        """Normalizes each row of `x` [rows, width]."""

    def add_rms_norm(self, x: Data, update: Data, weight: Data, eps: float) -> Data:
        """Adds `update` to the contiguous residual stream `x` in place, and returns the sum normalized."""

    def silu_mul(self, gate_up: Data) -> Data:
        """Returns silu(gate) * up, for the two halves of each row."""

    def rope_store(self, qkv: Data, cos: Data, sin: Data, keys: Data, values: Data, plan: AttentionPlan) -> Data:
        """Rotates queries and keys, writes keys and values into their pages, and returns the queries.

        `qkv` is [rows, heads + 2 * kv_heads, head_dim]; `cos` and `sin` are [rows, head_dim / 2].
        """

    def store(self, new_keys: Data, new_values: Data, keys: Data, values: Data, plan: AttentionPlan) -> None:
        """Writes keys and values [rows, kv_heads, head_dim] into their pages, as they are."""

    def attend(
        self, queries: Data, keys: Data, values: Data, plan: AttentionPlan, options: AttentionOptions = CAUSAL
    ) -> Data:
        """Causal attention of `queries` [rows, heads, head_dim] over each row's branch. Unused slots may hold NaN."""

    def route(self, logits: Data, top_k: int, normalize: bool) -> tuple[Data, Data]:
        """Returns each row's `top_k` experts and their softmax weights: among themselves if `normalize`, else all."""

    def experts(
        self, gate_up: Linear, down: Linear, count: int, activation: Callable[[Tensor], Tensor] | None = None
    ) -> Experts:
        """Makes `count` MLPs of two of this backend's linear layers, whose outputs are the experts' in turn.

        Their weights are [count * 2 * inner, width] and [count * width, inner]. The default activation is `silu_mul`.
        """
