"""Closes the runs whose process was killed, whether or not they are ever resumed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from filelock import FileLock, Timeout
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, FlowRunFilterParentFlowRunId, TaskRunFilter
from prefect.states import Crashed

from branchwise.engine.files import read_document, short_digest, write_document
from branchwise.flows.tracking.connection import store_folder
from branchwise.flows.tracking.tracker import Tracker

_FORMAT_VERSION = 1
_OPEN: Any = {"type": {"any_": ["PENDING", "RUNNING"]}}  # as a filter, since a sweep's runs fill several pages


@contextmanager
def watched(folder: Path, tracker: Tracker, flow_run_id: str) -> Iterator[None]:
    """Records the run in a file, locked while this process lives. First closes killed runs, whose locks are free."""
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


def close_flow_run(identifier: str) -> None:
    """Marks the runs that a killed process left open as crashed, including nested flows."""
    only = FlowRunFilter(id=FlowRunFilterId(any_=[UUID(identifier)]))
    reason = "Its process was killed."
    nested = FlowRunFilter(parent_flow_run_id=FlowRunFilterParentFlowRunId(any_=[UUID(identifier)]), state=_OPEN)
    with get_client(sync_client=True) as prefect:
        for child in prefect.read_flow_runs(flow_run_filter=nested):
            close_flow_run(str(child.id))
        for task_run in prefect.read_task_runs(flow_run_filter=only, task_run_filter=TaskRunFilter(state=_OPEN)):
            prefect.set_task_run_state(task_run.id, Crashed(message=reason), force=True)
        for found in prefect.read_flow_runs(flow_run_filter=only):
            if found.state and not found.state.is_final():
                prefect.set_flow_run_state(found.id, Crashed(message=reason), force=True)


def _close(note: Path) -> None:
    if note.exists():  # or its run has ended since the folder was listed
        ids = read_document(note, _FORMAT_VERSION)
        if (tracker := Tracker(ids["run_key"])).known:
            tracker.set_status("KILLED")
        close_flow_run(ids["prefect_flow_run_id"])
        note.unlink()
