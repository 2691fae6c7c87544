"""Starts a program as a group of ranks on this machine, and lets each of them join the others."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from branchwise.engine.errors import InputError, WorkerError

Rank = subprocess.Popen[bytes]


def require_package(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{purpose} needs {package}: pip install 'branchwise[train]'.")


@contextmanager
def start_ranks(module: str, count: int, folder: Path, sockets: Sequence[int] = ()) -> Iterator[list[Rank]]:
    """Runs `python -m MODULE FOLDER [SOCKET]`, each with its log in `folder`, and its own of the `sockets`."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with ExitStack() as stack:
        shared = {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch: faults in small ones take a quarter of a training step
            **os.environ,
            "WORLD_SIZE": str(count),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
            "BRANCHWISE_RENDEZVOUS": Path(stack.enter_context(tempfile.TemporaryDirectory()), "store").as_uri(),
        }
        ranks = []
        for rank in range(count):
            output, own = stack.enter_context((folder / f"rank-{rank}.log").open("wb")), sockets[rank : rank + 1]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(folder), *map(str, own)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                pass_fds=own,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks


def death_of(rank: int, status: int, folder: Path) -> WorkerError:
    tail = (folder / f"rank-{rank}.log").read_text(errors="replace")[-1500:].strip()
    return WorkerError(f"Rank {rank} ended with status {status}." + (f" Its log ends:\n{tail}" if tail else ""))


def join(first: torch.device) -> torch.device:
    """Joins the process group, with gloo or NCCL, and returns this rank's device. Rank 0 has the `first`."""
    rank, device = int(os.environ["RANK"]), first
    if first.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", (first.index or 0) + rank))
    backend, store = "nccl" if first.type == "cuda" else "gloo", os.environ["BRANCHWISE_RENDEZVOUS"]
    distributed.init_process_group(backend, store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    return device


def start_deepspeed(device: torch.device) -> Any:
    """Returns `deepspeed.comm`. Nothing may import DeepSpeed sooner, since it would take a GPU if it saw one."""
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)
    import deepspeed

    if device.type == "cpu":  # this op needs a compiler, and spins for ever when a peer dies. Gloo notices at once
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(distributed.get_backend())
    return deepspeed.comm
