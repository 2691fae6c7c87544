"""How flows use Prefect."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext, TaskRunContext
from prefect.runtime import flow_run
from prefect.settings import PREFECT_API_URL
from prefect.states import Completed
from prefect.utilities.annotations import quote

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.flows.process.home import full_disk, unused_prefect_profile
from branchwise.flows.process.signals import exiting_on_sigterm
from branchwise.flows.runs.prefect_internals import own_temporary_server, started
from branchwise.flows.tracking.connection import MlflowUnavailableError, connection, tracking_uri
from branchwise.flows.tracking.tracker import outbox

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

REFUSED = "Refused"
_RETRY_SECONDS = [1, 4]

_previous: dict[str, State[Any]] = {}  # by flow run: the last of its stages or subflows to complete


def stage(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a Prefect task that neither traverses nor hashes its arguments, which are models and whole data sets.

    Every stage can resume, so one that loses the network is tried again.
    """
    tracked: Any = task(
        name=function.__name__.replace("_", "-"),
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(_RETRY_SECONDS),
        retry_delay_seconds=list(map(float, _RETRY_SECONDS)),
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, MlflowUnavailableError | ConnectionError),
    )(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with exiting_on_sigterm():
            result: T = _after_previous(tracked, *map(quote, args), **{key: quote(x) for key, x in kwargs.items()})
        return result

    return call


def run_flow(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a Prefect flow of a function that returns a `Run`. `inspect.unwrap` gives the function back."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @flow(name=name, validate_parameters=False, persist_result=False)
        @wraps(function)
        def tracked(*args: Any, **kwargs: Any) -> Any:
            run: Any = function(*args, **kwargs)
            return final_state(run.summary, run)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            result: T = _after_previous(tracked, *args, **kwargs)
            return result

        return call

    return decorate


def final_state(summary: Mapping[str, Any], result: Any) -> Any:
    """Returns what a flow should return, for its caller to get `result` and Prefect to show a refusal."""
    _previous.pop(str(flow_run.id), None)
    refused = summary.get("promoted") is False
    return Completed(name=REFUSED, message=summary["reason"], data=result) if refused else result


def _after_previous(tracked: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives Prefect's graph the edge from the stage before, which it cannot see through quoted arguments."""
    if TaskRunContext.get() or not FlowRunContext.get():
        return tracked(*args, **kwargs)
    before = _previous.pop(key := str(flow_run.id), None)
    state = tracked(*args, **kwargs, wait_for=[before] if before else None, return_state=True)
    result = state.result()
    _previous[key] = state.model_copy(update={"data": True})  # any result but the large one
    return result


@contextmanager
def connecting() -> Iterator[None]:
    """Opens a local MLflow store, which a first command must create, while the block loads models. Then connects."""
    with ThreadPoolExecutor(1) as thread:
        if tracking_uri().startswith("sqlite") and not full_disk():
            thread.submit(connection)  # if it fails, `connect` says why
        yield
    connect()


def connect() -> None:
    """Connects to MLflow, which may be unavailable, and to Prefect, starting its temporary server if none is set."""
    if message := full_disk():
        raise InputError(message)
    outbox.reach()
    if not (url := None if started else PREFECT_API_URL.value()):
        warn_of_unused_profile()
    for server in started:
        server.wait()
    own_temporary_server()
    try:
        with get_client(sync_client=True) as prefect:
            prefect.hello()
    except Exception as error:  # Prefect wraps transport errors in several ways
        if not url:
            raise
        cause = redact(f"Cannot reach Prefect at {url}: {first_line(error).rstrip('.')}")
        raise InputError(f"{cause}. Check PREFECT_API_URL and its login, or unset it for a temporary server.") from None


@cache
def warn_of_unused_profile() -> None:
    if name := unused_prefect_profile():
        log.warning(
            "Your Prefect profile %s is not used. To send runs to its server, set PREFECT_HOME=~/.prefect.", name
        )


def name_flow_run(name: str) -> str:
    """Gives the current flow run the name of its MLflow run, and returns its id."""
    identifier: Any = flow_run.id
    with get_client(sync_client=True) as prefect:
        prefect.set_flow_run_name(identifier, name)
    return str(identifier)
