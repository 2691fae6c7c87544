"""What a finished run shows in Prefect. Its UI renders Markdown, so only figures and our own words go there."""

import logging
from collections.abc import Mapping
from typing import Any

from prefect.artifacts import create_link_artifact, create_table_artifact

from branchwise.flows.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_COUNTS = "problems", "unanswered_problems", "unfinished_problems", "failed_problems", "left_out_problems"
_ACCURACIES = "accuracy", "accuracy_low", "accuracy_high", "constant_accuracy"
_OF_EACH = *_ACCURACIES, *_COUNTS, "budget", "generated_tokens", "flops"


def show_in_prefect(summary: Mapping[str, Any], tracker: Tracker) -> None:
    if "accuracy" in summary:
        log.info(
            "Accuracy: %.1f%% (%.1f to %.1f), and %.1f%% for a constant answer, on %d problems: %d unanswered, "
            "%d unfinished and %d failed. Left out as trained on: %d more.",
            *(100 * summary[key] for key in _ACCURACIES),
            *(summary[key] for key in _COUNTS),
        )
    elif "reason" in summary:
        log.info(
            "%s. %s", "Passed" if summary.get("promoted") or summary.get("deployed") else "Refused", summary["reason"]
        )
    create_table_artifact(_table(summary), description="Results")
    if link := tracker.link:
        create_link_artifact(link, "The run in MLflow")


def _table(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    if parts := summary.get("evaluations"):
        named = parts.items() if isinstance(parts, dict) else enumerate(parts)  # a pipeline's names are ours
        return [{"run": name, **{key: part[key] for key in _OF_EACH}} for name, part in named]
    figures = {**summary, **summary.get("metrics", {}).get("gate", {})}
    return [{"figure": key, "value": value} for key, value in figures.items() if isinstance(value, int | float)]
