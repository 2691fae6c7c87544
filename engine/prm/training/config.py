"""The settings of a training run."""

from dataclasses import dataclass
from typing import Literal

from branchwise.engine.errors import InputError, require_positive


@dataclass(frozen=True)
class TrainConfig:
    problems: int | None = None  # to sample labels for
    soft: bool = True  # learn the soft labels where there are any
    # A head.
    layers: tuple[int, ...] | None = None
    # A separate model.
    backbone: str | None = None
    init: str | None = None
    lora_rank: int | None = None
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

    def __post_init__(self) -> None:
        counts = ("problems", "lora_rank", "ranks", "max_steps", "pack_tokens", "batch_packs", "validate_every")
        names = (*counts, "patience", "learning_rate", "epochs")
        require_positive("train", **{name: getattr(self, name) for name in names})
        if not 0 < self.validation_fraction < 1:
            raise InputError(f"train.validation_fraction must lie between 0 and 1, not {self.validation_fraction}.")
        if self.batch_packs % self.ranks:
            raise InputError(f"train.batch_packs={self.batch_packs} must be a multiple of train.ranks={self.ranks}.")

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (3e-4 if self.lora_rank else 5e-5)
