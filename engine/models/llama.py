"""The forward pass of a Llama-shaped backbone, over packed rows and paged KV."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.engine.models import checkpoint
from branchwise.engine.models.architectures import LayerSpec, layer_specs
from branchwise.engine.models.linear import Projections
from branchwise.kernels.backend import Data
from branchwise.kernels.layer import Layer
from branchwise.kernels.plan import AttentionPlan

EMBEDDINGS = "model.embed_tokens"


class Decoder:
    """Reads a checkpoint's backbone, fuses its projections and packs them. With a shard, it is one rank's part."""

    def __init__(self, config: Any, source: Projections) -> None:
        device, dtype, weights = source.device, source.dtype, source.weights
        self.device, self.dtype, self.backend = device, dtype, source.backend
        self._config, self._source, self.linear = config, source, source.linear
        self.width: int = config.hidden_size
        head_dim = checkpoint.head_dim(config)
        kv_heads = cut.length // head_dim if (cut := source.cut("k_proj")) else config.num_key_value_heads
        self.kv_shape = KVShape(config.num_hidden_layers, kv_heads, head_dim, dtype)
        self._embeddings = weights.get(f"{EMBEDDINGS}.weight", config.vocab_size, self.width).to(device, copy=True)
        norms = [f"model.layers.{index}.input_layernorm" for index in range(config.num_hidden_layers)] + ["model.norm"]
        self._first_norm = self._norm(norms[0], self.width)
        specs = layer_specs(config)
        self._layers = [self._layer(f"model.layers.{n}", spec, norms[n + 1]) for n, spec in enumerate(specs)]
        self._rotates = [spec.rope for spec in specs]
        self._fused = [self.backend.fuse(layer) for layer in self._layers]
        frequencies, self._rope_scale = _rope(config, head_dim)
        self._frequencies = frequencies.to(device)  # in fp32: in bf16 the angle at position 1,000 is off by a radian

    @property
    def projection_bytes(self) -> int:
        """The memory that the layers' matrices take."""
        return sum(part.nbytes for layer in self._layers for part in (layer.qkv, layer.out, layer.gate_up, layer.down))

    @property
    def weight_bits(self) -> int:
        """The bits per weight of the layers' matrices in memory, excluding scales and padding."""
        inner = cut.length if (cut := self._source.cut("up_proj")) else self._config.intermediate_size
        bits = 8 * self._layers[0].gate_up.nbytes // (2 * inner * self.width)
        return 1 << int(bits).bit_length() - 1

    def capturable(self, store: KVStore) -> bool:
        return self.backend.capturable(self._config.num_attention_heads, *store.keys.shape[2:])

    def forward(
        self, tokens: Tensor, plan: AttentionPlan, store: KVStore, taps: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Stores the rows' KV. Returns their final hidden states, and their residual stream after each tapped layer."""
        backend, angles = self.backend, plan.positions[:, None] * self._frequencies
        waves = {True: [backend.adopt(wave * self._rope_scale) for wave in (angles.cos(), angles.sin())]}
        if not all(self._rotates):  # a layer with no RoPE turns by an angle of zero, so it needs no kernel of its own
            waves[False] = [backend.adopt(torch.ones_like(angles)), backend.adopt(torch.zeros_like(angles))]
        x, tapped = backend.adopt(self._embeddings[tokens].to(self.dtype)), {}
        layers = zip(self._fused, self._rotates, backend.adopt(store.keys), backend.adopt(store.values), strict=True)
        normal = backend.rms_norm(x, self._first_norm, self._config.rms_norm_eps)
        for number, (layer, rotates, keys, values) in enumerate(layers, 1):
            cos, sin = waves[rotates]
            normal = layer(x, normal, cos, sin, keys, values, plan)
            if number in taps:
                tapped[number] = torch.as_tensor(x).clone()
        return torch.as_tensor(normal), [tapped[number] for number in taps]

    def _layer(self, name: str, spec: LayerSpec, next_norm: str) -> Layer:
        attention, mlp, head_dim = f"{name}.self_attn", f"{name}.mlp", self.kv_shape.head_dim
        queries, keys = self._config.num_attention_heads * head_dim, self._config.num_key_value_heads * head_dim
        inner = self._config.intermediate_size
        head_norms = None
        if spec.head_norms:
            head_norms = self._norm(f"{attention}.q_norm", head_dim), self._norm(f"{attention}.k_norm", head_dim)
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        return Layer(
            backend=self.backend,
            qkv=self.linear(self.width, qkv),
            head_norms=head_norms,
            out=self.linear(queries, {f"{attention}.o_proj": self.width}),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", self.width),
            gate_up=self.linear(self.width, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}),
            down=self.linear(inner, {f"{mlp}.down_proj": self.width}),
            next_norm=self._norm(next_norm, self.width),
            eps=self._config.rms_norm_eps,
        )

    def _norm(self, name: str, width: int) -> Data:
        return self.backend.adopt(self._source.place(self._source.weights.get(f"{name}.weight", width)))


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    """Returns the RoPE frequency of each pair of dimensions, and the scale of cos and sin."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
