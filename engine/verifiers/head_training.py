"""Fits a head by ridge regression. It keeps sums, not rows, so memory does not grow with the hidden states read."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import IO

import numpy as np
import scipy

from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.problem import family
from branchwise.engine.verifiers.calibration import Array, calibrate
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Tap, encode
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.survey import within
from branchwise.engine.verifiers.offline import replay

_FOLDS = 5
_PENALTIES = (0.05, 0.15, 0.5, 1.5, 5.0)
_LAST_STEP_WEIGHT = 4.0  # votes are weighted by the last score
_CENTERING = 0.5  # this share of a problem's mean is taken out: the job is to rank its solutions, not to rate it
_REPLAY_ROWS = 256


def train_head(
    labels: LabelSource, card: Card, engine: Engine, soft: bool = True, progress: Progress = no_progress
) -> Head:
    """Trains on the families in `card.trained_on`. Cross-validation by problem picks the penalty and calibrates."""
    rows = within(labels, frozenset(card.trained_on))
    fold_of = {key: index % _FOLDS for index, key in enumerate(card.trained_on)}
    moments: dict[int, Array] = {}
    folds: list[int] = []
    with tempfile.TemporaryFile() as spool:
        encoded = _encoded(rows(), engine, card.layers, sum(1 for _ in rows()), progress)
        for question, solutions in groupby(encoded, key=lambda row: row.question):
            if (table := _table(solutions, soft)) is not None:
                folds.append(fold := fold_of[family(question)])
                moments[fold] = moments.get(fold, 0) + _moments(table)
                np.save(spool, table)
        if len(moments) < 2:
            raise InputError("A head needs labelled steps of at least two kinds of problem, besides the gate's.")
        total = np.sum(list(moments.values()), axis=0)
        log_odds, targets = _cross_validate(spool, folds, {fold: _fits(total - own) for fold, own in moments.items()})
    calibrations = [calibrate(column, targets) for column in log_odds.T]
    best = min(range(len(_PENALTIES)), key=lambda index: calibrations[index].loss)
    slope, shift, _ = calibrations[best]
    fit = _fits(total)[:, best] * slope
    return Head(card, fit[1:].astype(np.float32), float(np.float32(fit[0] + shift)))


def _encoded(
    rows: Iterator[Labelled], engine: Engine, layers: tuple[int, ...], total: int, progress: Progress
) -> Iterator[Labelled]:
    """Labels from a file have no hidden states yet, so the generator reads them."""
    done = 0
    while chunk := list(islice(rows, _REPLAY_ROWS)):
        yield from (row for row in chunk if row.encodings is not None)
        unread = [row for row in chunk if row.encodings is None]
        for row, steps in zip(unread, replay(Tap(layers), engine, unread, encode), strict=True):
            if known := [step for step in steps if step is not None]:  # the others lie beyond the context
                yield replace(row, encodings=np.stack(known))
        progress(done := done + len(chunk), total)


def _table(solutions: Iterable[Labelled], soft: bool) -> Array | None:
    """One problem's labelled steps, as rows of (weight, encoding..., target)."""
    steps = [
        np.concatenate([[_LAST_STEP_WEIGHT if number == len(row.steps) else 1], encoding, [target]], dtype=np.float32)
        for row in solutions
        if row.encodings is not None
        for number, (encoding, target) in enumerate(zip(row.encodings, row.targets(soft), strict=False), 1)
        if target is not None
    ]
    return np.stack(steps) if steps else None


def _moments(table: Array) -> Array:
    """The weighted sums of products of (1, encoding..., target)."""
    weights, values = table[:, 0].astype(float), table[:, 1:].astype(float)
    values -= _CENTERING * np.average(values, axis=0, weights=weights)
    rows = np.column_stack([np.ones(len(table)), values]) * np.sqrt(weights)[:, None]
    return np.asarray(rows.T @ rows)


def _fits(moments: Array) -> Array:
    """A column of (bias, weights...) for each penalty, fitted on standardized features."""
    mean = moments[0, 1:] / moments[0, 0]
    covariance = moments[1:, 1:] / moments[0, 0] - np.outer(mean, mean)
    scale = np.sqrt(np.maximum(covariance.diagonal()[:-1], 1e-12))
    spectrum, basis = scipy.linalg.eigh(covariance[:-1, :-1] / np.outer(scale, scale))
    projected = basis.T @ (covariance[:-1, -1] / scale)
    weights = basis @ (projected[:, None] / np.add.outer(spectrum, _PENALTIES)) / scale[:, None]
    return np.vstack([(mean[-1] - mean[:-1] @ weights) / (1 - _CENTERING), weights])


def _cross_validate(spool: IO[bytes], folds: Sequence[int], fits: dict[int, Array]) -> tuple[Array, Array]:
    """Each step's prediction by the fits that never saw its problem, and its target."""
    spool.seek(0)
    predictions, targets = [], []
    for fold in folds:
        table = np.load(spool)
        predictions.append(fits[fold][0] + table[:, 1:-1] @ fits[fold][1:])
        targets.append(table[:, -1].copy())
    return np.concatenate(predictions), np.concatenate(targets)
