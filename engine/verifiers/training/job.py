"""The job that the launcher gives the ranks, and the files in which they report back."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from branchwise.engine.files import read_document, write_document
from branchwise.engine.verifiers.training.config import TrainConfig

_FORMAT_VERSION = 1
JOB = "job.json"
PACKS = "packs.db"
CURVE = "curve.jsonl"
ERROR = "error.txt"
CHECKPOINTS = "checkpoints"
LATEST = f"{CHECKPOINTS}/latest"  # DeepSpeed writes it once every rank has saved its part
BEST = "best.safetensors"
EXPORT = "export"


@dataclass(frozen=True)
class TrainingJob:
    """In the journal of packs, the training packs come first and the validation packs follow."""

    config: TrainConfig
    backbone: str
    seed: int
    training_packs: int
    validation_packs: int
    device: str = "cpu"  # rank 0's device, set at each launch
    uses_zero: bool = True  # stored, since it decides the checkpoint's layout

    @property
    def steps(self) -> int:
        steps = math.ceil(self.config.epochs * self.training_packs / self.config.batch_packs)
        return min(steps, self.config.max_steps or steps)

    def save(self, folder: Path) -> None:
        write_document(folder / JOB, _FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "TrainingJob":
        fields = read_document(folder / JOB, _FORMAT_VERSION)
        return cls(**{**fields, "config": TrainConfig(**fields["config"])})
