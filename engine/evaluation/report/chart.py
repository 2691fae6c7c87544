"""The points of accuracy against compute. `chart.js` draws them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from branchwise.engine.evaluation.comparison import Evaluation, setups
from branchwise.engine.evaluation.report.text import visible
from branchwise.engine.statistics import mean, proportion


def series(runs: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """One for each setup, with a point for each scale. What cost nothing has no place on a log axis."""
    found = []
    for label, scales in setups(runs).items():
        if points := [point for point in map(_point, scales) if point["flops"] > 0]:
            found.append({"label": visible(label), "points": sorted(points, key=lambda point: point["flops"])})
    return found


def _point(seeds: Sequence[Evaluation]) -> dict[str, Any]:
    first = seeds[0]
    if all(run.correct == first.correct for run in seeds):
        estimate = proportion(sum(first.correct.values()), len(first.correct))
    else:  # seeds share their problems, so they are not further trials
        estimate = mean([fmean(run.correct[key] for run in seeds) for key in first.correct])
    flops = fmean(run.cost for run in seeds)
    return {"flops": flops, "budget": visible(first.scale), "runs": len(seeds), **estimate._asdict()}
