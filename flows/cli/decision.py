"""Prints which of some evaluations to deploy."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from branchwise.engine.evaluation.caveats import not_better
from branchwise.engine.evaluation.comparison import Evaluation, labels, unit_of
from branchwise.engine.evaluation.decision import Limits, most_accurate
from branchwise.flows.process.console import plain


def latency_cell(run: Evaluation) -> str:
    if run.latency is None:
        return "replayed" if run.summary.get("reused_problems") else "-"
    return f"{run.latency:.3g} s at concurrency {run.summary.get('concurrency') or 'unknown'}"


def print_decision(runs: Sequence[Evaluation], limits: Limits) -> None:
    """A run's name is its folder, unless it came from MLflow."""
    within = f" within {limits}" if str(limits) else ""
    if left_out := sum(map(limits.unmeasured, runs)):
        print(f"\nLeft out: {left_out} of {len(runs)}. A replay has no latency (set reuse=false), a server no FLOPs.")
    if (index := most_accurate(runs, limits)) is None:
        print(f"\nNo run is{within}.")
        return
    best, unit = runs[index], unit_of(runs)
    if best.against_constant != "better":
        told = not any(run.against_constant == "better" for run in runs)  # below the table
        print(f"\nNo run{within} is recommended.{'' if told else f' {not_better(best)}'}")
        return
    name = "cross_validated_accuracy" if "cross_validated_accuracy" in best.summary else "accuracy"
    interval = f"{best.summary[f'{name}_low']:.1%} to {best.summary[f'{name}_high']:.1%}"
    print(plain(f"\nBest{within}: {best.name} ({labels(runs)[index]}, budget {best.scale})"))
    cost = f"{best.cost(unit) / unit.size:.1f} {unit.name} a problem"
    print(f"  {best.expected_accuracy:.1%} ({interval}), {cost}, p90: {latency_cell(best)}")
    print("  It was chosen on these problems, so confirm it on others. To serve it:")
    print_how_to_serve(best)


def print_how_to_serve(best: Evaluation) -> None:
    if not Path(folder := best.name).is_dir():
        folder = best.summary["mlflow_run_id"]
        _print_command("mlflow", "artifacts", "download", "-r", folder, "-a", "config.yaml", "-d", folder)
    local = ["url=null"] if "served.url" in best.setup else []
    stages = zip(best.summary.get("answered_by", ()), best.summary.get("thresholds", ()), strict=False)
    thresholds = [f"cascade.stages.{stage}.threshold={threshold!r}" for stage, threshold in stages]
    _print_command("branchwise", "deploy", "--config-dir", folder, "--config-name", "config", *local, *thresholds)


def _print_command(*words: str) -> None:
    print(plain(f"  {shlex.join(words)}"))
