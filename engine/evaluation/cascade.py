"""A cascade's results at any threshold, from evaluations of each of its stages alone on the same problems.

Stages pass on only the question, so a stage's search is the same in the cascade as alone.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from branchwise.engine.cascade import is_final
from branchwise.engine.evaluation.run import PREDICTIONS, TREES, read_predictions
from branchwise.engine.evaluation.summary import Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.search.result import Usage, total
from branchwise.engine.statistics import proportion

Row = Mapping[str, Any]

_CANDIDATES, _CURVE_POINTS = 200, 8
_NEVER = 1.001  # a threshold that no score reaches
_COSTS = [field.name for field in fields(Usage)]


class StageResults:
    """`thresholds` has one for each stage but the last. Those that are None vary together."""

    def __init__(self, folders: Mapping[str, Path], thresholds: Sequence[float | None]) -> None:
        self._folders, self._given = folders, thresholds
        kept = ("predicted", "score", "correct", *_COSTS)
        stages = (
            [{key: row.get(key, 0) for key in kept} for row in read_predictions(each)] for each in folders.values()
        )
        self._problems = list(zip(*stages, strict=True))

    def choose(self, max_loss: float) -> float:
        """Returns the lowest threshold from which on the cascade stays within `max_loss` of its last stage."""
        least = sum(rows[-1]["correct"] for rows in self._problems) - max_loss * len(self._problems)
        chosen = _NEVER
        for candidate in reversed(self._candidates(_CANDIDATES)):
            if self._outcome(self.filled(candidate))[0] < least - 1e-9:
                break
            chosen = candidate
        return chosen

    def filled(self, threshold: float) -> list[float]:
        """Returns the thresholds with those that were not given set to this one. If all were, it replaces them."""
        vary_all = None not in self._given
        return [threshold if given is None or vary_all else given for given in self._given]

    def curve(self) -> list[dict[str, Any]]:
        points = []
        for threshold in self._candidates(_CURVE_POINTS):
            correct, costs = self._outcome(self.filled(threshold))
            points.append({"threshold": threshold, **proportion(correct, len(self._problems))._asdict(), **costs})
        return points

    def write(self, folder: Path, thresholds: Sequence[float], **rest: Any) -> tuple[Summary, dict[str, int]]:
        """Leaves the predictions and trees of the stages that answer. Returns how many problems each has answered."""
        tally, names, answered = Tally(), list(self._folders), Counter(dict.fromkeys(self._folders, 0))
        with ExitStack() as stack:
            write_row, write_tree = (stack.enter_context(writing_lines(folder / name)) for name in (PREDICTIONS, TREES))
            trees = [stack.enter_context((each / TREES).open(encoding="utf-8")) for each in self._folders.values()]
            predictions = zip(*map(read_predictions, self._folders.values()), strict=True)
            for rows, lines in zip(predictions, zip(*trees, strict=True), strict=True):
                last = _answering(rows, thresholds)
                row = rows[last] | _costs(rows[: last + 1]) | {"stage": names[last]}
                write_row(row)
                write_tree(json.loads(lines[last]))
                tally.add(row, None, 0.0, (0, 0), False)
                answered[names[last]] += 1
        return tally.summary(**rest), dict(answered)

    def _candidates(self, count: int) -> list[float]:
        scores = [
            row["score"] for rows in self._problems for row in rows[:-1] if is_final(row["predicted"], row["score"], 0)
        ]
        quantiles = np.quantile(scores, np.linspace(0, 1, count), method="lower").tolist() if scores else []
        return sorted({*quantiles, _NEVER})

    def _outcome(self, thresholds: Sequence[float]) -> tuple[int, dict[str, int | None]]:
        ran = [rows[: _answering(rows, thresholds) + 1] for rows in self._problems]
        costs = {name: total([row[name] for rows in ran for row in rows]) for name in ("flops", "generated_tokens")}
        return sum(rows[-1]["correct"] for rows in ran), costs


def _answering(rows: Sequence[Row], thresholds: Sequence[float]) -> int:
    finals = (
        n for n, threshold in enumerate(thresholds) if is_final(rows[n]["predicted"], rows[n]["score"], threshold)
    )
    return next(finals, len(thresholds))


def _costs(rows: Sequence[Row]) -> dict[str, int | None]:
    return {name: total([row[name] for row in rows]) for name in _COSTS}
