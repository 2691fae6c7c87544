"""Assembles the report, with a Content Security Policy that allows only its own script and style."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from branchwise.engine.evaluation.caveats import caveats
from branchwise.engine.evaluation.comparison import labels
from branchwise.engine.evaluation.recommendation import Recommendation
from branchwise.engine.evaluation.report import chart, sample, tables
from branchwise.engine.evaluation.report.source import Source
from branchwise.engine.evaluation.report.text import MAX_CHARACTERS, visible
from branchwise.engine.files import atomic_write

REPORT = "report.html"


def write_report(path: Path, title: str, sources: Sequence[Source], advice: Recommendation | None = None) -> None:
    """Writes the report, with the first of the `sources` as the baseline for differences. It opens with `advice`."""
    runs = [source.evaluation for source in sources]
    shown = [
        {
            "label": visible(label),
            "name": visible(run.name),
            "settings": visible(f"budget {run.scale}, seed {run.summary['seed']}"),
            "problems": len(run.correct),
            "page_size": run.summary.get("page_size"),
            "trees": trees,
        }
        for run, label, trees in zip(runs, labels(runs), sample.sample(sources), strict=True)
    ]
    latency = {"series": chart.latency_series(runs) if len(runs) > 1 else [], "axis": chart.latency_axis(runs)}
    style = _asset("report.css")
    script = "\n".join(map(_asset, ("dom.js", "chart.js", "tree.js", "explorer.js")))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(_asset("report.html")).render(
        title=visible(title),
        advice=advice,
        visible=visible,
        runs=shown,
        results=tables.results(runs),
        caveats=[visible(sentence) for sentence in caveats(runs, labels(runs))],
        by_difficulty=tables.by_difficulty(runs),
        pass_at=tables.pass_at(runs),
        limits={
            "problems": sample.MAX_PROBLEMS,
            "steps": sample.MAX_STEPS,
            "bytes": sample.MAX_BYTES,
            "characters": MAX_CHARACTERS,
        },
        has_latency=bool(latency["series"]),
        data=sample.embedded(
            {"series": chart.series(runs), "axis": chart.axis(runs), "latency": latency, "runs": shown}
        ),
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )
    with atomic_write(path) as scratch:
        scratch.write_bytes(page.encode())


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
