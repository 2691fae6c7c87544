"""The entry point of a tensor-parallel rank: it loads its shard, then runs each pass that the driver sends."""

import json
import logging
import os
import sys
from collections import deque
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import distributed

from branchwise.engine.errors import InputError
from branchwise.engine.ipc.heartbeat import start_beating
from branchwise.engine.kv.store import KVConfig, KVStore
from branchwise.engine.lifeline import exit_with_parent
from branchwise.engine.models import checkpoint
from branchwise.engine.models.linear import Shard
from branchwise.engine.runtime.backbone import Backbone
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.runtime.tensor_parallel.group import join
from branchwise.engine.runtime.tensor_parallel.messages import ORDER, RESULT, WARNING, pack_outputs, unpack_batch
from branchwise.engine.runtime.tensor_parallel.transfers import apply_transfer


class _ToDriver(logging.Handler):
    """Forwards warnings, such as a fallback to slower kernels, to the driver, since nobody reads a rank's log."""

    def __init__(self, driver: Connection) -> None:
        super().__init__(logging.WARNING)
        self._driver = driver

    def emit(self, record: logging.LogRecord) -> None:
        self._driver.send_bytes(WARNING + record.getMessage().encode())


def serve(driver: Connection, replies: Connection) -> None:
    logging.getLogger("branchwise.kernels").addHandler(_ToDriver(driver))
    job, rank = json.loads(driver.recv_bytes()), int(os.environ["RANK"])
    model, kv = ModelConfig(**job["model"]), KVConfig(**job["kv"])
    device, _ = model.placement()
    gpu = (device.index or 0) + rank if device.type == "cuda" else None
    model = replace(model, devices="cpu" if gpu is None else f"cuda:{gpu}")
    device, _ = model.placement()
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(rank if gpu is None else gpu)}
    join(gpu)
    from branchwise.engine.runtime.tensor_parallel.sharding import (  # DeepSpeed reads those on import
        AllReduce,
        plan_cuts,
    )

    config, reduce = checkpoint.read_config(model.name), AllReduce()
    shard = Shard(plan_cuts(config, device), reduce)
    decoder = model.decoder(config, checkpoint.Weights(model.name), shard)
    shape = model.kv_shape(decoder, kv)
    if kv.is_automatic(device):
        kv = replace(kv, memory_gb=torch.cuda.mem_get_info(device)[0] / 2 / 2**30)
    pages = torch.tensor([kv.pool_pages(shape, device)], device=device)
    distributed.all_reduce(pages, distributed.ReduceOp.MIN)  # every rank must use the same page numbers
    store = KVStore(shape, int(pages), kv.page_size, device)
    _tell(
        driver,
        pages=int(pages),
        kv_heads=decoder.kv_shape.kv_heads,
        weight_bits=decoder.weight_bits,
        projection_bytes=decoder.projection_bytes,
        page_bytes=store.page_bytes,
        cuts=shard.cuts,
    )
    warnings, (_, start, length) = deque[str](maxlen=16), shard.cuts["k_proj"]
    transfers = kv.transfers(store, f"{job['identity']}:{start}+{length}", warnings.append)
    backbone = Backbone(decoder, store, transfers)
    while message := driver.recv_bytes():
        if transfers and message.startswith(ORDER):
            apply_transfer(message[1:], transfers, replies, warnings)
            continue
        outputs = backbone.run(unpack_batch(message[1:]))
        if rank == 0:
            driver.send_bytes(RESULT + pack_outputs(*outputs, reduce.seconds))


def _tell(driver: Connection, **fields: Any) -> None:
    driver.send_bytes(RESULT + json.dumps(fields).encode())


if __name__ == "__main__":
    exit_with_parent()
    start_beating(int(sys.argv[4]))
    with Connection(int(sys.argv[2])) as channel:
        try:
            serve(channel, Connection(int(sys.argv[3])))
        except InputError as error:
            _tell(channel, error=str(error))
            channel.poll(None)  # stay alive, so that the driver gets this error before any peer's
