"""Closes the runs whose process was killed, whether or not they are ever resumed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from branchwise.engine.files import read_document, short_digest, write_document
from branchwise.flows.runs.prefect_api import close_flow_run
from branchwise.flows.tracking.connection import store_folder
from branchwise.flows.tracking.tracker import Tracker

_FORMAT_VERSION = 1


@contextmanager
def watched(folder: Path, tracker: Tracker, flow_run_id: str) -> Iterator[None]:
    """Keeps a note of the run, under a lock that ends with this process. A note with a free lock is a killed run's."""
    notes = store_folder() / "running"
    for note in notes.glob("[!.]*.json"):
        with suppress(Timeout), FileLock(note.with_suffix(".lock"), timeout=0):
            _close(note)
    own = notes / f"{short_digest(bytes(folder.resolve()))}.json"
    with FileLock(own.with_suffix(".lock")):
        write_document(own, _FORMAT_VERSION, {"run_key": tracker.key, "prefect_flow_run_id": flow_run_id})
        try:
            yield
        finally:
            own.unlink()


def _close(note: Path) -> None:
    if note.exists():  # or its run has ended since the folder was listed
        ids = read_document(note, _FORMAT_VERSION)
        if (tracker := Tracker(ids["run_key"])).known:
            tracker.set_status("KILLED")
        close_flow_run(ids["prefect_flow_run_id"])
        note.unlink()
