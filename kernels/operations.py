"""The operations of a decoder layer, which each backend implements.

One layer's pool is `keys` [pages, kv_heads, head_dim, page_size] and `values` [pages, kv_heads, page_size, head_dim].
Keys are stored transposed so that both products of attention run along contiguous memory.
"""

from typing import Any, Protocol

from branchwise.kernels.plan import AttentionPlan

Data = Any  # a tensor, or what `Backend.adopt` makes of one. An operation answers in the type of its first argument.


class Linear(Protocol):
    @property
    def nbytes(self) -> int:
        """The memory that its weights and scales take."""

    def __call__(self, x: Data) -> Data: ...


class Operations(Protocol):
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
