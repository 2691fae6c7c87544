"""Fits a head. Value labels give it one output, and step labels two: a solution's value and a step's soundness."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from tempfile import TemporaryFile

import numpy as np

from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.problem import family
from branchwise.engine.verifiers.calibration import Array
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Tap, encode
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.survey import within
from branchwise.engine.verifiers.offline import replay
from branchwise.engine.verifiers.ridge import Fit, Ridge

_FOLDS = 5
_LAST_STEP_WEIGHT = 4.0  # votes are weighted by the last value
_CENTERING = 0.5  # this share of a problem's mean value is taken out: the job is to rank its solutions, not to rate it
_REPLAY_ROWS = 256


@dataclass(frozen=True)
class CrossFit:
    """A head, and the heads of its cross-validation, which score its training problems fairly."""

    head: Head
    _by_family: Mapping[str, Head]

    def without(self, question: str) -> Head:
        """Returns a head that was not trained on the question's family."""
        return self._by_family.get(family(question), self.head)


def cross_fit(
    labels: LabelSource, card: Card, engine: Engine, soft: bool = True, progress: Progress = no_progress
) -> CrossFit:
    """Trains on the families in `card.trained_on`."""
    rows, stepwise = within(labels, frozenset(card.trained_on)), card.label_kind == "step"
    fold_of = {key: index % _FOLDS for index, key in enumerate(card.trained_on)}
    with TemporaryFile() as first, TemporaryFile() as second:
        value, soundness = Ridge(first, _CENTERING), Ridge(second, 0.0)
        encoded = _encoded(rows(), engine, card, sum(1 for _ in rows()), progress)
        for question, solutions in groupby(encoded, key=lambda pair: pair[0].question):
            values: list[Array] = []
            steps: list[Array] = []
            for row, encodings in solutions:
                values += _examples(encodings, _outcomes(row) if stepwise else row.targets(soft), _LAST_STEP_WEIGHT)
                steps += _examples(encodings, row.targets(soft)) if stepwise else []
            for ridge, table in (value, values), (soundness, steps):
                if table:
                    ridge.add(np.stack(table), fold_of[family(question)])
        fits: list[Fit] = [value.fit(), soundness.fit()] if stepwise else [value.fit()]
    heads = [Head(card, *(fit.without.get(fold, fit.whole) for fit in fits)) for fold in range(_FOLDS)]
    return CrossFit(Head(card, *(fit.whole for fit in fits)), {key: heads[fold] for key, fold in fold_of.items()})


def _encoded(
    rows: Iterator[Labelled], engine: Engine, card: Card, total: int, progress: Progress
) -> Iterator[tuple[Labelled, Array]]:
    """The generator reads the rows that lack both parts of a head's input, such as those from a file."""
    done = 0
    while chunk := list(islice(rows, _REPLAY_ROWS)):
        unread = []
        for row in chunk:
            if row.encodings is not None and row.encodings.ndim == 3:
                yield row, row.encodings
            else:
                unread.append(row)
        for row, steps in zip(unread, replay(Tap(card.layers), engine, unread, encode), strict=True):
            if known := [step for step in steps if step is not None]:  # the others lie beyond the context
                yield row, np.stack(known)
        progress(done := done + len(chunk), total)


def _outcomes(row: Labelled) -> list[float | None]:
    """Returns for each step whether the solution ends right. With no verdict, a wrong step means that it does not."""
    if row.correct is not None:
        return [float(row.correct)] * len(row.steps)
    if False not in row.labels:
        return row.targets(soft=False)
    error = row.labels.index(False)
    return [*[None] * error, *[0.0] * (len(row.steps) - error)]


def _examples(encodings: Array, targets: Sequence[float | None], last_weight: float = 1.0) -> list[Array]:
    """Returns a solution's labelled steps, each as (weight, encoding..., target)."""
    return [
        np.concatenate([[last_weight if number == len(targets) else 1], encoding.ravel(), [target]], dtype=np.float32)
        for number, (encoding, target) in enumerate(zip(encodings, targets, strict=False), 1)
        if target is not None
    ]
