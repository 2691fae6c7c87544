"""The entry point of a training rank: `python -m branchwise.engine.verifiers.training.rank FOLDER`."""

import sys
from pathlib import Path

import torch
from torch import distributed

from branchwise.engine.errors import InputError
from branchwise.engine.journal import Journal
from branchwise.engine.lifeline import exit_with_parent, exiting_at_once
from branchwise.engine.runtime.ranks.group import join, start_deepspeed
from branchwise.engine.verifiers.training.job import ERROR, PACKS, TrainingJob
from branchwise.engine.verifiers.training.loop import Loop
from branchwise.engine.verifiers.training.model import TrainableRewardModel
from branchwise.engine.verifiers.training.zero import start_engine


def train(folder: Path) -> None:
    job = TrainingJob.load(folder)
    config, device = job.config, join(torch.device(job.device))
    start_deepspeed(device)
    bfloat16 = config.uses_bfloat16(device.type == "cuda")

    torch.manual_seed(job.seed % 2**32)
    scorer = TrainableRewardModel(job.backbone, config.lora_rank, bfloat16, bool(config.activation_checkpointing))
    with Journal(folder / PACKS) as packs:
        Loop(job, folder, packs, scorer, start_engine(scorer, config, device, job.uses_zero)).run()
    distributed.barrier()  # a rank that ended first would fail the others' last collective


if __name__ == "__main__":
    exit_with_parent()
    with exiting_at_once():
        try:
            train(Path(sys.argv[1]))
        except InputError as error:
            (Path(sys.argv[1]) / ERROR).write_text(str(error), encoding="utf-8")
            raise
