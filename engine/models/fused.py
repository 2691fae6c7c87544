"""The fuse pass: layers of a shape that `kernels.layer` has run as one call each, in a tenth of the host's time.

`describe` reads that shape off transformers' modules. It is remembered with the model's check, so a later load imports
no model code.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.engine.models.decoder import Decoder, Stage
from branchwise.engine.models.linear import Cut, Matrix, Projections, Shard, Summed
from branchwise.kernels.backend import Data, Linear
from branchwise.kernels.layer import Layer, Router
from branchwise.kernels.operations import AttentionOptions
from branchwise.kernels.plan import AttentionPlan

if TYPE_CHECKING:
    from branchwise.engine.models.skeleton import Skeleton

# A short check cannot show that a layer has no rare step, such as a clamp, so only families that were read are fused.
_WITHOUT_WINDOWS = "llama", "olmo2", "olmoe", "granite", "granitemoe"
_FAMILIES = *_WITHOUT_WINDOWS, "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"


class LayerParts(NamedTuple):
    """The names of a layer's parameters, in the places that `Layer` has for them, and its constants."""

    input_norm: list[str]
    qkv: list[str]
    head_norms: list[str]
    out: list[str]
    mlp_norm: list[str]
    router: list[str]
    gate_up: list[str]
    down: list[str]
    output_norms: list[str]
    routing: tuple[int, int, bool] | None  # as `Router` has it
    scale: float
    window: int | None
    rope: bool


class Fusion(NamedTuple):
    layers: list[LayerParts]
    embeddings: str
    final_norm: str
    head: str
    frequencies: list[float]  # RoPE's, of each pair of dimensions
    rope_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    splits: bool  # the layers can be sharded by heads and inner width, with two all-reduces each

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Fusion":
        return cls([LayerParts(*layer) for layer in fields[0]], *fields[1:])


def describe(skeleton: "Skeleton") -> Fusion | None:
    """Returns None unless every layer has the fused shape."""
    body, config = skeleton.body, skeleton.body.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu" or getattr(config, "clip_qkv", None):
        return None
    skeleton.compute_buffers(rope := body.rotary_emb, torch.device("cpu"))
    attention: Any = skeleton.layers[0].self_attn
    if 2 * len(rope.inv_freq) != attention.head_dim:
        return None
    per_head = not hasattr(attention, "q_norm") or len(attention.q_norm.weight) == attention.head_dim
    return Fusion(
        layers=[_describe_layer(skeleton, index) for index in range(len(skeleton.layers))],
        embeddings=skeleton.name(body.get_input_embeddings()),
        final_norm=skeleton.name(body.norm),
        head=skeleton.name(skeleton.model.get_output_embeddings()),
        frequencies=rope.inv_freq.tolist(),
        rope_scale=float(rope.attention_scaling),
        embedding_scale=getattr(body, "embedding_multiplier", 1.0),
        residual_scale=getattr(skeleton.layers[0], "residual_multiplier", 1.0),
        logit_divisor=getattr(config, "logits_scaling", 1.0),
        splits=per_head and hasattr(attention, "q_proj") and not skeleton.experts,
    )


