"""Every use of Prefect's private API."""

import subprocess
from typing import Any, NoReturn

from prefect import context
from prefect.results import ResultStore
from prefect.settings import get_current_settings
from pydantic import SecretStr

from branchwise.engine.errors import InputError
from branchwise.flows.process import servers

_TEMPORARY = {"PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1"}


def own_temporary_server() -> None:
    """Replaces Prefect's temporary server, which has no login and outlives a process that is killed.

    Prefect keeps one instance for all its clients, and starts it on first use. Its login is never stored.
    """
    if get_current_settings().api.url:
        return
    from prefect.server.api.server import SubprocessASGIServer  # slow

    login = servers.new_login()

    class Ours(SubprocessASGIServer):
        def start(self, timeout: int | None = None) -> None:
            # Each client calls this before it reads its settings, and a thread of Prefect's may have the global ones.
            for settings in (get_current_settings(), context.GLOBAL_SETTINGS_CONTEXT.settings):
                settings.api.auth_string = SecretStr(login)
            super().start(timeout)

        def _run_uvicorn_command(self) -> "subprocess.Popen[Any]":
            listener = servers.listen(0, "Set PREFECT_API_URL to use a server.")
            self.port = listener.getsockname()[1]
            variables = _TEMPORARY | get_current_settings().to_environment_variables(exclude_unset=True)
            return servers.start(servers.PREFECT, listener, login, None, variables)

    Ours()


def refuse_stored_results() -> None:
    """Keeps this process from unpickling a result. Anyone on the server can give a run a state that names one."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError("Prefect says that this run has a stored result. A scheduled job stores none, and loads none.")

    ResultStore.read = ResultStore.aread = refuse  # type: ignore[method-assign]
