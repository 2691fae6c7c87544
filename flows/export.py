"""`export`: finds a run or a gateway's record, and gives its solutions as rows for the TRL library."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from branchwise.engine.calls import Json
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.errors import InputError
from branchwise.engine.export.rows import Format, training_rows
from branchwise.engine.export.sources import FILES, Part, record_solutions, run_solutions
from branchwise.engine.files import read_document
from branchwise.engine.problem import family
from branchwise.engine.search.decision import built_in, decide_task
from branchwise.engine.verifiers.labels.record import is_record
from branchwise.flows.config.validation import validate

_STATE, _SUMMARY, _CONFIG, _FORMAT_VERSION = "run.json", "summary.json", "config.yaml", 1
_LAYOUT = "columns", "template", "header", "seed", "answer_lists", "decimal_mark", "options_by"  # of `data`


def export(reference: str, form: Format, test_files: Iterable[Path] = ()) -> Iterator[Json]:
    """`reference` is a folder, a record's file, or the id or name of a run in MLflow."""
    path = Path(reference).expanduser()
    with tempfile.TemporaryDirectory(prefix="branchwise-") as downloads:
        if (path / _STATE).is_file():
            parts = _in_folder(path)
        elif is_record(path):
            parts = None
        elif path.exists():
            raise InputError(f"{path} is neither a run nor a gateway's record. Give the folder of one.")
        else:
            parts = list(_in_mlflow(reference, Path(downloads)))
        tested = {key for file in test_files for key in _families(file, parts or ())}
        yield from training_rows(
            record_solutions(path, tested) if parts is None else run_solutions(parts, tested), form
        )


def _families(file: Path, parts: Iterable[Part]) -> set[str]:
    """Reads the file as the run read its own problems, so that a template or a column gives the same questions."""
    from branchwise.flows.config.task import Problems  # which imports Hydra

    sections = [part.config["data"] for part in parts if "data" in part.config] or [{}]
    layouts = ({key: own[key] for key in _LAYOUT if key in own} | {"path": str(file)} for own in sections)
    found: set[str] = set()
    for data in {validate(DataConfig, layout, "data") for layout in layouts}:
        task = built_in(decide_task({}, (), Problems(data, False)).section)
        found.update(family(problem.question) for problem in data.load("all", task=task))
    return found


def _in_folder(run: Path) -> list[Part]:
    """Returns the run and all the runs inside it. A sweep may also list some that are elsewhere."""
    if not (run / _SUMMARY).exists() and not any((run / name).exists() for name in FILES):
        raise InputError(f"{run} holds no finished run. If it was interrupted, repeat its command to finish it.")
    listed = read_document(run / _SUMMARY, _FORMAT_VERSION).get("parts", ()) if (run / _SUMMARY).exists() else ()
    folders = dict.fromkeys([*(run / part for part in listed), *sorted(state.parent for state in run.rglob(_STATE))])
    return [Part(folder, read_document(folder / _STATE, _FORMAT_VERSION)["identity"]) for folder in folders]


def _in_mlflow(reference: str, downloads: Path) -> Iterator[Part]:
    from branchwise.flows.config.compose import from_yaml
    from branchwise.flows.tracking.lookup import download_nested, locate  # MLflow is slow to import

    for folder in download_nested(locate(reference), downloads, (_CONFIG, *FILES)):
        if (folder / _CONFIG).exists():
            yield Part(folder, from_yaml((folder / _CONFIG).read_text(encoding="utf-8")))
