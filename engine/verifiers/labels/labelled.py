"""A solution with a label for each step, and how it is stored."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.files import atomic_write
from branchwise.engine.search.node import with_stated
from branchwise.engine.tasks.task import Task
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
    private: bool = False  # the text of a gateway's client, which only owner-only files may hold
    cue: str = ""  # the words that made the generator state its answer after the last step, with that answer
    sampled_text: str | None = field(default=None, compare=False)  # the solution, with the white space between steps

    @property
    def rankable(self) -> bool:
        """An unfinished sample never votes, and is too easy to tell from a right one unless its steps are the point."""
        return self.correct is not None and (self.finished or self.kind == "step")

    def answer(self, task: Task) -> str | None:
        answered = with_stated("\n".join(self.steps), self.cue)
        return task.given(self.question).extract(answered) if self.finished else None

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
            "cue": self.cue,
            **({"sampled_text": self.sampled_text} if self.sampled_text else {}),
            "private": self.private,
            "format_version": FORMAT_VERSION,
        }


LabelSource = Callable[[], Iterator[Labelled]]  # reads afresh at each call, so that no pass holds every row


def write_labels(path: Path, rows: Iterable[Labelled]) -> None:
    """Leaves the file readable by its owner alone if any row is private."""
    private = False
    with atomic_write(path) as scratch:
        scratch.touch(0o600)
        with scratch.open("w", encoding="utf-8") as file:
            for row in rows:
                private |= row.private
                print(json.dumps(row.to_row(), allow_nan=False), file=file)
        if not private:
            scratch.chmod(0o600 | path.parent.stat().st_mode & 0o044)