def _describe_layer(skeleton: "Skeleton", index: int) -> LayerParts:
    def weights(parent: Any, *names: str) -> list[str]:
        return [skeleton.name(getattr(parent, name)) for name in names if hasattr(parent, name)]

    layer: Any = skeleton.layers[index]
    config, attention = skeleton.body.config, layer.self_attn
    mlp = getattr(layer, "mlp", None) or layer.block_sparse_moe
    gate_up, down, routing = weights(mlp, "gate_up_proj", "gate_proj", "up_proj"), weights(mlp, "down_proj"), None
    if router := getattr(mlp, "router", None) or getattr(mlp, "gate", None):
        gate_up, down = ([skeleton.name(mlp.experts, name)] for name in ("gate_up_proj", "down_proj"))
        routing = router.num_experts, router.top_k, getattr(router, "norm_topk_prob", True)
    norms_first, types = hasattr(layer, "input_layernorm"), getattr(config, "layer_types", None)
    slides = config.model_type not in _WITHOUT_WINDOWS and (not types or types[index] == "sliding_attention")
    return LayerParts(
        input_norm=weights(layer, "input_layernorm"),
        qkv=weights(attention, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        head_norms=weights(attention, "q_norm", "k_norm"),
        out=weights(attention, "o_proj"),
        mlp_norm=weights(layer, "post_attention_layernorm") if norms_first else [],
        router=weights(mlp, "router", "gate"),
        gate_up=gate_up,
        down=down,
        output_norms=[] if norms_first else weights(layer, "post_attention_layernorm", "post_feedforward_layernorm"),
        routing=routing,
        scale=attention.scaling,
        window=getattr(config, "sliding_window", None) if slides else None,
        rope=bool(getattr(attention, "use_rope", True)),
    )


class FusedDecoder(Decoder):
    def __init__(self, fusion: Fusion, source: Projections, stage: Stage) -> None:
        super().__init__(source, stage)
        config, parts = source.parameters.config.get_text_config(), [fusion.layers[index] for index in stage.layers]
        self._fusion, self._eps = fusion, config.rms_norm_eps
        self.heads, self.width, self.stream_width = config.num_attention_heads, config.hidden_size, config.hidden_size
        head_dim = 2 * len(fusion.frequencies)
        self._cuts = _cuts(source.shard, config, head_dim) if source.shard else {}
        kv_heads = self._cuts["k_proj"].length // head_dim if source.shard else config.num_key_value_heads
        self.kv_shape = KVShape(len(parts), kv_heads, head_dim, self.dtype)
        self._frequencies = torch.tensor(fusion.frequencies, device=self.device)
        self._rotates = [layer.rope for layer in parts]
        if stage.layers[0] == 0:
            self._embeddings = source.tensors([fusion.embeddings])[fusion.embeddings]
        between = [*(layer.input_norm for layer in parts), [fusion.final_norm] if stage.last else []]
        within = [layer.head_norms + layer.mlp_norm + layer.output_norms for layer in parts]
        stored = source.tensors([name for names in between + within for name in names])
        self._norms = {name: self.backend.adopt(weight.to(self.dtype)) for name, weight in stored.items()}
        self._first_norm = self._norm(between[0])
        layers = (self._layer(source, layer, norm) for layer, norm in zip(parts, between[1:], strict=True))
        self._layers = [self.backend.fuse(layer) for layer in layers]

    def forward(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        store: KVStore,
        taps: Sequence[int] = (),
        stream: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        backend, fusion, angles = self.backend, self._fusion, plan.positions[:, None] * self._frequencies
        waves = {True: [backend.adopt(wave * fusion.rope_scale) for wave in (angles.cos(), angles.sin())]}
        if not all(self._rotates):  # a layer with no RoPE turns by an angle of zero, so it needs no kernel of its own
            waves[False] = [backend.adopt(torch.ones_like(angles)), backend.adopt(torch.zeros_like(angles))]
        if stream is None:
            stream = self._embeddings[tokens].to(self.dtype)
            if fusion.embedding_scale != 1:
                stream *= fusion.embedding_scale
        x, tapped = backend.adopt(stream), {}
        normal = x if self._first_norm is None else backend.rms_norm(x, self._first_norm, self._eps)
        pools = backend.adopt(store.keys), backend.adopt(store.values)
        for index, layer, rotates, keys, values in zip(
            self.stage.layers, self._layers, self._rotates, *pools, strict=True
        ):
            cos, sin = waves[rotates]
            normal = layer(x, normal, cos, sin, keys, values, plan)
            if index + 1 in taps:
                tapped[index + 1] = torch.as_tensor(x).clone()
        return torch.as_tensor(normal), [tapped[number] for number in taps if number in tapped]

    def _layer(self, source: Projections, parts: LayerParts, next_norm: list[str]) -> Layer:
        def linear(names: list[str]) -> Linear:
            if not (shard := source.shard):
                return source.linear(*map(Matrix, names))
            cuts = [self._cuts[name.split(".")[-2]] for name in names]
            part = source.linear(*map(Matrix, names, cuts))
            return Summed(part, shard.reduce) if cuts[0].dim == 1 else part

        def pair(names: list[str]) -> tuple[Data, Data] | None:
            return (self._norms[names[0]], self._norms[names[1]]) if names else None

        return Layer(
            backend=self.backend,
            qkv=linear(parts.qkv),
            head_norms=pair(parts.head_norms),
            attention=AttentionOptions(parts.scale, parts.window),
            out=linear(parts.out),
            mlp_norm=self._norm(parts.mlp_norm),
            router=Router(source.linear(Matrix(parts.router[0]), exact=True), *parts.routing)
            if parts.routing
            else None,
            gate_up=linear(parts.gate_up),
            down=linear(parts.down),
            output_norms=pair(parts.output_norms),
            next_norm=self._norm(next_norm),
            residual_scale=self._fusion.residual_scale,
            eps=self._eps,
        )

    def _norm(self, names: list[str]) -> Data | None:
        return self._norms[names[0]] if names else None


def _cuts(shard: Shard, config: Any, head_dim: int) -> dict[str, Cut]:
    """Returns a rank's slice of each projection: its KV heads with their query heads, and its share of the MLP."""
    _, start, count = shard.cut(0, config.num_key_value_heads, grain=1)
    group = config.num_attention_heads // config.num_key_value_heads
    keys, queries = (Cut(0, start * size, count * size) for size in (head_dim, group * head_dim))
    inner = shard.cut(0, config.intermediate_size)
    attention = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries._replace(dim=1)}
    return attention | {"gate_proj": inner, "up_proj": inner, "down_proj": inner._replace(dim=1)}


def fused_head(fusion: Fusion, source: Projections) -> Callable[[Tensor], Tensor]:
    linear = source.linear(Matrix(fusion.head))
    return linear if fusion.logit_divisor == 1 else lambda hidden: linear(hidden / fusion.logit_divisor)
