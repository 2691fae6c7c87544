"""The entry point of a tensor-parallel rank: it loads its shard, then runs each pass that the driver sends."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import save
from torch import distributed

from branchwise.engine.ipc.child import serve
from branchwise.engine.kv.store import KVConfig, KVStore
from branchwise.engine.models.linear import Shard
from branchwise.engine.models.model import Model
from branchwise.engine.runtime.backbone import Backbone
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.tensor_parallel.group import join
from branchwise.engine.runtime.tensor_parallel.wire import decode, encode

log = logging.getLogger("branchwise.ranks")


class Rank:
    def load(self, **job: Any) -> dict[str, Any]:
        rank, model, kv = int(os.environ["RANK"]), ModelConfig(**job["model"]), KVConfig(**job["kv"])
        device, _ = model.placement()
        gpu = (device.index or 0) + rank if device.type == "cuda" else None
        model = replace(model, devices="cpu" if gpu is None else f"cuda:{gpu}")
        device, _ = model.placement()
        os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(rank if gpu is None else gpu)}
        join(gpu)
        from branchwise.engine.runtime.tensor_parallel.sharding import AllReduce  # DeepSpeed reads those on import

        self._reduce = AllReduce()
        shard = Shard(rank, distributed.get_world_size(), self._reduce)
        decoder = model.decoder(Model.open(model.name), shard)
        shape = model.kv_shape(decoder, kv)
        if kv.is_automatic(device):
            kv = replace(kv, memory_gb=torch.cuda.mem_get_info(device)[0] / 2 / 2**30)
        pages = torch.tensor([kv.pool_pages(shape, device)], device=device)
        distributed.all_reduce(pages, distributed.ReduceOp.MIN)  # every rank must use the same page numbers
        store = KVStore(shape, int(pages), kv.page_size, device)
        self._backbone = Backbone(
            decoder, store, kv.transfers(store, f"{job['identity']}:{rank}/{shard.ranks}", log.warning)
        )
        return {
            "pages": int(pages),
            "kv_heads": decoder.kv_shape.kv_heads,
            "weight_bits": decoder.weight_bits,
            "projection_bytes": decoder.projection_bytes,
            "page_bytes": store.page_bytes,
        }

    def run(self, batch: Any) -> Any:
        hidden, pooled = self._backbone.run(decode(batch))
        tensors = {"hidden": hidden} if pooled is None else {"hidden": hidden, "pooled": pooled}
        return None if distributed.get_rank() else encode([save(tensors), self._reduce.seconds])

    def transfer(self, method: str, arguments: Any) -> Any:
        return getattr(self._backbone.transfers, method)(*decode(arguments))


if __name__ == "__main__":
    serve((rank := Rank()).load, rank.run, rank.transfer)
