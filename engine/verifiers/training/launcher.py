"""Prepares a training job, starts its ranks, and monitors them."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write
from branchwise.engine.journal import Journal
from branchwise.engine.models import checkpoint
from branchwise.engine.models.model import Model, require_runnable
from branchwise.engine.models.sizes import Sizes
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime.ranks.group import death_of, require_package, start_ranks
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.formats import FORMATS
from branchwise.engine.verifiers.holdout import hold_out
from branchwise.engine.verifiers.labels.labelled import LabelSource
from branchwise.engine.verifiers.labels.survey import within
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.devices import first_device
from branchwise.engine.verifiers.training.job import CHECKPOINTS, CURVE, ERROR, EXPORT, LATEST, PACKS, TrainingJob
from branchwise.engine.verifiers.training.packing import Packer
from branchwise.engine.verifiers.training.planning import Planner

log = logging.getLogger(__name__)

_LEAST_STEPS = 16  # in an epoch, where the labels allow. A few large steps leave a model as it was

OnStep = Callable[[int, int, dict[str, float]], None]  # receives the step, the planned steps, and the step's losses


def check_trainable(backbone: str, config: TrainConfig, device: torch.device | None = None) -> None:
    """Raises if the backbone cannot be trained, whatever the labels. `device` is from `first_device`."""
    require_package("deepspeed", "Training a separate model")
    device = device or first_device("auto", config.ranks)
    if checkpoint.is_quantized(backbone):
        raise InputError(f"{backbone} is quantized, and cannot be trained. Give the original.")
    require_runnable(backbone)
    # Of a multimodal model only the text decoder is saved, so that must build by itself.
    _plan(Planner.on(device, Sizes.of(checkpoint.read_config(backbone)), config, tokens=0), config)


def train_reward_model(
    labels: LabelSource,
    card: Card,
    backbone: str,
    config: TrainConfig,
    seed: int,
    work: Path,
    on_step: OnStep,
    device: torch.device | None = None,
) -> Path:
    """Trains on the families in `card.trained_on`, and returns the model's folder, inside `work`.

    After an interruption, calling it again resumes from the last checkpoint and reaches the same weights.
    """
    device = device or first_device("auto", config.ranks)
    check_trainable(backbone, config, device)
    model = Model.open(backbone)  # which refuses one that could not be served
    tokenizer = Tokenizer(checkpoint.read_tokenizer(backbone, model.tensors.config), model.config.vocab_size)
    if (work / LATEST).exists():
        job = _resumed(TrainingJob.load(work), config, work)
    else:
        validation = hold_out(card.trained_on, config.validation_fraction, "validation")
        sides = within(labels, set(card.trained_on) - validation), within(labels, validation)
        packer = _packer(tokenizer, model, card, config).fitted(sides[0](), _LEAST_STEPS * config.batch_packs)
        (training_packs, validation_packs), longest = _write_packs(packer, sides, work / PACKS)
        planner = Planner.on(device, Sizes.of(model.tensors.config), config, longest)
        # With nothing to partition or offload, ZeRO only copies the weights and each pack's gradients.
        uses_zero = (config.ranks, config.zero_stage, config.offload) != (1, 2, "none")
        job = TrainingJob(_plan(planner, config), backbone, seed, training_packs, validation_packs, uses_zero=uses_zero)
        log.info("%s", planner.describe(config, job.config))
    job = replace(job, device=str(device))
    job.save(work)
    _run_ranks(job, work, on_step)
    tokenizer.hf.save_pretrained(work / EXPORT)
    card.save(work / EXPORT)
    return work / EXPORT


def _plan(planner: Planner, config: TrainConfig) -> TrainConfig:
    chosen = planner.plan(config)
    if chosen.lora_rank:
        require_package("peft", "Training a separate model with LoRA")
    return chosen


def _resumed(job: TrainingJob, config: TrainConfig, work: Path) -> TrainingJob:
    """Keeps the stored plan, whatever memory there is now, since the checkpoint's layout depends on it."""
    for name in ("zero_stage", "offload"):
        if (stored := getattr(job.config, name)) != getattr(config, name):
            raise InputError(
                f"The checkpoint in {work / CHECKPOINTS} was saved with train.{name}={stored}. "
                "Repeat that, or delete that folder to train afresh."
            )
    if config.activation_checkpointing is None:
        return job
    return replace(job, config=replace(job.config, activation_checkpointing=config.activation_checkpointing))


def _packer(tokenizer: Tokenizer, model: Model, card: Card, config: TrainConfig) -> Packer:
    form, separator = FORMATS["trl"], card.step_separator
    return Packer(
        lambda question, steps: form.layout(tokenizer, question, steps, separator),
        config.pack_tokens,
        checkpoint.context_length(model.name, model.config, None),
        config.soft,
        outcome_only=card.kind == "orm",
        encode_step=lambda number, step: form.continuation(tokenizer, number, step, separator),
    )


def _write_packs(packer: Packer, sides: tuple[LabelSource, LabelSource], path: Path) -> tuple[list[int], int]:
    """Returns the numbers of training and validation packs, and the tokens in the longest pack."""
    counts: list[int] = []
    longest = 0
    with atomic_write(path) as scratch, Journal(scratch) as journal:
        for side, purpose in zip(sides, ("train", "validate"), strict=True):
            counts.append(0)
            for pack in packer.pack(side()):
                journal.put(sum(counts), asdict(pack))
                counts[-1] += 1
                longest = max(longest, len(pack.tokens))
            if not counts[-1]:
                raise InputError(
                    f"No labelled step is left to {purpose} on ({packer.steps_beyond_context} exceed the context of "
                    f"{packer.context} tokens). Use labels for more kinds of problem."
                )
    if packer.steps_beyond_context:
        log.warning(
            "%d labelled steps lie beyond the backbone's context of %d tokens, and are left out. "
            "To train on them, choose a train.backbone with a longer one.",
            packer.steps_beyond_context,
            packer.context,
        )
    return counts, longest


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
