"""Keeps the problems that a verifier is judged on apart from those that it is trained on."""

import logging
import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

from branchwise.engine.errors import CannotPassError
from branchwise.engine.problem import family
from branchwise.engine.verifiers.labels.labelled import Labelled, LabelSource
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.survey import within

log = logging.getLogger(__name__)

MAX_GATE_FAMILIES = 1000  # set aside from the training labels; more would cost time and decide nothing


def hold_out(families: Collection[str], fraction: float, purpose: str) -> frozenset[str]:
    """Returns a fixed, arbitrary share of the families, which always leaves at least one behind."""
    ranked = sorted(families, key=lambda key: blake2b(f"{purpose}:{key}".encode()).digest())
    return frozenset(ranked[: min(math.ceil(fraction * len(ranked)), len(ranked) - 1)])


def choose_gate(
    labels: LabelSource, families: Collection[str], fraction: float, given: Path | None, trained_on: Collection[str]
) -> list[Labelled]:
    """Returns the solutions in `given`, or else a share of the labels, less the families `trained_on`."""
    if given:
        return unseen(read_labels(given), trained_on, str(given))
    fresh = set(families) - set(trained_on)
    chosen = hold_out(fresh, min(fraction, MAX_GATE_FAMILIES / max(1, len(fresh))), "gate")
    if not chosen:
        raise CannotPassError("The labels have too few new kinds of problem to set any aside.")
    return [replace(row, encodings=None) for row in within(labels, chosen)()]


def training_families(families: Collection[str], gate: Iterable[Labelled]) -> set[str]:
    left = set(families) - {family(row.question) for row in gate}
    if not left:
        raise CannotPassError("Every labelled problem is one of the gate's, and those are never trained on.")
    return left


def unseen(rows: Iterable[Labelled], trained_on: Collection[str], source: str) -> list[Labelled]:
    """Leaves out the solutions to problems that were trained on, and says how many there were."""
    seen, everything = frozenset(trained_on), list(rows)
    kept = [row for row in everything if family(row.question) not in seen]
    if not kept:
        raise CannotPassError(f"Every problem of {source} was trained on, so it can judge nothing. Give other labels.")
    if dropped := len(everything) - len(kept):
        log.warning("%d solutions in %s are to problems that were trained on, and are left out.", dropped, source)
    return kept
