"""One rank's training loop. Every decision comes from numbers that all the ranks share, so they never diverge."""

import json
import math
import shutil
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.nn.functional import binary_cross_entropy_with_logits

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import atomic_write
from branchwise.engine.journal import Journal
from branchwise.engine.verifiers.calibration import Calibration, calibrate
from branchwise.engine.verifiers.training.job import BEST, CHECKPOINTS, CURVE, EXPORT, LATEST, TrainingJob
from branchwise.engine.verifiers.training.model import TrainableRewardModel
from branchwise.engine.verifiers.training.packing import Pack

_FILLER = Pack([0], [-1], [0], [0.0])


@dataclass
class _Position:
    step: int = 0
    best: float = math.inf  # validation loss
    stale: int = 0  # validations since the best one


class Loop:
    def __init__(
        self, job: TrainingJob, folder: Path, packs: Journal, scorer: TrainableRewardModel, engine: Any
    ) -> None:
        self._job, self._folder, self._packs, self._scorer, self._engine = job, folder, packs, scorer, engine
        self._rank, self._config = distributed.get_rank(), job.config

    def run(self) -> None:
        at = self._restore()
        while at.step < self._job.steps and at.stale < self._config.patience:
            record = {"loss": self._train_step(at.step)}
            at.step += 1
            if at.step % self._config.validate_every == 0 or at.step == self._job.steps:
                record["validation_loss"] = self._validate_and_save(at)
            if self._rank == 0:
                with (self._folder / CURVE).open("a") as curve:
                    print(json.dumps({"step": at.step, **record}), file=curve)
        if self._rank == 0:
            self._export()

    def _train_step(self, step: int) -> float:
        config, job = self._config, self._job
        warm_up = math.ceil(0.1 * job.steps)
        for group in self._engine.optimizer.param_groups:
            group["lr"] = config.peak_learning_rate * min((step + 1) / warm_up, (job.steps - step) / job.steps / 0.9)
        places = [divmod(step * config.batch_packs + i, job.training_packs) for i in range(config.batch_packs)]
        batch = [self._pack(_order(job.seed, epoch, job.training_packs)[place]) for epoch, place in places]
        labels = sum(len(pack.targets) for pack in batch)  # over all ranks, so the loss is independent of their number
        total = torch.zeros(1, device=self._engine.device)
        for pack in batch[self._rank :: config.ranks]:
            log_odds = self._engine(pack)
            loss = (
                binary_cross_entropy_with_logits(log_odds, log_odds.new_tensor(pack.targets), reduction="sum") / labels
            )
            self._engine.backward(loss * len(batch))  # DeepSpeed averages over the batch's packs
            self._engine.step()
            total += loss.detach()
        distributed.all_reduce(total)
        _require_finite(total, step + 1)
        return float(total)

    def _validate_and_save(self, at: _Position) -> float:
        """Validates and saves a checkpoint. Uses the calibrated loss, since the model is used calibrated."""
        log_odds, targets = self._validate()
        _require_finite(log_odds, at.step)
        calibration = calibrate(log_odds.cpu().numpy(), np.array(targets))
        at.stale += 1
        if calibration.loss < at.best:
            at.best, at.stale = calibration.loss, 0
            weights = self._scorer.trainable()
            if self._rank == 0:
                with atomic_write(self._folder / BEST) as scratch:
                    save_file({**weights, "calibration": torch.tensor(calibration)}, scratch)
        checkpoints, tag = self._folder / CHECKPOINTS, f"step-{at.step}"
        self._engine.save_checkpoint(checkpoints, tag, {"position": asdict(at)}, exclude_frozen_parameters=True)
        if self._rank == 0:
            for old in set(checkpoints.glob("step-*")) - {checkpoints / tag}:
                shutil.rmtree(old)
        return calibration.loss

    @torch.no_grad()
    def _validate(self) -> tuple[torch.Tensor, list[float]]:
        parts, targets = [], []
        for index in range(self._job.validation_packs):
            pack = self._pack(self._job.training_packs + index)
            mine = index % self._config.ranks == self._rank
            parts.append(self._engine(pack) if mine else torch.zeros(len(pack.targets), device=self._engine.device))
            targets += pack.targets
        if 0 < self._job.validation_packs % self._config.ranks <= self._rank:
            self._engine(_FILLER)  # in stage 3 the ranks gather weights together, so each must make as many passes
        self._engine.empty_partition_cache()  # stage 3 has begun to gather weights for a backward pass
        log_odds = torch.cat(parts)
        distributed.all_reduce(log_odds)
        return log_odds, targets

    def _restore(self) -> _Position:
        checkpoints = self._folder / CHECKPOINTS
        if not (self._folder / LATEST).exists():
            return _Position()
        try:
            _, state = self._engine.load_checkpoint(checkpoints, load_module_strict=False)
            return _Position(**state["position"])
        except Exception as error:  # a truncated file fails in many ways, and a missing one returns None
            raise InputError(
                f"The checkpoint in {checkpoints} is damaged ({first_line(error)}). Delete that folder to train afresh."
            ) from error

    def _export(self) -> None:
        """Exports from a second model in host memory, since ZeRO has flattened or partitioned the first's weights."""
        best = load_file(self._folder / BEST)
        calibration = Calibration(*best.pop("calibration").tolist())
        scorer = TrainableRewardModel(self._job.backbone, self._config.lora_rank, self._scorer.uses_bfloat16)
        with atomic_write(self._folder / EXPORT) as scratch:
            scorer.export(best, calibration, scratch)

    def _pack(self, position: int) -> Pack:
        return Pack(**self._packs.get(int(position)))


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, packs: int) -> np.ndarray:
    return np.random.default_rng([seed % 2**64, epoch]).permutation(packs)


def _require_finite(values: torch.Tensor, step: int) -> None:
    if not values.isfinite().all():
        raise InputError(f"The loss turned NaN at step {step}. Lower train.learning_rate, or check the backbone.")
