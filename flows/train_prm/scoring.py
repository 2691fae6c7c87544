"""Scores labelled solutions with a stored verifier, and logs how well it did."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.engine.files import atomic_write
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.metrics import Report, Scores, measure
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.models import VerifierRef, load_engine, load_referenced
from branchwise.flows.runs.prefect_api import stage


@stage
def score_labels(settings: Settings, stored: VerifierRef, rows: Sequence[Labelled], what: str) -> tuple[Scores, Report]:
    """The verifier is loaded from its files, so that what is judged is what would be served."""
    verifier = load_referenced(stored, settings.verifier)
    with showing_progress(f"Scoring {what}") as progress:
        engine = load_engine(settings) if verifier.taps else None
        scored = score_solutions(verifier, engine, rows, progress, settings.aggregation)
    return [each.step_scores for each in scored], measure(rows, scored, settings.active_task)


def plot_calibration(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="mean score", ylabel="mean label", title="Calibration of steps", aspect="equal")
    axes.plot([0, 1], [0, 1], color="lightgray", linestyle="--")
    axes.plot([score for score, _, _ in report.reliability], [label for _, label, _ in report.reliability], marker="o")
    for score, label, steps in report.reliability:
        axes.annotate(str(steps), (score, label), xytext=(5, -10), textcoords="offset points", fontsize=8)
    with atomic_write(path) as scratch:
        figure.savefig(scratch, dpi=120)
