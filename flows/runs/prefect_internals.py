"""Every use of Prefect's private API."""

import subprocess
from typing import Any

from prefect.server.api.server import SubprocessASGIServer

from branchwise.flows.process.signals import end_with_this_process


def tie_temporary_server() -> None:
    """Ties Prefect's temporary server to this process, since Prefect stops it only at an orderly exit.

    Prefect keeps one instance for all its clients, so the one made here is the one used.
    """

    class Tied(SubprocessASGIServer):
        def _run_uvicorn_command(self) -> "subprocess.Popen[Any]":
            end_with_this_process(server := super()._run_uvicorn_command())
            return server

    Tied()
