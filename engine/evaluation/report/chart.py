"""The scaling curve, accuracy against compute: as an image, and as the points that `chart.js` makes interactive."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from branchwise.engine.evaluation.comparison import TOKENS, Evaluation, Unit, labels, setups, unit_of
from branchwise.engine.evaluation.report.text import visible
from branchwise.engine.files import atomic_write
from branchwise.engine.statistics import mean, proportion


def series(runs: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """Returns a curve per setup, with a point per scale. Omits points of zero cost, which a log axis cannot show."""
    found, unit = [], unit_of(runs)
    for label, scales in setups(runs).items():
        if points := [point for seeds in scales if (point := _point(seeds, unit))["cost"] > 0]:
            found.append({"label": visible(label), "points": sorted(points, key=lambda point: point["cost"])})
    for label, run in zip(labels(runs), runs, strict=True):
        if points := [
            point for each in run.summary.get("curve", ()) if (point := _threshold_point(run, each, unit))["cost"]
        ]:
            found.append({"label": visible(f"{label}, by threshold"), "points": points})
    return found


def latency_series(runs: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """Returns the same curves against p90 latency, of the runs that have one."""
    found = []
    for label, scales in setups(runs).items():
        timed = [seeds for each in scales if (seeds := [run for run in each if run.latency])]
        points = [_point(seeds, TOKENS) | {"cost": fmean(run.latency or 0 for run in seeds)} for seeds in timed]
        if points:
            found.append({"label": visible(label), "points": sorted(points, key=lambda point: point["cost"])})
    return found


def latency_axis(runs: Sequence[Evaluation]) -> dict[str, str]:
    loads = dict.fromkeys(str(run.summary.get("concurrency") or "unknown") for run in runs if run.latency)
    return {"unit": "seconds", "title": f"Seconds a problem, p90, at concurrency {' or '.join(loads)}"}


def axis(runs: Sequence[Evaluation]) -> dict[str, str]:
    unit = unit_of(runs)
    return {"unit": unit.name, "title": f"{unit.name} a problem, {unit.note}"}


def save_picture(runs: Sequence[Evaluation], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for curve in series(runs):
        points = [(point["cost"], 100 * point["value"]) for point in curve["points"]]
        axes.plot(*zip(*points, strict=True), "o-", label=curve["label"])
    axes.set(xscale="log", xlabel=axis(runs)["title"], ylabel="Accuracy, % (mean over seeds)")
    axes.grid(alpha=0.3)
    for text in axes.legend().get_texts():
        text.set_parse_math(False)  # a setting may hold dollar signs
    with atomic_write(path) as scratch:
        figure.savefig(scratch, dpi=150)


def _threshold_point(cascade: Evaluation, point: dict[str, Any], unit: Unit) -> dict[str, Any]:
    cost, setting = (
        point[unit.field] / len(cascade.correct) / unit.size,
        f"{cascade.scale}, threshold {point['threshold']:.3f}",
    )
    return {"cost": cost, "budget": setting, "runs": 1, **{key: point[key] for key in ("value", "low", "high")}}


def _point(seeds: Sequence[Evaluation], unit: Unit) -> dict[str, Any]:
    first = seeds[0]
    if all(run.correct == first.correct for run in seeds):
        estimate = proportion(sum(first.correct.values()), len(first.correct))
    else:  # seeds share their problems, so they are not independent trials
        estimate = mean([fmean(run.correct[key] for run in seeds) for key in first.correct])
    cost = fmean(run.cost(unit) for run in seeds) / unit.size
    return {"cost": cost, "budget": visible(first.scale), "runs": len(seeds), **estimate._asdict()}
