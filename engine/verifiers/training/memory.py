"""The memory that a rank needs, calculated from the backbone's config alone."""

from dataclasses import astuple, dataclass
from typing import Any

from branchwise.engine.models.checkpoint import head_dim
from branchwise.engine.verifiers.training.attention import BLOCK
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.zero import LIVE_PARAMETERS, REDUCE_BUCKET, SUB_GROUP

GIB = 2**30
_FP32 = 4


@dataclass(frozen=True)
class Footprint:
    """One rank's bytes. The parts peak at different times, so their sum errs high."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    offloaded: int  # in host memory

    @property
    def total(self) -> int:
        """Bytes on the device, plus a tenth for allocator fragmentation and 1 GiB for CUDA and the libraries."""
        return int(1.1 * (sum(astuple(self)) - self.offloaded)) + GIB


def footprint(model: Any, config: TrainConfig, tokens: int, gpu: bool = True) -> Footprint:
    """Estimates memory for a pack of `tokens`. An unset `lora_rank` or `activation_checkpointing` counts as off."""
    width = 2 if config.uses_bfloat16(gpu) else _FP32
    frozen, trainable = count_parameters(model, config.lora_rank)
    largest = max(model.hidden_size * model.vocab_size, _layer_parameters(model))  # stage 3 handles a layer whole
    stage_3, share = config.zero_stage == 3, trainable * _FP32 // config.ranks

    weights = (frozen * width + trainable * _FP32) // (config.ranks if stage_3 else 1)
    gathered = min(frozen + trainable, largest + LIVE_PARAMETERS) * (width if frozen else _FP32) if stage_3 else 0
    # A weight's gradient is whole until its bucket has been reduced.
    unreduced = (REDUCE_BUCKET + 2 * (min(trainable, REDUCE_BUCKET) if frozen else largest)) * _FP32
    # For a step, stage 2 copies all of a rank's gradients into one buffer, and stage 3 a group at a time.
    gradients = share + (min(share, (SUB_GROUP + largest) * _FP32) if stage_3 else share)
    optimizer = 3 * share  # Adam's two moments, and ZeRO's master weights

    offloaded = 0
    if gpu and config.offload != "none":
        offloaded, gradients, optimizer = gradients + optimizer, 0, 0
    if gpu and config.offload == "all":
        offloaded, weights = offloaded + weights, 0
    activations = activation_bytes(model, config, tokens, width)
    return Footprint(weights + gathered, gradients + unreduced, optimizer, activations, offloaded)


def count_parameters(model: Any, lora_rank: int | None) -> tuple[int, int]:
    """Returns the frozen and the trainable parameter counts. Norms, biases and the head are too small to count."""
    backbone = model.vocab_size * model.hidden_size + model.num_hidden_layers * _layer_parameters(model)
    if not lora_rank:
        return 0, backbone
    return backbone, model.num_hidden_layers * lora_rank * sum(map(sum, _projections(model)))


def activation_bytes(model: Any, config: TrainConfig, tokens: int, width: int) -> int:
    """Returns the peak of a forward and backward pass with `width`-byte matmuls. The residual stream is fp32."""
    hidden, inner, layers = model.hidden_size, model.intermediate_size, model.num_hidden_layers
    heads = model.num_attention_heads * head_dim(model)
    norms = 2 * _FP32 * (2 * hidden + (2 * heads if model.model_type == "qwen3" else 0))
    attention = width * (3 * hidden + 6 * heads + min(tokens, BLOCK))
    mlp = width * (2 * hidden + 4 * inner)
    layer = tokens * (norms + attention + mlp + 7 * width * (config.lora_rank or 0))
    if width < _FP32 and not config.lora_rank:
        layer += width * _layer_parameters(model)  # autocast's copy of the weights
    # Gradients and casts that are in flight within one layer, and a block's mask as it is built.
    passing = tokens * (_FP32 * (2 * inner + 4 * hidden) + 3 * min(tokens, BLOCK))
    kept = layers * tokens * hidden * _FP32 + layer if config.activation_checkpointing else layers * layer
    return int(kept + passing)


def _projections(model: Any) -> list[tuple[int, int]]:
    hidden, inner = model.hidden_size, model.intermediate_size
    heads, kv = (count * head_dim(model) for count in (model.num_attention_heads, model.num_key_value_heads))
    return [(hidden, heads)] * 2 + [(hidden, kv)] * 2 + [(hidden, inner)] * 3


def _layer_parameters(model: Any) -> int:
    return sum(rows * columns for rows, columns in _projections(model))
