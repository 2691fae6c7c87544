"""`compare`: evaluations against the first of them, paired by problem."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import Difference, Evaluation, difference, labels
from branchwise.engine.evaluation.decision import Limits, best_within
from branchwise.engine.evaluation.report import paired, write_report
from branchwise.flows.runs.results import find_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    runs: list[Evaluation]  # counted on the problems that they share
    differences: list[Difference]  # of each later run from the first
    limits: Limits

    @property
    def summary(self) -> dict[str, Any]:
        """Has the shape of a sweep's summary, with each run's difference from the first."""
        rows = [run.summary | {"name": run.name} for run in self.runs]
        for row, found in zip(rows[1:], self.differences, strict=True):
            row |= zip(("gain", "gain_low", "gain_high"), found.gain, strict=True)
            row |= {"p_value": found.p_value, "verdict": found.verdict, "gained": found.gained, "lost": found.lost}
        return {"evaluations": rows, "best": best_within(self.runs, self.limits)}


def compare(references: Sequence[str], report: Path | None, limits: Limits) -> Comparison:
    """Each reference is a folder, or the id or name of a run in MLflow."""
    if report and report.suffix.lower() not in (".html", ".htm"):  # a run or a data file may have landed in its place
        raise InputError(f"--report takes the name of the file to write, ending in .html, and not {report}.")
    with tempfile.TemporaryDirectory(prefix="branchwise-") as downloads:
        sources = [each for name in references for each in find_sources(name, Path(downloads), trees=bool(report))]
        sources = paired(sources)
        runs = [source.evaluation for source in sources]
        differences = [difference(run, runs[0]) for run in runs[1:]]
        if not (differences or (runs and (report or str(limits)))):
            raise InputError("There is one evaluation, and nothing to compare it with. Give two or more runs.")
        if report:
            write_report(report.expanduser(), f"Against {labels(runs)[0]}" if differences else runs[0].name, sources)
            log.info("The report is in %s", report)
    return Comparison(runs, differences, limits)
