"""What a stored verifier says about itself, in the `branchwise.json` beside its weights."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from branchwise.engine.errors import InputError
from branchwise.engine.files import read_document, write_document
from branchwise.engine.search.decision import Training

FORMAT_VERSION = 3  # 2 adds `outputs`, and 3 `task`, `prompt` and `threshold`
FILE = "branchwise.json"

# "step" says whether a step is right. "value" says whether it leads to the right answer.
LabelKind = Literal["step", "value"]
Kind = Literal["head", "prm", "orm"]


@dataclass(frozen=True)
class Card:
    kind: Kind
    label_kind: LabelKind
    step_separator: str
    trained_on: tuple[str, ...]  # problem families
    format: str | None = None  # of a separate model's input
    generator: str | None = None  # that a head reads
    generator_fingerprint: str | None = None
    layers: tuple[int, ...] = ()  # that a head pools
    parent: str | None = None  # the id of the verifier that this one was warm-started or quantized from
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    outputs: int = 1  # 2 for a head that scores each step's soundness beside its value
    # The sections of the settings that it was trained under. A card of an earlier format has none of these three.
    task: dict[str, Any] | None = field(default=None, hash=False)
    prompt: dict[str, Any] | None = field(default=None, hash=False)
    threshold: float | None = None  # a step that scores under this is taken to be wrong

    @property
    def aggregation(self) -> str:
        """A value already speaks for the whole path. A path with a wrong step is as good as that step."""
        return "min" if self.label_kind == "step" and self.kind != "orm" and self.outputs == 1 else "last"

    @property
    def training(self) -> Training:
        """The task and the prompt. A head's card of an earlier format gives only the prompt's separator."""
        separator = {"step_separator": self.step_separator} if self.kind == "head" else None
        return Training(self.task, self.prompt or separator, self.trained_on)

    def save(self, folder: Path) -> None:
        write_document(folder / FILE, FORMAT_VERSION, asdict(self))

    @classmethod
    def find(cls, folder: Path) -> "Card | None":
        """Returns None for a checkpoint that was not made here."""
        if not (folder / FILE).exists():
            return None
        fields = read_document(folder / FILE, FORMAT_VERSION)
        try:
            return cls(**{**fields, "trained_on": tuple(fields["trained_on"]), "layers": tuple(fields["layers"])})
        except (TypeError, KeyError) as error:
            raise InputError(f"{folder / FILE} is damaged: {error}.") from None
