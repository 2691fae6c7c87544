"""A process shows that it lives by sending a byte twice a second, and its parent counts the silence.

Beats come from a thread, so a long pass is not taken for a hang.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

BEAT, LOADING_BEAT = b"\0", b"\1"  # which JSON never has, so they can come in the middle of a message
TICK_SECONDS = 0.5

# Ticks of silence. A process is silent while it imports, and a library may hold the GIL while it loads a model.
_BEFORE_FIRST, _WHILE_LOADING, _WHEN_READY = 600, 120, 16


def start_beating(descriptor: int, next_beat: Callable[[], bytes] = lambda: BEAT) -> None:
    def beat() -> None:
        while True:
            with suppress(OSError):  # a full buffer shows life too
                os.write(descriptor, next_beat())
            time.sleep(TICK_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


class Silence:
    """Counts the parent's own ticks and not the time, so a parent that was itself held up blames nobody."""

    def __init__(self) -> None:
        self._ticks, self._has_heard = 0, False

    def is_too_long(self, heard: bool, ready: bool) -> bool:
        """Call it once a tick, with whether anything has been `heard` since the last."""
        self._ticks, self._has_heard = 0 if heard else self._ticks + 1, self._has_heard or heard
        return self._ticks > (_WHEN_READY if ready else _WHILE_LOADING if self._has_heard else _BEFORE_FIRST)
