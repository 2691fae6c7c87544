"""One layer of a decoder, as a sequence of a backend's operations."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from branchwise.kernels.operations import CAUSAL, AttentionOptions, Data, Experts, Linear, Operations
from branchwise.kernels.plan import AttentionPlan


class Router(NamedTuple):
    """Chooses `top_k` of `count` experts for each row, as `Operations.route` does."""

    logits: Linear
    count: int  # type: ignore[assignment]  # hides tuple.count
    top_k: int
    normalize: bool = True


@dataclass(frozen=True)
class Layer:
    """Attention with RoPE, then a SwiGLU MLP or a mixture of them.

    It ends with the next layer's norm, into which its last addition is fused. A norm that is None is left out.
    """

    backend: Operations
    qkv: Linear
    head_norms: tuple[Data, Data] | None  # of queries and keys, each as long as one head or as all of them
    out: Linear
    mlp_norm: Data | None
    gate_up: Linear
    down: Linear
    next_norm: Data | None
    eps: float
    attention: AttentionOptions = CAUSAL
    output_norms: tuple[Data, Data] | None = None  # of attention's output and the MLP's, before they are added
    residual_scale: float = 1.0  # multiplies both outputs
    router: Router | None = None  # with one, `gate_up` and `down` are the experts' stacked matrices

    def __call__(
        self, x: Data, normal: Data, cos: Data, sin: Data, keys: Data, values: Data, plan: AttentionPlan
    ) -> Data:
        """Adds to the residual stream `x`, whose `normal` form it is given, and returns the new one."""
        backend, rows, (_, kv_heads, _, head_dim) = self.backend, len(x), values.shape
        qkv = self.qkv(normal).reshape(rows, -1, head_dim)
        if self.head_norms:
            parts = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads : -kv_heads]
            for part, norm in zip(parts, self.head_norms, strict=True):
                part[:] = backend.rms_norm(part.reshape(-1, len(norm)), norm, self.eps).reshape(part.shape)
        queries = backend.rope_store(qkv, cos, sin, keys, values, plan)
        attended = backend.attend(queries, keys, values, plan, self.attention).reshape(rows, -1)
        attention_norm, output_norm = self.output_norms or (None, None)
        normal = self._add(x, self.out(attended), attention_norm, self.mlp_norm)
        return self._add(x, self._mlp(normal), output_norm, self.next_norm)

    def _mlp(self, x: Data) -> Data:
        if self.router is None:
            return self.down(self.backend.silu_mul(self.gate_up(x)))
        logits, _, top_k, normalize = self.router
        return self._experts(x, *self.backend.route(logits(x), top_k, normalize))

    @cached_property
    def _experts(self) -> Experts:
        assert self.router
        return self.backend.experts(self.gate_up, self.down, self.router.count)

    def _add(self, x: Data, update: Data, update_norm: Data | None, sum_norm: Data | None) -> Data:
        if update_norm is not None:
            update = self.backend.rms_norm(update, update_norm, self.eps)
        if self.residual_scale != 1:
            update *= self.residual_scale
        if sum_norm is not None:
            return self.backend.add_rms_norm(x, update, sum_norm, self.eps)
        x += update
        return x
