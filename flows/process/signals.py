"""Shutdown: SIGTERM is an orderly exit that closes a command's runs, and no server that it started outlives it."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, WorkerError
from branchwise.flows.process.home import full_disk
from branchwise.flows.process.logs import log_to_stderr

_QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def as_command() -> Iterator[None]:
    """Logs to standard error, and turns an expected error into one message and a failing exit status."""
    log_to_stderr()
    try:
        with exiting_on_sigterm():
            yield
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, WorkerError, OSError) as error:
        sys.exit(f"error: {redact(str(error))}")
    except Exception:
        if message := full_disk():  # Prefect's and MLflow's databases each fail in their own ways
            sys.exit(f"error: {message}")
        raise
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Raises `SystemExit` on SIGTERM. An event loop lets that through, but can swallow Prefect's own exception."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def end_with_this_process(child: "subprocess.Popen[Any]") -> None:
    """Kills `child` when this process exits, even by `kill -9`, however the child was started.

    A guard shell waits on a pipe, which closes when this process exits.
    """
    script = f"read _; kill {child.pid}"
    guard = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, env={}, start_new_session=True, **_QUIET)

    def dismiss() -> None:  # kills the guard before the child's pid can be reused
        with guard:
            child.wait()
            guard.kill()

    threading.Thread(target=dismiss, daemon=True).start()
