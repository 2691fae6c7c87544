"""One layer of a Llama-shaped decoder, as a sequence of a backend's operations."""

from dataclasses import dataclass

from branchwise.kernels.operations import Data, Linear, Operations
from branchwise.kernels.plan import AttentionPlan


@dataclass(frozen=True)
class Layer:
    """It ends with the next layer's norm, into which its last addition is fused."""

    backend: Operations
    qkv: Linear
    head_norms: tuple[Data, Data] | None  # Qwen3 normalizes each query and key head
    out: Linear
    mlp_norm: Data
    gate_up: Linear
    down: Linear
    next_norm: Data
    eps: float

    def __call__(
        self, x: Data, normal: Data, cos: Data, sin: Data, keys: Data, values: Data, plan: AttentionPlan
    ) -> Data:
        """Adds to the residual stream `x`, whose `normal` form it is given, and returns the new one."""
        backend, rows, (_, kv_heads, _, head_dim) = self.backend, len(x), values.shape
        qkv = self.qkv(normal).reshape(rows, -1, head_dim)
        if self.head_norms:
            parts = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads : -kv_heads]
            for part, norm in zip(parts, self.head_norms, strict=True):
                part[:] = backend.rms_norm(part.reshape(-1, head_dim), norm, self.eps).reshape(part.shape)
        queries = backend.rope_store(qkv, cos, sin, keys, values, plan)
        attended = backend.attend(queries, keys, values, plan).reshape(rows, -1)
        normal = backend.add_rms_norm(x, self.out(attended), self.mlp_norm, self.eps)
        return backend.add_rms_norm(x, self.down(backend.silu_mul(self.gate_up(normal))), self.next_norm, self.eps)
