"""The sizes of a model's parts, from its config alone. Memory is planned on them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from branchwise.engine.errors import UnsupportedModelError
from branchwise.engine.models import checkpoint


class Matrix(NamedTuple):
    inputs: int
    outputs: int
    name: str  # of its module, within the text decoder
    experts: int = 0  # how many are stacked, if it is an expert's

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * max(1, self.experts)


@dataclass(frozen=True)
class LayerSizes:
    matrices: list[Matrix]  # with no router
    norms: list[int]  # the lengths of their weights
    parameters: int


@dataclass(frozen=True)
class Sizes:
    layers: list[LayerSizes]
    embeddings: int  # the parameters outside the layers, but for the head's
    head: int  # the output head's parameters, even if it is tied
    active_parameters: int  # that a token passes through
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    top_k: int  # the experts that a token uses, or 0

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        """Takes the whole config, and builds the model on the meta device."""
        from branchwise.engine.models.skeleton import Skeleton  # which imports transformers' model code

        try:
            skeleton = Skeleton(config)
        except UnsupportedModelError as error:
            raise checkpoint.refusal(config.name_or_path or "The model", config.model_type, str(error)) from error
        text, names = skeleton.body.config, {module: name for name, module in skeleton.body.named_modules()}
        layers = [_layer_sizes(skeleton, layer, names) for layer in skeleton.layers]
        configs = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
        heads, kv_heads, head_dim = map(max, zip(*map(_attention_shape, configs), strict=True))  # as the pool has it
        return cls(
            layers=layers,
            embeddings=_count(skeleton.body) - sum(layer.parameters for layer in layers),
            head=_count(skeleton.model.get_output_embeddings()),
            active_parameters=skeleton.parameters(active=True),
            width=text.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            top_k=skeleton.top_k if skeleton.experts else 0,
        )


def _attention_shape(config: Any) -> tuple[int, int, int]:
    """Returns the query heads, the KV heads and their size. Latent keys are stored expanded."""
    heads = config.num_attention_heads
    if latent := getattr(config, "qk_head_dim", None):
        return heads, heads, latent
    kv_heads = getattr(config, "num_key_value_heads", None) or (1 if getattr(config, "multi_query", False) else heads)
    return heads, kv_heads, checkpoint.head_dim(config)


def _layer_sizes(skeleton: Any, layer: Any, names: dict[Any, str]) -> LayerSizes:
    matrices = []
    for linear in skeleton.linears(layer):
        inputs = getattr(linear, "in_features", None) or linear.nx  # Conv1D's name for it
        matrices.append(Matrix(inputs, linear.weight.numel() // inputs, names[linear]))
    for experts in set(skeleton.experts).intersection(layer.modules()):
        for count, *sides in (weight.shape for weight in experts.parameters() if weight.ndim == 3):
            inputs, outputs = sides if experts.is_transposed else reversed(sides)
            matrices.append(Matrix(inputs, outputs, names[experts], count))
    norms = [len(weight) for name, weight in layer.named_parameters() if weight.ndim == 1 and name.endswith("weight")]
    return LayerSizes(matrices, norms, _count(layer))


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
