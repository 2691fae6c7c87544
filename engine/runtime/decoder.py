"""The forward pass of a Llama-shaped backbone, over packed rows and paged KV."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.kernels.backend import Backend, Linear, select
from branchwise.kernels.plan import AttentionPlan

Norm = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None  # Qwen3 normalizes each query and key head
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Decoder:
    """Takes the weights of a transformers backbone, fuses its projections and packs them for `device`."""

    def __init__(self, backbone: Any, device: torch.device, dtype: torch.dtype) -> None:
        config, attention = backbone.config, backbone.layers[0].self_attn
        self.device, self.dtype = device, dtype
        self.backend: Backend = select(device, dtype)
        self.width: int = config.hidden_size
        self.kv_shape = KVShape(len(backbone.layers), config.num_key_value_heads, attention.head_dim, dtype)
        self._embeddings = backbone.embed_tokens.weight.detach().to(device)
        self._layers = [self._layer(layer) for layer in backbone.layers]
        self._final_norm = self._norm(backbone.norm)
        # In fp32 whatever the model's dtype: in bf16 the angle at position 1,000 is off by more than a radian.
        self._frequencies = backbone.rotary_emb.inv_freq.to(device, torch.float32)
        self._rope_scale: float = backbone.rotary_emb.attention_scaling

    def forward(
        self, tokens: Tensor, plan: AttentionPlan, store: KVStore, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Stores the rows' KV. Returns their final hidden states, and their residual stream after each layer in `taps`."""
        backend, kv_heads = self.backend, self.kv_shape.kv_heads
        angles = plan.positions[:, None] * self._frequencies
        cos, sin = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        x = self._embeddings[tokens].to(self.dtype)
        tapped = {}
        for number, (layer, keys, values) in enumerate(zip(self._layers, store.keys, store.values, strict=True), 1):
            qkv = layer.qkv(layer.attention_norm(x)).view(len(x), -1, self.kv_shape.head_dim)
            if layer.head_norms:
                parts = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads : -kv_heads]
                for part, norm in zip(parts, layer.head_norms, strict=True):
                    part.copy_(norm(part.flatten(0, 1)).view_as(part))
            queries = backend.rope_store(qkv, cos, sin, keys, values, plan)
            x += layer.out(backend.attend(queries, keys, values, plan).flatten(1))
            x += layer.down(backend.silu_mul(layer.gate_up(layer.mlp_norm(x))))
            if number in taps:
                tapped[number] = x.clone()
        return self._final_norm(x), [tapped[number] for number in taps]

    def fuse(self, *projections: Any) -> Linear:
        """One product that gives the outputs of all the projections, side by side."""
        weight = torch.cat([projection.weight.detach() for projection in projections])
        biases = [projection.bias for projection in projections]
        bias = None if biases[0] is None else self._place(torch.cat(biases))
        return self.backend.linear(self._place(weight), bias)

    def _layer(self, layer: Any) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        has_head_norms = hasattr(attention, "q_norm")
        return Layer(
            attention_norm=self._norm(layer.input_layernorm),
            qkv=self.fuse(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=(self._norm(attention.q_norm), self._norm(attention.k_norm)) if has_head_norms else None,
            out=self.fuse(attention.o_proj),
            mlp_norm=self._norm(layer.post_attention_layernorm),
            gate_up=self.fuse(mlp.gate_proj, mlp.up_proj),
            down=self.fuse(mlp.down_proj),
        )

    def _norm(self, module: Any) -> Norm:
        weight, eps, backend = self._place(module.weight), module.variance_epsilon, self.backend
        return lambda x: backend.rms_norm(x, weight, eps)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)
