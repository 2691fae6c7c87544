"""Finds finished evaluations by folder, or by their id or name in MLflow."""

import tempfile
from pathlib import Path

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation.comparison import Evaluation
from branchwise.engine.evaluation.report import Source
from branchwise.engine.evaluation.run import FORMAT_VERSION
from branchwise.engine.files import read_document

_SUMMARY = "summary.json"


def find_evaluations(reference: str) -> list[Evaluation]:
    with tempfile.TemporaryDirectory(prefix="branchwise-") as downloads:
        return [source.evaluation for source in find_sources(reference, Path(downloads), trees=False)]


def find_sources(reference: str, downloads: Path, trees: bool) -> list[Source]:
    """Returns the evaluations in a run, sweep or pipeline. Files from MLflow are put in `downloads`."""
    folder = Path(reference).expanduser()
    if folder.is_dir():
        found = _in_folder(folder)
    else:
        from branchwise.flows.tracking.lookup import download, locate  # MLflow is slow to import

        found = download(locate(reference), downloads, trees)
    if not found:
        raise InputError(f"{reference} holds no evaluation. Give a run of `evaluate`, `tune` or `pipeline`.")
    return found


def _in_folder(folder: Path) -> list[Source]:
    if not (folder / _SUMMARY).exists():
        raise InputError(f"{folder} holds no finished run. If it was interrupted, repeat its command to finish it.")
    summary = read_document(folder / _SUMMARY, FORMAT_VERSION)
    if "accuracy" in summary:
        return [Source.read(folder, str(folder))]
    return [Source.read(folder / part, str(folder / part)) for part in summary.get("parts", ())]
