"""Ties a child process's life to its parent's."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


def exit_with_parent(status: int = 1) -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""

    def wait() -> None:  # on a thread, since the main one may be deep in a model
        os.read(sys.stdin.fileno(), 1)
        os._exit(status)

    threading.Thread(target=wait, daemon=True).start()


@contextmanager
def exiting_at_once() -> Iterator[None]:
    """Ends the process with the block, without the interpreter's shutdown, in which a gloo thread can abort it."""
    status = 1
    try:
        yield
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
