"""Every use of Prefect's private API."""

import atexit
import subprocess
from contextlib import suppress
from typing import Any, NoReturn

from prefect import context
from prefect.results import ResultStore
from prefect.settings import get_current_settings
from pydantic import SecretStr

from branchwise.engine.errors import InputError, WorkerError
from branchwise.flows.process import servers

_TEMPORARY = {"PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_API_BLOCKS_REGISTER_ON_START": "0"}

started: list[servers.Server] = []  # by `start_temporary_server`


def start_temporary_server() -> None:
    """Starts a server for the rest of this process, unless one is set, and returns before it is ready."""
    if get_current_settings().api.url:
        return
    started.append(server := _start(login := servers.new_login()))
    _point_at(login, f"http://{server.host}:{server.port}/api")

    @atexit.register
    def stop() -> None:
        with suppress(WorkerError):
            server.wait()  # or it might be killed halfway through migrating its database
        server.stop()


def own_temporary_server() -> None:
    """Replaces Prefect's temporary server, which has no login and outlives a process that is killed.

    Prefect keeps one instance for all its clients, and starts it on first use.
    """
    if get_current_settings().api.url:
        return
    from prefect.server.api.server import SubprocessASGIServer  # slow

    login = servers.new_login()

    class Ours(SubprocessASGIServer):
        def start(self, timeout: int | None = None) -> None:
            _point_at(login)  # each client calls this before it reads its settings
            super().start(timeout)

        def _run_uvicorn_command(self) -> "subprocess.Popen[Any]":
            (server := _start(login)).wait()
            self.port = server.port
            return server.process

    Ours()


def _start(login: str) -> servers.Server:
    listener = servers.listen(0, "Set PREFECT_API_URL to use a server.")
    variables = _TEMPORARY | get_current_settings().to_environment_variables(exclude_unset=True)
    return servers.start(servers.PREFECT, listener, login, None, variables)


def _point_at(login: str, url: str | None = None) -> None:
    """Gives Prefect's clients the login and the URL, on every thread. No file or child process gets the login."""
    for settings in (get_current_settings(), context.GLOBAL_SETTINGS_CONTEXT.settings):
        settings.api.auth_string, settings.api.url = SecretStr(login), url or settings.api.url


def refuse_stored_results() -> None:
    """Keeps this process from unpickling a result. Anyone on the server can give a run a state that names one."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError("Prefect says that this run has a stored result. A scheduled job stores none, and loads none.")

    ResultStore.read = ResultStore.aread = refuse  # type: ignore[method-assign]
