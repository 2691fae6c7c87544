"""Runs passes on a backbone that is sharded over ranks, from a driver process that is not itself a rank.

The driver holds the trees, the scheduler and the output head, so the ranks never diverge. Since it joins no collective,
it sees a dead rank at once, on NCCL too, and a process can have any number of generators.
"""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.runtime.batch import Batch
from branchwise.engine.runtime.executor import DeviceExecutor, Head
from branchwise.engine.runtime.tensor_parallel.client import Ranks
from branchwise.engine.runtime.tensor_parallel.group import require_package
from branchwise.engine.runtime.tensor_parallel.wire import decode, encode
from branchwise.kernels.backend import Backend


def check_ranks(ranks: int, kv_heads: int, device: torch.device) -> None:
    if ranks > kv_heads:
        raise InputError(
            f"tensor_parallel={ranks} is more than the model's {kv_heads} KV heads. Set it to {kv_heads} or less."
        )
    if device.type == "cuda" and ranks > (gpus := torch.cuda.device_count() - (device.index or 0)):
        raise InputError(f"tensor_parallel={ranks} needs as many GPUs, and there are {gpus} from {device} on.")
    require_package("deepspeed", "tensor_parallel")


class ShardedExecutor(DeviceExecutor):
    """An executor for a sharded backbone."""

    def __init__(self, count: int, job: Mapping[str, Any], head: Head, device: torch.device, backend: Backend) -> None:
        super().__init__(head, device, backend)
        self.group = group = Ranks(count)
        self.ranks, self.close = group.processes, group.close
        self.shards = group.results(group.call("load", **job))  # what each rank holds, as read from its own weights

    def _run(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        outputs, self.reduce_seconds = decode(self.group.results(self.group.call("run", batch=encode(batch)))[0])
        tensors = {name: tensor.to(self.device) for name, tensor in load(outputs).items()}
        return tensors["hidden"], tensors.get("pooled")
