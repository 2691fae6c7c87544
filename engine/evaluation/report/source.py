"""The input of a report: an evaluation and its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.run import read_predictions


class Source(NamedTuple):
    evaluation: Evaluation
    folder: Path  # holds its predictions and trees

    @classmethod
    def read(cls, folder: Path, name: str) -> "Source":
        return cls(Evaluation.read(folder, name), folder)

    @classmethod
    def unpublished(cls, folder: Path, name: str, summary: Mapping[str, Any]) -> "Source":
        """Builds the source for a run's own report, which is written before its `summary.json`."""
        correct = {row["id"]: row["correct"] for row in read_predictions(folder)}
        return cls(Evaluation(name, dict(summary), correct), folder)
