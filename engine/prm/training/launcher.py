"""Prepares a training job, starts its ranks, and follows them."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch

from branchwise.engine.errors import InputError
from branchwise.engine.files import replacing
from branchwise.engine.journal import Journal
from branchwise.engine.prm.card import Card
from branchwise.engine.prm.formats import FORMATS
from branchwise.engine.prm.holdout import hold_out
from branchwise.engine.prm.labels.labelled import LabelSource
from branchwise.engine.prm.labels.survey import within
from branchwise.engine.prm.training.config import TrainConfig
from branchwise.engine.prm.training.job import CURVE, ERROR, EXPORT, JOB, PACKS, TrainingJob
from branchwise.engine.prm.training.packing import Packer
from branchwise.engine.runtime import checkpoint
from branchwise.engine.runtime.codec import Codec
from branchwise.engine.runtime.parallel.group import death_of, require_package, start_ranks

log = logging.getLogger(__name__)

OnStep = Callable[[int, int, dict[str, float]], None]  # receives the step, the planned steps, and the step's losses

MAX_TOKENS = 8192  # of one solution; a pack's attention mask grows with the square of its length


def check_trainable(backbone: str, config: TrainConfig) -> None:
    for package in ("deepspeed", *(["peft"] if config.lora_rank else [])):
        require_package(package, "Training a separate model")
    if 0 < (gpus := torch.cuda.device_count()) < config.ranks:
        raise InputError(f"train.ranks={config.ranks} needs as many GPUs, and this machine has {gpus}.")
    if checkpoint.is_quantized(backbone):
        raise InputError(f"{backbone} is quantized, and cannot be trained. Give the original.")


def train_reward_model(
    labels: LabelSource, card: Card, backbone: str, config: TrainConfig, seed: int, work: Path, on_step: OnStep
) -> Path:
    """Trains on the families in `card.trained_on`, and returns the model's folder, inside `work`.

    Called again after an interruption, it goes on from the last checkpoint, to the same weights.
    """
    check_trainable(backbone, config)
    model_config = checkpoint.read_config(backbone)
    codec = Codec(checkpoint.read_tokenizer(backbone, model_config), model_config.vocab_size)
    if not (work / JOB).exists():
        packer = Packer(
            lambda question, steps: FORMATS["trl"].layout(codec, question, steps, card.step_separator),
            config.pack_tokens,
            min(MAX_TOKENS, model_config.max_position_embeddings, getattr(model_config, "sliding_window", 0) or 2**62),
            config.soft,
            outcome_only=card.kind == "orm",
        )
        validation = hold_out(card.trained_on, config.validation_fraction, "validation")
        sides = within(labels, set(card.trained_on) - validation), within(labels, validation)
        TrainingJob(config, backbone, seed, *_write_packs(packer, sides, work / PACKS)).save(work)
    _run_ranks(TrainingJob.load(work), work, on_step)
    codec.tokenizer.save_pretrained(work / EXPORT)
    card.save(work / EXPORT)
    return work / EXPORT


def _write_packs(packer: Packer, sides: tuple[LabelSource, LabelSource], path: Path) -> list[int]:
    counts: list[int] = []
    with replacing(path) as scratch, Journal(scratch) as journal:
        for side, purpose in zip(sides, ("train", "validate"), strict=True):
            counts.append(0)
            for pack in packer.pack(side()):
                journal.put(sum(counts), asdict(pack))
                counts[-1] += 1
            if not counts[-1]:
                raise InputError(
                    f"No labelled step is left to {purpose} on ({packer.steps_beyond_context} exceed the context of "
                    f"{packer.context} tokens). Use labels for more kinds of problem."
                )
    if packer.steps_beyond_context:
        log.warning(
            "%d labelled steps lie beyond %d tokens, and are left out.", packer.steps_beyond_context, packer.context
        )
    return counts


def _run_ranks(job: TrainingJob, work: Path, on_step: OnStep) -> None:
    (work / ERROR).unlink(missing_ok=True)
    (work / CURVE).write_text("")
    shutil.rmtree(work / EXPORT, ignore_errors=True)
    with start_ranks(f"{__package__}.rank", job.config.ranks, work) as ranks, (work / CURVE).open() as curve:
        unread = ""
        while True:
            codes = [rank.poll() for rank in ranks]
            *lines, unread = (unread + curve.read()).split("\n")
            for record in map(json.loads, lines):
                on_step(record.pop("step"), job.steps, record)
            if any(codes) or None not in codes:
                break
            time.sleep(0.2)
    if (work / ERROR).exists():
        raise InputError((work / ERROR).read_text(encoding="utf-8"))
    for rank, code in enumerate(codes):
        if code:
            raise death_of(rank, code, work)
