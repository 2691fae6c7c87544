"""Starts a worker process on this machine."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from branchwise.engine.credentials import KEY_VARIABLE
from branchwise.engine.workers.config import Launch

_POLL_SECONDS = 0.01


def spawn(launch: Launch, end: socket.socket, scratch: str) -> "subprocess.Popen[bytes]":
    threads = launch.cluster.threads or os.environ.get("OMP_NUM_THREADS", launch.threads)
    environment = {**os.environ, **launch.secrets, "OMP_NUM_THREADS": str(threads), "TMPDIR": scratch}
    environment.pop(KEY_VARIABLE, None)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", launch.module, str(end.fileno())],
        stdin=subprocess.PIPE,  # closes when this process ends, however it ends
        stdout=sys.__stderr__,
        pass_fds=[end.fileno()],
        env=environment,
        cwd=launch.folder,
        start_new_session=True,  # Ctrl-C is for the parent, which drains first
    )


@asynccontextmanager
async def running(launch: Launch, end: socket.socket) -> AsyncIterator[int]:
    """Starts a process that takes over the socket `end`, and yields its pid. Kills it when the block exits."""
    with tempfile.TemporaryDirectory(prefix="branchwise-", ignore_cleanup_errors=True) as scratch:  # a kill cleans none
        with end:
            process = spawn(launch, end, scratch)
        with process:
            try:
                yield process.pid
            finally:
                # Safe to kill: it holds only caches. Its group includes its ranks and grader, and keeps its id until
                # the process is reaped.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                while process.poll() is None:  # noqa: ASYNC110 (at exit, no thread can start to wait for it)
                    await asyncio.sleep(_POLL_SECONDS)
