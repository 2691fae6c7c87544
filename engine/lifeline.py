"""Ties a child process's life to its parent's."""

import os
import sys
import threading
from typing import NoReturn


def exit_with_parent(status: int = 1) -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""

    def wait() -> None:  # on a thread, since the main one may be deep in a model
        os.read(sys.stdin.fileno(), 1)
        os._exit(status)

    threading.Thread(target=wait, daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Skips the interpreter's shutdown, in which a gloo thread that still frees a tensor aborts the process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
