"""How flows use Prefect."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from filelock import FileLock
from prefect import get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL
from prefect.utilities.annotations import quote

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.flows.process.home import home
from branchwise.flows.process.signals import exiting_on_sigterm
from branchwise.flows.tracking.tracker import outbox

P = ParamSpec("P")
T = TypeVar("T")


def stage(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a Prefect task that neither traverses nor hashes its arguments, which are models and whole data sets."""
    tracked: Any = task(name=function.__name__.replace("_", "-"), cache_policy=NO_CACHE, persist_result=False)(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with exiting_on_sigterm():
            result: T = tracked(*map(quote, args), **{name: quote(value) for name, value in kwargs.items()})
        return result

    return call


def connect() -> None:
    """Connects to MLflow, which may be unavailable, and to Prefect, starting its temporary server if none is set."""
    outbox.reach()
    if not PREFECT_API_URL.value():
        from branchwise.flows.runs.prefect_internals import tie_temporary_server  # slow, and of no use with a server

        tie_temporary_server()
    try:
        with FileLock(home() / "prefect.lock"), get_client(sync_client=True) as prefect:  # first starts race to migrate
            prefect.hello()
    except Exception as error:  # Prefect wraps transport errors in several ways
        if not (url := os.environ.get("PREFECT_API_URL")):
            raise
        cause = redact(f"Cannot reach Prefect at {url}: {first_line(error).rstrip('.')}")
        raise InputError(f"{cause}. Check PREFECT_API_URL, or unset it for a temporary server.") from None


def name_flow_run(name: str) -> str:
    """Gives the current flow run the name of its MLflow run, and returns its id."""
    identifier: Any = flow_run.id
    with get_client(sync_client=True) as prefect:
        prefect.set_flow_run_name(identifier, name)
    return str(identifier)
