"""The program that each rank runs: `python -m branchwise.engine.prm.training.rank FOLDER RENDEZVOUS`."""

import os
import sys
import threading
from pathlib import Path

import deepspeed
import torch
from torch import distributed

from branchwise.engine.errors import InputError
from branchwise.engine.journal import Journal
from branchwise.engine.prm.training.job import ERROR, PACKS, TrainingJob
from branchwise.engine.prm.training.loop import Loop
from branchwise.engine.prm.training.scorer import Scorer


def train(folder: Path, rendezvous: str) -> None:
    job, rank, gpu = TrainingJob.load(folder), int(os.environ["RANK"]), torch.cuda.is_available()
    config, backend = job.config, "nccl" if gpu else "gloo"
    if gpu:
        torch.cuda.set_device(rank)
    # This op needs a compiler, and spins for ever when a peer dies. Plain gloo notices at once.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    distributed.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=config.ranks)
    deepspeed.init_distributed(backend)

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


def _exit_with_launcher() -> None:
    """The launcher holds the other end of standard input, so it closes however the launcher dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    try:
        train(Path(sys.argv[1]), sys.argv[2])
    except InputError as error:
        (Path(sys.argv[1]) / ERROR).write_text(str(error), encoding="utf-8")
        sys.exit(1)
