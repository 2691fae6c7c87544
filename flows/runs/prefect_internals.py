"""All that we use of Prefect's private API."""

import subprocess
from typing import Any

from prefect.server.api.server import SubprocessASGIServer

from branchwise.flows.process.signals import end_with_this_process


def tie_temporary_server() -> None:
    """Prefect stops it only at an orderly exit. It keeps one instance for all its clients, so ours is the one used."""

    class Tied(SubprocessASGIServer):
        def _run_uvicorn_command(self) -> "subprocess.Popen[Any]":
            end_with_this_process(server := super()._run_uvicorn_command())
            return server

    Tied()
