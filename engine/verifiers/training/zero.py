"""Puts a model under DeepSpeed ZeRO. DeepSpeed is imported late, since it chooses its accelerator on import."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from branchwise.engine.verifiers.training.config import TrainConfig

# Sizes in parameters. `memory.py` counts the buffers that they determine.
REDUCE_BUCKET = 50_000_000
SUB_GROUP = 100_000_000  # updated at once, in stage 3
LIVE_PARAMETERS = 500_000_000  # gathered at once, in stage 3


def start_engine(model: torch.nn.Module, config: TrainConfig, device: torch.device, uses_zero: bool) -> Any:
    import deepspeed
    from transformers.modeling_layers import GradientCheckpointingLayer  # the base of every decoder layer

    zero: dict[str, Any] = {"stage": config.zero_stage if uses_zero else 0, "reduce_bucket_size": REDUCE_BUCKET}
    options = {
        "train_batch_size": config.batch_packs,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's needs a compiler, and torch's is fused on the CPU too
    }
    if config.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if config.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    if config.zero_stage == 3:
        zero |= {"sub_group_size": SUB_GROUP, "stage3_max_live_parameters": LIVE_PARAMETERS}
        zero["stage3_max_reuse_distance"] = LIVE_PARAMETERS
        # Gather a layer whole: LoRA accesses an adapter's weight before calling it, which breaks ZeRO's trace.
        deepspeed.utils.set_z3_leaf_modules(model, [GradientCheckpointingLayer])
        # One weight at a time. `initialize` would move the whole model to the GPU before it partitions any.
        deepspeed.zero.Init(module=model, config_dict_or_path=options)
        for buffer in model.buffers():
            buffer.data = buffer.to(device)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, config.peak_learning_rate, weight_decay=0.0, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=options)[0]
    engine.enable_backward_allreduce = uses_zero  # one rank has nothing to add
    return engine


def gather(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies whole weights to host memory, one at a time. Every rank must call it, and all but rank 0 get nothing."""
    import deepspeed

    copies = {}
    for name, weight in weights.items():
        with deepspeed.zero.GatheredParameters(weight):
            if not distributed.is_initialized() or distributed.get_rank() == 0:
                copies[name] = weight.detach().to("cpu", copy=True)
    return copies
