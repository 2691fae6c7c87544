"""Scores labelled solutions with a stored verifier, and plots its calibration."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from branchwise.engine.files import atomic_write
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.metrics import Report
from branchwise.engine.verifiers.offline import Scored, score_solutions
from branchwise.flows.config.reference import VerifierRef
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import showing_progress
from branchwise.flows.resources.models import load_engine, load_referenced
from branchwise.flows.runs.prefect_api import stage


@stage
def score_labels(settings: Settings, stored: VerifierRef, rows: Sequence[Labelled], what: str) -> list[Scored]:
    """The verifier is loaded from its files, with its own prompt, so that what is judged is what would be served."""
    verifier = load_referenced(stored, settings.verifier)
    if prompt := stored.card and stored.card.training.prompt:
        settings = replace(settings, prompt=Prompt.of(asdict(settings.prompt) | dict(prompt)))
    with showing_progress(f"Scoring {what}") as progress:
        engine = load_engine(settings) if verifier.taps else None
        return score_solutions(verifier, engine, rows, progress, settings.aggregation)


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
