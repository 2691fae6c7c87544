"""The input of a report: an evaluation and its folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.engine.evaluation.comparison import Evaluation, shared_problems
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


def paired(sources: Sequence[Source]) -> list[Source]:
    """Counts the runs of each data set on the problems that none of them has left out."""
    groups: dict[str, list[Evaluation]] = {}
    for run, _ in sources:
        groups.setdefault(run.summary["data_digest"], []).append(run)
    shared = {digest: shared_problems(runs) for digest, runs in groups.items()}
    found = []
    for run, folder in sources:
        ids = shared[run.summary["data_digest"]]
        found.append(Source(run if len(ids) == len(run.correct) else run.on(ids, folder), folder))
    return found
