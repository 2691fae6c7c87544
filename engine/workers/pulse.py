"""A worker's heartbeat, which also stops if its event loop does."""

import asyncio
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from branchwise.engine.heartbeat import BEAT, LOADING_BEAT, TICK_SECONDS, start_beating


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
