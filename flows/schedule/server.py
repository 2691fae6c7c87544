"""A Prefect server with a scheduler, which the temporary one of the other commands lacks."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect.settings import PREFECT_API_URL, temporary_settings

from branchwise.engine.errors import InputError, WorkerError
from branchwise.flows.process.home import home
from branchwise.flows.process.signals import end_with_this_process
from branchwise.flows.runs.prefect_api import warn_of_unused_profile

_HOST = "127.0.0.1"
_START_SECONDS = 180
_STOP_SECONDS = 20


@contextmanager
def prefect_server(port: int) -> Iterator[str]:
    """Yields the address of the server that is set, or of one that it starts on loopback and stops afterwards."""
    if url := PREFECT_API_URL.value():
        yield url
        return
    warn_of_unused_profile()
    if _is_open(port):
        raise InputError(f"Port {port} is in use. Set schedule.port, or PREFECT_API_URL if Prefect is what runs there.")
    url, log = f"http://{_HOST}:{port}/api", home() / "prefect-server.log"
    command = [sys.executable, "-P", "-m", "prefect", "server", "start", "--host", _HOST, "--port", str(port)]
    with log.open("w") as output:  # in a session of its own, so that Ctrl-C leaves it up while the runs are closed
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    end_with_this_process(server)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_open(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise WorkerError(f"The Prefect server did not start. {log} says why.")
            time.sleep(0.2)
        os.environ["PREFECT_API_URL"] = url
        with temporary_settings({PREFECT_API_URL: url}):
            yield url
    finally:
        os.environ.pop("PREFECT_API_URL", None)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        server.kill()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
