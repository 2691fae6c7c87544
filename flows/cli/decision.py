"""Prints which of some evaluations to deploy."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from branchwise.engine.evaluation.comparison import Evaluation, labels, unit_of
from branchwise.engine.evaluation.decision import Limits, best_within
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
    if (index := best_within(runs, limits)) is None:
        print(f"\nNo run is{within}.")
        return
    best, unit = runs[index], unit_of(runs)
    interval = f"{best.summary['accuracy_low']:.1%} to {best.summary['accuracy_high']:.1%}"
    print(plain(f"\nBest{within}: {best.name} ({labels(runs)[index]}, budget {best.scale})"))
    cost = f"{best.cost(unit) / unit.size:.1f} {unit.name} a problem"
    print(f"  {best.accuracy:.1%} ({interval}), {cost}, p90: {latency_cell(best)}")
    print("  It was chosen on these problems, so confirm it on others. To serve it:")
    if not Path(folder := best.name).is_dir():
        folder = best.summary["mlflow_run_id"]
        _print_command("mlflow", "artifacts", "download", "-r", folder, "-a", "config.yaml", "-d", folder)
    local = ["url=null"] if "served.url" in best.setup else []
    _print_command("branchwise", "deploy", "--config-dir", folder, "--config-name", "config", *local)


def _print_command(*words: str) -> None:
    print(plain(f"  {shlex.join(words)}"))
