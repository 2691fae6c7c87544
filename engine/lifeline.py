"""Ties a child process's life to its parent's."""

import os
import sys
import threading


def exit_with_parent(status: int = 1) -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""

    def wait() -> None:  # on a thread, since the main one may be deep in a model
        os.read(sys.stdin.fileno(), 1)
        os._exit(status)

    threading.Thread(target=wait, daemon=True).start()
