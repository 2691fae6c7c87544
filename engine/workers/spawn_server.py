"""Starts workers for a gateway that cannot start them itself, as in another container of the same machine."""

import select
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from branchwise.engine.errors import InputError
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.spawn import spawn

_POLL_MILLISECONDS = 100


def host(path: Path, launch: Launch, on_ready: Callable[[], None]) -> None:
    """Starts a worker per connection to the Unix socket `path`. It uses that for RPC, and exits when it closes.

    Only this user can connect. The workers end with this process.
    """
    if path.exists() and not path.is_socket():
        raise InputError(f"{path} exists, and is not a socket. Choose another path.")
    try:
        lock = FileLock(f"{path}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is hosting workers at {path}. Choose another path.") from None
    with lock, socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)  # left by a killed server
        listener.bind(str(path))
        try:
            path.chmod(0o600)  # before it listens
            listener.listen()
            on_ready()
            while True:
                scratch = tempfile.TemporaryDirectory(prefix="branchwise-", ignore_cleanup_errors=True)
                process = spawn(launch, connection := listener.accept()[0], scratch.name)
                threading.Thread(target=_reap, args=[process, connection, scratch], daemon=True).start()
        finally:
            path.unlink(missing_ok=True)


def _reap(
    process: "subprocess.Popen[bytes]", connection: socket.socket, scratch: "tempfile.TemporaryDirectory[str]"
) -> None:
    """Kills a worker whose gateway has hung up, since one that has hung would not notice."""
    with scratch, process, connection:
        (hang_up := select.poll()).register(connection, select.POLLRDHUP)
        while process.poll() is None and not hang_up.poll(_POLL_MILLISECONDS):
            pass
        process.kill()
