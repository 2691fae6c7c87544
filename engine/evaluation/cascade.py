"""A cascade's results at any threshold, from evaluations of each of its stages alone on the same problems.

Stages pass on only the question, so a stage's search is the same in the cascade as alone.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.cascade import deciding_score
from branchwise.engine.evaluation.run import PREDICTIONS, TREES, read_predictions
from branchwise.engine.evaluation.summary import Load, Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.search.result import Usage, total
from branchwise.engine.statistics import Estimate, proportion
from branchwise.engine.tasks.task import Task

Row = Mapping[str, Any]

_CANDIDATES, _CURVE_POINTS, _FOLDS = 200, 8, 10
_NEVER = 1.001  # a threshold that no score reaches
_ALL = slice(None)  # of the problems
_COSTS = [field.name for field in fields(Usage)]


class StageResults:
    """`thresholds` has one for each stage but the last. Those that are None vary together."""

    def __init__(self, folders: Mapping[str, Path], thresholds: Sequence[float | None]) -> None:
        self._folders, self._given = folders, thresholds
        stages = [{row["id"]: _figures(row) for row in read_predictions(each)} for each in folders.values()]
        self.ids = dict.fromkeys(key for key in stages[0] if all(key in stage for stage in stages))
        self._problems = [[stage[key] for stage in stages] for key in self.ids]
        self._correct = np.array([[row["correct"] for row in rows] for rows in self._problems], bool)
        self._scores = np.array([[row["deciding_score"] for row in rows] for rows in self._problems])

    def choose(self, max_loss: float, among: NDArray[np.bool_] | slice = _ALL) -> float:
        """Returns the lowest threshold that, like all above it, loses at most `max_loss` against the last stage."""
        last = self._correct[among, -1]
        least, chosen = last.sum() - max_loss * len(last), _NEVER
        for candidate in reversed(self._candidates(_CANDIDATES, among)):
            if self._right(candidate)[among].sum() < least - 1e-9:
                break
            chosen = candidate
        return chosen

    def cross_validated(self, max_loss: float) -> Estimate:
        """Returns the accuracy when each problem gets a threshold that was chosen without it."""
        folds = np.arange(len(self._problems)) % _FOLDS
        right = (self._right(self.choose(max_loss, folds != fold))[folds == fold].sum() for fold in np.unique(folds))
        return proportion(int(sum(right)), len(folds))

    def filled(self, threshold: float) -> list[float]:
        """Returns the thresholds with those that were not given set to this one. If all were, it replaces them."""
        vary_all = None not in self._given
        return [threshold if given is None or vary_all else given for given in self._given]

    def curve(self) -> list[dict[str, Any]]:
        points = []
        for threshold in self._candidates(_CURVE_POINTS):
            lasts = answering(self._scores, self.filled(threshold))
            ran = [row for rows, last in zip(self._problems, lasts, strict=True) for row in rows[: last + 1]]
            accuracy = proportion(int(self._right(threshold).sum()), len(self._problems))
            costs = {name: total([row[name] for row in ran]) for name in ("flops", "generated_tokens")}
            points.append({"threshold": threshold, **accuracy._asdict(), **costs})
        return points

    def write(
        self, folder: Path, thresholds: Sequence[float], task: Task, **rest: Any
    ) -> tuple[Summary, dict[str, int]]:
        """Leaves the predictions and trees of the stages that answer. Returns how many problems each has answered."""
        tally, names, answered = Tally(task), list(self._folders), Counter(dict.fromkeys(self._folders, 0))
        stages = zip(*map(self._read, self._folders.values()), strict=True)
        with writing_lines(folder / PREDICTIONS) as write_row, writing_lines(folder / TREES) as write_tree:
            for found, last in zip(stages, answering(self._scores, thresholds), strict=True):
                rows, trees = zip(*found, strict=True)
                row = rows[last] | _costs(rows[: last + 1]) | {"stage": names[last]}
                row["seen_in_training"] = any(each.get("seen_in_training") for each in rows)
                write_row(row)
                write_tree(json.loads(trees[last]))
                tally.add(row)
                answered[names[last]] += 1
        return Summary(**tally.figures(), **Load().figures(), **rest), dict(answered)

    def _read(self, folder: Path) -> Iterator[tuple[dict[str, Any], str]]:
        with (folder / TREES).open(encoding="utf-8") as trees:
            yield from (pair for pair in zip(read_predictions(folder), trees, strict=True) if pair[0]["id"] in self.ids)

    def _candidates(self, count: int, among: NDArray[np.bool_] | slice = _ALL) -> list[float]:
        return sorted({*thresholds_among(self._scores[among, :-1], count), _NEVER})

    def _right(self, threshold: float) -> NDArray[np.bool_]:
        return self._correct[np.arange(len(self._correct)), answering(self._scores, self.filled(threshold))]


def thresholds_among(scores: NDArray[np.float64], count: int) -> list[float]:
    """Returns evenly spaced quantiles of the deciding scores."""
    scores = scores[scores >= 0]
    return np.quantile(scores, np.linspace(0, 1, count), method="lower").tolist() if len(scores) else []


def answering(scores: NDArray[np.float64], thresholds: Sequence[float]) -> NDArray[np.intp]:
    """Returns each problem's first stage whose answer is final. `scores` has a column for each stage."""
    return np.asarray((scores >= np.array([*thresholds, -np.inf])).argmax(axis=1))


def _figures(row: Row) -> Row:
    score = deciding_score(row["predicted"], row["score"], row.get("consensus", 1))
    return {key: row.get(key, 0) for key in ("correct", *_COSTS)} | {"deciding_score": score}


def _costs(rows: Sequence[Row]) -> dict[str, int | None]:
    return {name: total([row[name] for row in rows]) for name in _COSTS}
