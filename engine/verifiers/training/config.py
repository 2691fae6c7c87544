"""The settings of a training run."""

from dataclasses import dataclass
from typing import Literal

from branchwise.engine.errors import InputError, require_positive


@dataclass(frozen=True)
class TrainConfig:
    problems: int | None = None  # how many problems to sample labels for
    soft: bool = True  # learn the soft labels where there are any
    # A head.
    layers: tuple[int, ...] | None = None
    # A separate model.
    backbone: str | None = None
    init: str | None = None
    lora_rank: int | None = None  # 0 trains every weight. None does too, if that fits in memory
    ranks: int = 1
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    learning_rate: float | None = None
    epochs: float = 2
    max_steps: int | None = None
    pack_tokens: int = 512
    batch_packs: int = 4
    validation_fraction: float = 0.1
    validate_every: int = 25
    patience: int = 4
    activation_checkpointing: bool | None = None  # None: if training does not fit without it
    zero_stage: Literal[2, 3] = 2
    offload: Literal["none", "optimizer", "all"] = "none"
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        counts = ("problems", "ranks", "max_steps", "pack_tokens", "batch_packs", "validate_every")
        names = (*counts, "patience", "learning_rate", "epochs", "memory_gb")
        require_positive("train", **{name: getattr(self, name) for name in names})
        if (self.lora_rank or 0) < 0:
            raise InputError(f"train.lora_rank must be 0 or more, not {self.lora_rank}.")
        if self.offload == "all" and self.zero_stage != 3:
            raise InputError("train.offload=all moves the weights, which needs train.zero_stage=3.")
        if not 0 < self.validation_fraction < 1:
            raise InputError(f"train.validation_fraction must lie between 0 and 1, not {self.validation_fraction}.")
        if self.batch_packs % self.ranks:
            raise InputError(f"train.batch_packs={self.batch_packs} must be a multiple of train.ranks={self.ranks}.")

    def uses_bfloat16(self, gpu: bool) -> bool:
        return gpu if self.precision == "auto" else self.precision == "bfloat16"

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (3e-4 if self.lora_rank else 5e-5)
