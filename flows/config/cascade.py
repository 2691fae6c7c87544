"""The `cascade` section of the config."""

import re
from dataclasses import dataclass, field
from typing import Any

from branchwise.engine.errors import InputError

# What a stage has of its own. The data, the task and the seed are the command's.
STAGE_SECTIONS = (
    "model",
    "kv",
    "tensor_parallel",
    "pipeline_parallel",
    "prompt",
    "sampling",
    "search",
    "verifier",
    "budget",
    "vote",
    "aggregation",
)
MAX_STAGES = 8


@dataclass(frozen=True)
class StageSettings:
    overrides: tuple[str, ...] = ()
    threshold: float | None = None
    sections: dict[str, Any] | None = None  # which composing makes from the overrides


@dataclass(frozen=True)
class CascadeSettings:
    """`conf/config.yaml` says what each field means."""

    stages: dict[str, StageSettings] = field(default_factory=dict)
    max_loss: float = 0.01

    def __post_init__(self) -> None:
        if len(self.stages) == 1 or len(self.stages) > MAX_STAGES:
            raise InputError(f"A cascade has from 2 to {MAX_STAGES} stages, and this one has {len(self.stages)}.")
        if not 0 <= self.max_loss < 1:
            raise InputError(f"cascade.max_loss is a share of the problems, from 0 to 1, not {self.max_loss}.")
        for name, stage in self.stages.items():
            if not re.fullmatch(r"\w[\w-]{0,39}", name):  # it names a folder
                raise InputError(f"A stage's name takes up to 40 letters, digits, '_' and '-', not {name!r}.")
            if stage.threshold is not None and (name == list(self.stages)[-1] or stage.threshold < 0):
                raise InputError(f"cascade.stages.{name}.threshold must be 0 or more, and the last stage takes none.")

    @property
    def thresholds(self) -> list[float | None]:
        return [stage.threshold for stage in self.stages.values()][:-1]

    def require_thresholds(self) -> None:
        if None in self.thresholds:
            name = list(self.stages)[self.thresholds.index(None)]
            raise InputError(
                f"Set cascade.stages.{name}.threshold. `branchwise evaluate` chooses one, on validation problems."
            )
