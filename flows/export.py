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

_STATE, _SUMMARY, _CONFIG, _FORMAT_VERSION = "run.json", "summary.json", "config.yaml", 1


def export(reference: str, form: Format, test_files: Iterable[Path] = ()) -> Iterator[Json]:
    """`reference` is a folder, a record's file, or the id or name of a run in MLflow."""
    path, tested = Path(reference).expanduser(), {key for file in test_files for key in _families(file)}
    with tempfile.TemporaryDirectory(prefix="branchwise-") as downloads:
        if (path / _STATE).is_file():
            solutions = run_solutions(_in_folder(path), tested)
        elif is_record(path):
            solutions = record_solutions(path, tested)
        elif path.exists():
            raise InputError(f"{path} is neither a run nor a gateway's record. Give the folder of one.")
        else:
            solutions = run_solutions(list(_in_mlflow(reference, Path(downloads))), tested)
        yield from training_rows(solutions, form)


def _families(file: Path) -> set[str]:
    from branchwise.flows.config.task import Problems  # which imports Hydra

    data = DataConfig(str(file))
    task = built_in(decide_task({}, (), Problems(data, False)).section)
    return {family(problem.question) for problem in data.load("all", task=task)}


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
