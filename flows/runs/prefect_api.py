"""How flows use Prefect."""

import os
import subprocess
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from uuid import UUID

from filelock import FileLock
from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId, FlowRunFilterParentFlowRunId, TaskRunFilter
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL
from prefect.states import Crashed
from prefect.utilities.annotations import quote

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.flows.process.home import home
from branchwise.flows.process.signals import end_with_this_process, exiting_on_sigterm
from branchwise.flows.tracking.tracker import outbox

P = ParamSpec("P")
T = TypeVar("T")

_OPEN: Any = {"type": {"any_": ["PENDING", "RUNNING"]}}  # as a filter, since a sweep's runs fill several pages


def stage(function: Callable[P, T]) -> Callable[P, T]:
    """A Prefect task whose arguments Prefect neither walks nor hashes: they are models and whole data sets."""
    tracked: Any = task(name=function.__name__.replace("_", "-"), cache_policy=NO_CACHE, persist_result=False)(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with exiting_on_sigterm():
            result: T = tracked(*map(quote, args), **{name: quote(value) for name, value in kwargs.items()})
        return result

    return call


def connect() -> None:
    """Reaches MLflow, which may be away, and Prefect, whose temporary server starts here if no other is set."""
    outbox.reach()
    if not PREFECT_API_URL.value():
        _tie_temporary_server()
    try:
        with FileLock(home() / "prefect.lock"), get_client(sync_client=True) as prefect:  # first starts race to migrate
            prefect.hello()
    except Exception as error:  # Prefect wraps transport errors in several ways
        if not (url := os.environ.get("PREFECT_API_URL")):
            raise
        cause = redact(f"Cannot reach Prefect at {url}: {first_line(error).rstrip('.')}")
        raise InputError(f"{cause}. Check PREFECT_API_URL, or unset it for a temporary server.") from None


def _tie_temporary_server() -> None:
    """Prefect stops it only at an orderly exit. It keeps one instance for all its clients, so ours is the one used."""
    from prefect.server.api.server import SubprocessASGIServer  # slow, and of no use with a team's server

    class Tied(SubprocessASGIServer):
        def _run_uvicorn_command(self) -> "subprocess.Popen[Any]":
            end_with_this_process(server := super()._run_uvicorn_command())
            return server

    Tied()


def close_flow_run(identifier: str) -> None:
    """Marks as crashed what a killed process left as running, nested flows included."""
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


def name_flow_run(name: str) -> str:
    """Gives the current flow run the name of its MLflow run, and returns its id."""
    identifier: Any = flow_run.id
    with get_client(sync_client=True) as prefect:
        prefect.set_flow_run_name(identifier, name)
    return str(identifier)
