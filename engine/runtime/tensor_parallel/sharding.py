"""Shards a model over the ranks with DeepSpeed's AutoTP."""

import copy
import time
from typing import Any

import deepspeed
import torch
import transformers
from torch import Tensor

from branchwise.engine.models.linear import Cut

_GRAIN = 16  # FP8 matmuls need sizes that are multiples of this


def plan_cuts(config: Any, device: torch.device) -> dict[str, Cut]:
    """Returns this rank's slice of each projection.

    AutoTP shards one layer with no weights in it. Each rank then reads its own parts into the fused, packed layout.
    """
    one_layer = copy.deepcopy(config)
    one_layer.num_hidden_layers, one_layer.vocab_size, one_layer.pad_token_id = 1, 1, None
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(one_layer, dtype=torch.float32)
    whole = _shapes(model)
    ranks, rank = deepspeed.comm.get_world_size(), deepspeed.comm.get_rank()
    parallel = {"tp_size": ranks, "tp_grain_size": _GRAIN}
    deepspeed.init_inference(model, tensor_parallel=parallel, dtype=torch.float32, replace_with_kernel_inject=False)
    own = _shapes(model)
    shapes = torch.zeros(ranks, len(whole), 2, dtype=torch.int64, device=device)
    shapes[rank] = torch.tensor([own[name] for name in whole])
    deepspeed.comm.all_reduce(shapes)
    cuts = {}
    for (name, shape), parts in zip(whole.items(), shapes.unbind(1), strict=True):
        dim = int(own[name][0] == shape[0])
        sizes = parts[:, dim].tolist()
        if sum(sizes) != shape[dim] or not all(sizes):
            raise RuntimeError(f"AutoTP did not divide {name} {shape} among the ranks: it gave {parts.tolist()}.")
        cuts[name] = Cut(dim, sum(sizes[:rank]), sizes[rank])
    return cuts


class AllReduce:
    def __init__(self) -> None:
        self.seconds = 0.0  # host time: on a GPU, only the time to queue it

    def __call__(self, tensor: Tensor) -> None:
        start = time.perf_counter()
        deepspeed.comm.all_reduce(tensor)
        self.seconds += time.perf_counter() - start


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    weights = model.layers[0].named_parameters()
    return {name.split(".")[-2]: tuple(weight.shape) for name, weight in weights if name.endswith("_proj.weight")}
