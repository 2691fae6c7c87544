"""The settings of a training run."""

from dataclasses import dataclass
from typing import Literal

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.marks import Decisive, Neutral


@dataclass(frozen=True)
class TrainConfig:
    problems: Decisive[int | None] = None  # how many problems to sample labels for
    soft: Decisive[bool] = True  # learn the soft labels where there are any
    # A head.
    layers: Decisive[tuple[int, ...] | None] = None
    # A separate model.
    backbone: Decisive[str | None] = None
    init: Decisive[str | None] = None
    lora_rank: Decisive[int | None] = None  # 0 trains every weight. None does too, if that fits in memory
    ranks: Decisive[int] = 1
    precision: Decisive[Literal["auto", "float32", "bfloat16"]] = "auto"
    learning_rate: Decisive[float | None] = None
    epochs: Decisive[float] = 2
    max_steps: Decisive[int | None] = None
    pack_tokens: Decisive[int] = 512
    batch_packs: Decisive[int] = 4
    validation_fraction: Decisive[float] = 0.1
    validate_every: Decisive[int] = 25
    patience: Decisive[int] = 4
    activation_checkpointing: Neutral[bool | None] = None  # None: if training does not fit without it
    zero_stage: Neutral[Literal[2, 3]] = 2
    offload: Neutral[Literal["none", "optimizer", "all"]] = "none"
    memory_gb: Neutral[float | None] = None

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
        if self.precision != "auto":
            return self.precision == "bfloat16"
        import torch  # settings are checked before it is imported

        return gpu or bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # each processor with AMX has it too

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (3e-4 if self.lora_rank else 5e-5)
