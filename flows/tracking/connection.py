"""Connects to the MLflow store (a server, or SQLite in the home folder), and tells outages from misconfiguration."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import mlflow
import requests
from filelock import FileLock
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.exceptions import RestException

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import short_digest
from branchwise.flows.process.home import home

_PAUSE_RATIO, _LONGEST_PAUSE = 20, 600  # a server that hangs costs the work a twentieth of its time
_STATUS = re.compile(r"(?:too many |error code |^)(\d{3})\b")  # urllib3, MLflow and requests each give it as text
_UNAVAILABLE_STATUSES = ("408", "429", "502", "503", "504")

_retry_at: dict[str, float] = {}


class MlflowUnavailableError(InputError):
    """The store is temporarily unavailable."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. This step needs it: repeat the command when it is back.")
        self.cause = cause


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def store_folder() -> Path:
    """Returns the folder of local state for this store. Changing the password does not change the folder."""
    return home() / "stores" / short_digest(redact(tracking_uri()).rstrip("/").encode())


def connection() -> mlflow.MlflowClient:
    """Returns a client whose calls raise `MlflowUnavailableError` in an outage."""
    client = _connect(uri := tracking_uri())
    mlflow.set_tracking_uri(uri)  # some of the client's calls read this global, and not the client's own
    return client


def paged(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        yield from (page := search(page_token=token))
        if not (token := page.token):
            return


def registry_scheme() -> str:
    """Returns the kind of the registry. On Databricks, it is `databricks-uc` (Unity Catalog) by default."""
    mlflow.set_tracking_uri(tracking_uri())
    return mlflow.get_registry_uri().partition(":")[0]


def is_unavailable() -> bool:
    """Returns whether the store failed so recently that optional calls should skip it."""
    return time.monotonic() < _retry_at.get(tracking_uri(), 0)


@contextmanager
def reaching() -> Iterator[None]:
    """Converts the various errors of an outage to `MlflowUnavailableError`."""
    uri, started = tracking_uri(), time.monotonic()
    try:
        yield
    except MlflowUnavailableError:
        raise
    except Exception as error:
        if (symptom := _outage(error)) is None:
            raise
        now = time.monotonic()
        _retry_at[uri] = now + min(_PAUSE_RATIO * (now - started), _LONGEST_PAUSE)
        doubt = "" if _has_answered() else ", and has never answered here: check MLFLOW_TRACKING_URI"
        raise MlflowUnavailableError(f"MLflow at {redact(uri)} is away ({symptom}){doubt}") from None
    _retry_at.pop(uri, None)


@contextmanager
def waiting_longer(seconds: int) -> Iterator[None]:
    """Extends the HTTP timeout for a transfer: a server is silent while it moves a file to or from its storage."""
    usual = MLFLOW_HTTP_REQUEST_TIMEOUT.get()
    MLFLOW_HTTP_REQUEST_TIMEOUT.set(usual + seconds)
    try:
        yield
    finally:
        MLFLOW_HTTP_REQUEST_TIMEOUT.set(usual)


class _Guarded:
    def __init__(self, client: mlflow.MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        return reaching()(found) if callable(found) else found


@lru_cache(maxsize=1)
def _connect(uri: str) -> mlflow.MlflowClient:
    store_folder().mkdir(parents=True, exist_ok=True)
    # Two processes that create a database at once can corrupt it.
    lock = nullcontext() if uri.startswith("http") else FileLock(home() / "mlflow.lock")
    try:
        with lock, reaching():
            connected = mlflow.MlflowClient(uri)
            connected.search_experiments(max_results=1)
            connected.search_registered_models(max_results=1)
    except MlflowUnavailableError:
        raise
    except Exception as error:  # HTTP and each database driver fail in their own ways
        cause = f"Cannot use the MLflow store {uri}: {first_line(error).rstrip('.')}"
        raise InputError(f"{redact(cause)}. Check MLFLOW_TRACKING_URI, or unset it for a local store.") from None
    (store_folder() / "answered").touch()
    return cast(mlflow.MlflowClient, _Guarded(connected))


def _has_answered() -> bool:
    return (store_folder() / "answered").exists()


def _outage(error: BaseException) -> str | None:
    """Returns an outage's symptom, or None if waiting cannot help: a rejection, a bad certificate, an unknown host."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)

    def has(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in chain)

    if has(requests.exceptions.SSLError):
        return None
    if has(socket.gaierror):
        return "its name does not resolve" if _has_answered() else None
    if has(requests.Timeout, TimeoutError):
        return "no answer in time"
    if has(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
        return "no connection"
    status = _STATUS.search(str(error))
    if status and status[1] in _UNAVAILABLE_STATUSES:
        return f"HTTP {status[1]}"
    if getattr(error, "error_code", None) == "TEMPORARILY_UNAVAILABLE":
        return "its database is busy or down"
    failed = (status and status[1] == "500") or (
        isinstance(error, RestException) and error.error_code == "INTERNAL_ERROR"
    )
    return "HTTP 500" if failed and not _answers() else None  # one call's 500 may never end, and would block the rest


def _answers() -> bool:
    try:
        mlflow.MlflowClient(tracking_uri()).search_experiments(max_results=1)
    except mlflow.MlflowException:
        return False
    return True
