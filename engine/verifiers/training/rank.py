"""The entry point of a training rank: `python -m branchwise.engine.verifiers.training.rank FOLDER`."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed

from branchwise.engine.errors import InputError
from branchwise.engine.journal import Journal
from branchwise.engine.lifeline import exit_with_parent, exiting_at_once
from branchwise.engine.runtime.ranks.group import join
from branchwise.engine.verifiers.training.job import ERROR, PACKS, TrainingJob
from branchwise.engine.verifiers.training.loop import Loop
from branchwise.engine.verifiers.training.model import TrainableRewardModel
from branchwise.engine.verifiers.training.zero import start_engine


def train(folder: Path) -> None:
    job, rank = TrainingJob.load(folder), int(os.environ["RANK"])
    config, device = job.config, take_device(torch.device(job.device), rank)
    bfloat16 = config.uses_bfloat16(device.type == "cuda")

    torch.manual_seed(job.seed % 2**32)
    scorer = TrainableRewardModel(job.backbone, config.lora_rank, bfloat16, bool(config.activation_checkpointing))
    with Journal(folder / PACKS) as packs:
        Loop(job, folder, packs, scorer, start_engine(scorer, config, device, job.uses_zero)).run()
    distributed.barrier()  # a rank that ended first would fail the others' last collective


def take_device(first: torch.device, rank: int) -> torch.device:
    """Joins the other ranks. Call it before importing DeepSpeed, which would take a GPU if it saw one."""
    gpu = first.index + rank if first.type == "cuda" else None
    os.environ |= {"DS_ACCELERATOR": first.type, "LOCAL_RANK": str(rank if gpu is None else gpu)}
    join(gpu)
    import deepspeed

    if gpu is None:  # this op needs a compiler, and spins for ever when a peer dies. Plain gloo notices at once
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(distributed.get_backend())
    return first if gpu is None else torch.device("cuda", gpu)


if __name__ == "__main__":
    exit_with_parent()
    with exiting_at_once():
        try:
            train(Path(sys.argv[1]))
        except InputError as error:
            (Path(sys.argv[1]) / ERROR).write_text(str(error), encoding="utf-8")
            raise
