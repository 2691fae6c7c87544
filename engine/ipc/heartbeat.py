"""A process shows that it lives by sending a byte twice a second, and its parent counts the silence.

Beats come from a thread, so a long pass is not taken for a hang.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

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


class Pulse:
    """Until it is given limits, the loop may be held for any time."""

    def __init__(self, descriptor: int) -> None:
        self.hang_seconds = self.load_seconds = math.inf
        self._descriptor, self._turned, self._loads, self._started = descriptor, time.monotonic(), 0, False

    async def start(self) -> None:
        self._started = True
        self._turn()
        start_beating(self._descriptor, self.beat)

    def beat(self) -> bytes:
        if time.monotonic() - self._turned > (self.load_seconds if self._loads else self.hang_seconds):
            return b""
        return LOADING_BEAT if self._loads else BEAT

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Encloses work that may hold the loop, and even the GIL, for long."""
        self._count_loads(1)
        try:
            yield
        finally:
            self._count_loads(-1)

    def _count_loads(self, change: int) -> None:
        """Beats at once, since the last beat decides how long a silence the parent allows."""
        self._turned = time.monotonic()
        self._loads += change
        if self._started:  # a gateway of the first release asks for no beats, and cannot read them
            with suppress(OSError):
                os.write(self._descriptor, self.beat())

    def _turn(self) -> None:
        self._turned = time.monotonic()
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._turn)
