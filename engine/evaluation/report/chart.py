"""The points of accuracy against compute. `chart.js` draws them."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.report.text import visible
from branchwise.engine.statistics import mean, proportion


def series(runs: Sequence[Evaluation], labels: Sequence[str]) -> list[dict[str, Any]]:
    """One for each label, with a point for each scale. A run that cost nothing has no place on a log axis."""
    setups: dict[str, dict[str, list[Evaluation]]] = {}
    for run, label in zip(runs, labels, strict=True):
        if run.cost > 0:
            setups.setdefault(label, {}).setdefault(run.scale, []).append(run)
    return [
        {"label": label, "points": sorted(map(_point, scales.values()), key=lambda point: point["flops"])}
        for label, scales in setups.items()
    ]


def _point(seeds: Sequence[Evaluation]) -> dict[str, Any]:
    first = seeds[0]
    if all(run.correct == first.correct for run in seeds):
        estimate = proportion(sum(first.correct.values()), len(first.correct))
    else:  # seeds share their problems, so they are not further trials
        estimate = mean([fmean(run.correct[key] for run in seeds) for key in first.correct])
    flops = fmean(run.cost for run in seeds)
    return {"flops": flops, "budget": visible(first.scale), "runs": len(seeds), **estimate._asdict()}
