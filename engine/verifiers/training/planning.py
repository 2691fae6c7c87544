"""Chooses the unset training settings so that training fits in memory, or says which setting prevents it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from branchwise.engine.errors import InputError
from branchwise.engine.models.sizes import Sizes
from branchwise.engine.verifiers.training.config import TrainConfig
from branchwise.engine.verifiers.training.devices import host_memory, rank_memory
from branchwise.engine.verifiers.training.memory import GIB, footprint

AUTOMATIC_LORA_RANK = 16
_SHORT_PACK = TrainConfig.pack_tokens


@dataclass(frozen=True)
class Planner:
    model: Sizes
    tokens: int  # in the longest pack, or 0 before packing
    gpu: bool
    memory: int  # of one rank's device, in bytes
    host: int  # bytes of host memory, for what all the ranks offload

    @classmethod
    def on(cls, device: torch.device, model: Sizes, config: TrainConfig, tokens: int) -> "Planner":
        """Before packing, a GPU counts as empty: the generator that writes the labels will have left it by then."""
        memory = int(config.memory_gb * GIB) if config.memory_gb else rank_memory(device, config.ranks, free=tokens > 0)
        return cls(model, tokens, device.type == "cuda", memory, host_memory())

    def plan(self, config: TrainConfig) -> TrainConfig:
        """Returns `config` with `lora_rank` and `activation_checkpointing` decided."""
        *_, leanest = choices = list(_choices(config))
        if chosen := next(filter(self._fits, choices), None):
            return chosen
        remedies = [name for name, other in self._alternatives(config) if any(map(self._fits, _choices(other)))]
        shorter = replace(self, tokens=max(_SHORT_PACK, self.tokens - 2 * config.pack_tokens))
        if config.pack_tokens > _SHORT_PACK and shorter._fits(leanest):
            remedies.append("a lower train.pack_tokens")
        remedy = f"Set {' or '.join(remedies)}" if remedies else "Choose a smaller train.backbone, or shorter solutions"
        raise InputError(f"{self._shortfall(leanest)} {remedy}. train.memory_gb says how much a rank has.")

    def describe(self, wanted: TrainConfig, chosen: TrainConfig) -> str:
        line = f"Training {_method(chosen)}: a calculated {self._usage(chosen)}."
        if chosen.lora_rank and wanted.lora_rank is None:
            *_, full = _choices(replace(wanted, lora_rank=0))
            need = footprint(self.model, full, self.tokens, self.gpu)
            line += f" Every weight (train.lora_rank=0) would take {(need.total + need.offloaded) / GIB:.1f} GiB."
        return line

    def _fits(self, config: TrainConfig) -> bool:
        need = footprint(self.model, config, self.tokens, self.gpu)
        return need.total <= self.memory and need.offloaded * config.ranks <= self.host

    def _usage(self, config: TrainConfig) -> str:
        total = footprint(self.model, config, self.tokens, self.gpu).total
        pack = f"for a pack of {self.tokens:,} tokens" if self.tokens else "before any activations"
        return f"{total / GIB:.1f} GiB of a rank's {self.memory / GIB:.1f}, {pack}"

    def _shortfall(self, config: TrainConfig) -> str:
        need = footprint(self.model, config, self.tokens, self.gpu)
        if need.total > self.memory:
            return f"Training {_method(config)} does not fit: it takes a calculated {self._usage(config)}."
        offloaded, host = need.offloaded * config.ranks / GIB, self.host / GIB
        return f"train.offload={config.offload} takes {offloaded:.1f} GiB of host memory, and there are {host:.1f}."

    def _alternatives(self, config: TrainConfig) -> Iterator[tuple[str, TrainConfig]]:
        yield "train.activation_checkpointing=true", replace(config, activation_checkpointing=True)
        yield f"train.lora_rank={AUTOMATIC_LORA_RANK}", replace(config, lora_rank=AUTOMATIC_LORA_RANK)
        yield "train.precision=bfloat16", replace(config, precision="bfloat16")
        yield "train.zero_stage=3", replace(config, zero_stage=3)
        yield "train.offload=optimizer", replace(config, offload="optimizer")
        yield "train.offload=all with train.zero_stage=3", replace(config, offload="all", zero_stage=3)


def _choices(config: TrainConfig) -> Iterator[TrainConfig]:
    """Yields configs, best first. Checkpointing costs only time, so it comes before LoRA, which changes the result."""
    checkpointing = config.activation_checkpointing
    for rank in (0, AUTOMATIC_LORA_RANK) if config.lora_rank is None else (config.lora_rank,):
        for on in (False, True) if checkpointing is None else (checkpointing,):
            yield replace(config, lora_rank=rank, activation_checkpointing=on)


def _method(config: TrainConfig) -> str:
    method = f"LoRA adapters of rank {config.lora_rank}" if config.lora_rank else "every weight"
    return method + (" with activation checkpointing" if config.activation_checkpointing else "")
