"""The model-labelled solutions that the built-in heads learn from, and a head's input for each of their steps."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from problems import problems

from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem
from branchwise.engine.verifiers.head import Tap, encode
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.methods import Labelling
from branchwise.engine.verifiers.labels.sampling import labelling_strategy, read_journal, sample_labels
from branchwise.engine.verifiers.offline import replay
from branchwise.flows.config.compose import compose_all
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.models import load_engine

_CHUNK = 32  # solutions that are read, and then saved, at once


@dataclass(frozen=True)
class Pool:
    model: str
    prompt: str
    equations: tuple[int, int]  # the fewest and the most in a problem, so that the model is often wrong
    span: tuple[int, int]  # of the problems of that kind
    solutions: int
    layers: tuple[int, ...] = ()  # that the model's head reads
    builtin_share: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.model}-{self.prompt}"

    @property
    def settings(self) -> Settings:
        overrides = [f"model={self.model}", "model.quantize=int8", "kv.memory_gb=8", "task=math"]
        return Settings.parse(compose_all([*overrides, f"prompt={self.prompt}"])[0])

    def sample(self, gsm8k: Path) -> None:
        with Journal(self._journal) as journal:
            if len(journal.positions()) == len(range(*self.span)):
                return
        settings, rows = self.settings, islice(problems(gsm8k, *self.equations, self.builtin_share), *self.span)
        asked = [Problem(str(number), row["question"], row["answer"], row=row) for number, row in enumerate(rows)]
        strategy = labelling_strategy(settings.sampling, settings.seed, settings.active_task, self.layers)
        labelling = Labelling("reference", self.solutions, corruptions=1)
        with showing_progress(f"Sampling {self.name}") as progress:
            sample_labels(load_engine(settings), asked, labelling, strategy, self._journal, progress=progress)

    @property
    def labels(self) -> LabelSource:
        return lambda: read_journal(self._journal)

    def read(self, other: "Pool", count: int) -> Iterator[Labelled]:
        """Yields solutions to the first `count` problems of another pool, with this model's hidden states."""
        rows = list(_contrasts(other.labels(), count))
        with Journal(Path(f"{self.model}-reads-{other.name}.db")) as journal:
            for start in range(len(journal.positions()), len(rows), _CHUNK):
                read = replay(Tap(self.layers), load_engine(self.settings), rows[start : start + _CHUNK], encode)
                for position, steps in enumerate(read, start):
                    np.save(array := io.BytesIO(), np.array(steps))
                    journal.put(position, None, array.getvalue())
            for position, row in enumerate(rows):
                yield replace(row, encodings=np.load(io.BytesIO(journal.data(position))))

    @property
    def _journal(self) -> Path:
        return Path(f"{self.name}.db")


def _contrasts(rows: Iterator[Labelled], count: int) -> Iterator[Labelled]:
    """Yields a right solution to each problem, and a wrong one up to its first error. More would teach little more."""
    for _, group in islice(groupby(rows, key=lambda row: row.question), count):
        solutions = list(group)
        yield from islice((row for row in solutions if row.correct), 1)
        for row in islice((row for row in solutions if False in row.labels), 1):
            end = row.labels.index(False) + 1
            cut = replace(row, steps=row.steps[:end], labels=row.labels[:end], values=None, correct=None)
            yield replace(cut, finished=row.finished and end == len(row.steps))
