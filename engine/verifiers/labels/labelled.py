"""A solution with a label for each step, and how it is stored."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.files import writing_lines
from branchwise.engine.verifiers.card import LabelKind

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Labelled:
    question: str
    steps: tuple[str, ...]
    labels: tuple[bool | None, ...]  # None is no label: it counts in no loss and no metric
    kind: LabelKind = "step"
    values: tuple[float | None, ...] | None = None  # soft labels
    correct: bool | None = None  # the whole solution, where that is known
    finished: bool = True
    generator: str | None = None  # the model whose samples made the labels
    encodings: NDArray[np.float32] | None = field(default=None, compare=False)  # a head's input for each step

    @property
    def rankable(self) -> bool:
        """An unfinished sample never votes, and is too easy to tell from a right one unless its steps are the point."""
        return self.correct is not None and (self.finished or self.kind == "step")

    def targets(self, soft: bool) -> list[float | None]:
        if soft and self.values is not None:
            return list(self.values)
        return [None if label is None else float(label) for label in self.labels]

    def to_row(self) -> dict[str, Any]:
        """TRL's stepwise columns, and ours beside them."""
        return {
            "prompt": self.question,
            "completions": self.steps,
            "labels": self.labels,
            "soft_labels": self.targets(soft=True),
            "label_kind": self.kind,
            "correct": self.correct,
            "finished": self.finished,
            "source": "model-labelled" if self.generator else "imported",
            "generator": self.generator,
            "format_version": FORMAT_VERSION,
        }


LabelSource = Callable[[], Iterator[Labelled]]  # reads afresh at each call, so that no pass holds every row


def write_labels(path: Path, rows: Iterable[Labelled]) -> None:
    with writing_lines(path) as write:
        for row in rows:
            write(row.to_row())
