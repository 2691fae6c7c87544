"""The memory that a rank needs, calculated from the backbone's config alone."""

from dataclasses import astuple, dataclass

from branchwise.engine.models.sizes import LayerSizes, Sizes
from branchwise.engine.verifiers.training.attention import BLOCK, SHORT_BLOCK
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
        """The bytes on the device, plus a tenth for allocator fragmentation and 1 GiB for CUDA and the libraries."""
        return int(1.1 * (sum(astuple(self)) - self.offloaded)) + GIB


def footprint(model: Sizes, config: TrainConfig, tokens: int, gpu: bool = True) -> Footprint:
    """Estimates memory for a pack of `tokens`. An unset `lora_rank` or `activation_checkpointing` counts as off."""
    width = 2 if config.uses_bfloat16(gpu) else _FP32
    frozen, trainable = count_parameters(model, config.lora_rank)
    largest = max(model.embeddings, *(layer.parameters for layer in model.layers))  # stage 3 handles a layer whole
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


def count_parameters(model: Sizes, lora_rank: int | None) -> tuple[int, int]:
    """Returns the frozen and the trainable parameter counts. Experts get no adapters."""
    backbone = model.embeddings + sum(layer.parameters for layer in model.layers)
    head = 2 * (model.width + 1)
    if not lora_rank:
        return 0, backbone + head
    adapted = [matrix for layer in model.layers for matrix in layer.matrices if not matrix.experts]
    return backbone, head + lora_rank * sum(matrix.inputs + matrix.outputs for matrix in adapted)


def activation_bytes(model: Sizes, config: TrainConfig, tokens: int, width: int) -> int:
    """Returns the peak of a forward and backward pass with `width`-byte matmuls. The residual stream is fp32."""
    layers = [_layer_bytes(model, layer, config, tokens, width) for layer in model.layers]
    kept = len(layers) * tokens * model.width * _FP32 + max(layers) if config.activation_checkpointing else sum(layers)
    # In flight within one layer are gradients and casts, and a block's mask as it is built or else its scores.
    gradients = _FP32 * (2 * max(_inner(model, layer) for layer in model.layers) + 4 * model.width)
    block = max(3 * min(tokens, BLOCK), 4 * _FP32 * model.heads * min(tokens, SHORT_BLOCK))
    return kept + tokens * (gradients + block)


def _layer_bytes(model: Sizes, layer: LayerSizes, config: TrainConfig, tokens: int, width: int) -> int:
    """Returns what a layer saves for the backward pass."""
    queries, rank = model.heads * model.head_dim, config.lora_rank or 0
    norms = 2 * _FP32 * sum(queries if length == model.head_dim else length for length in layer.norms)
    attention = width * (5 * queries + min(tokens, BLOCK))
    dense, routed = ([each for each in layer.matrices if bool(each.experts) == on] for on in (False, True))
    products = width * (sum(each.inputs + rank for each in dense) + 3 * max(each.inputs for each in dense))
    # Experts compute in their weights' type. Frozen ones keep no inputs.
    inputs, outputs = sum(each.inputs for each in routed), 3 * sum(each.outputs for each in routed) // 2
    experts = model.top_k * (width * outputs if rank else _FP32 * (inputs + outputs))
    autocast_copy = width * sum(each.parameters for each in dense) if width < _FP32 and not rank else 0
    return tokens * (norms + attention + products + experts) + autocast_copy


def _inner(model: Sizes, layer: LayerSizes) -> int:
    """Returns the width of a token's MLP, its experts included."""
    routed = [matrix.inputs for matrix in layer.matrices if matrix.experts and matrix.outputs == model.width]
    return max(matrix.inputs for matrix in layer.matrices if not matrix.experts) + model.top_k * min(routed, default=0)
