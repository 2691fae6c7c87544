"""The program that each rank runs: `python -m branchwise.engine.prm.training.rank FOLDER`."""

import os
import sys
from pathlib import Path

import deepspeed
import torch
from torch import distributed

from branchwise.engine.errors import InputError
from branchwise.engine.journal import Journal
from branchwise.engine.lifeline import exit_with_parent
from branchwise.engine.prm.training.job import ERROR, PACKS, TrainingJob
from branchwise.engine.prm.training.loop import Loop
from branchwise.engine.prm.training.scorer import Scorer
from branchwise.engine.runtime.parallel.group import join


def train(folder: Path) -> None:
    job, rank, gpu = TrainingJob.load(folder), int(os.environ["RANK"]), torch.cuda.is_available()
    config = job.config
    join(rank if gpu else None)

    torch.manual_seed(job.seed % 2**32)
    scorer = Scorer(
        job.backbone, config.lora_rank, gpu if config.precision == "auto" else config.precision == "bfloat16"
    )
    weights = [weight for weight in scorer.parameters() if weight.requires_grad]
    engine, *_ = deepspeed.initialize(
        model=scorer,
        optimizer=torch.optim.AdamW(weights, config.peak_learning_rate, weight_decay=0.0, fused=True),
        config={
            "train_batch_size": config.batch_packs,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000},
        },
    )
    with Journal(folder / PACKS) as packs:
        Loop(job, folder, packs, scorer, engine).run()
    distributed.destroy_process_group()


if __name__ == "__main__":
    exit_with_parent()
    try:
        train(Path(sys.argv[1]))
    except InputError as error:
        (Path(sys.argv[1]) / ERROR).write_text(str(error), encoding="utf-8")
        sys.exit(1)
