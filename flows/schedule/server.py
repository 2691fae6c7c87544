"""A Prefect server with a scheduler and a UI, which the temporary one of the other commands lacks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from branchwise.flows.process.home import home
from branchwise.flows.process.servers import LOOPBACK, PREFECT, listen, serving
from branchwise.flows.runs.prefect_api import warn_of_unused_profile


@contextmanager
def prefect_server(port: int) -> Iterator[str]:
    """Yields the address of the server that is set, or of one that it starts on loopback and stops afterwards."""
    if url := PREFECT_API_URL.value():
        yield url
        return
    warn_of_unused_profile()
    listener = listen(port, "Set schedule.port, or PREFECT_API_URL if Prefect is what runs there.")
    with serving(PREFECT, listener, home() / "prefect-server.log") as (_, login):
        url = f"http://{LOOPBACK}:{port}/api"
        os.environ |= {"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": login}  # for the runs' processes
        try:
            with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: login}):
                yield url
        finally:
            del os.environ["PREFECT_API_URL"], os.environ["PREFECT_API_AUTH_STRING"]
