"""A process shows that it lives by sending a byte twice a second. `RpcChannel.watch_heartbeats` counts the silence."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BEAT, LOADING_BEAT = b"\0", b"\1"  # JSON never has these bytes, so they can come in the middle of a message
TICK_SECONDS = 0.5

# Ticks of silence. A process is silent while it imports, and a library may hold the GIL while it loads a model.
PATIENCE_BEFORE_FIRST, PATIENCE_AFTER = 600, {LOADING_BEAT: 120, BEAT: 16}


class Pulse:
    """Beats from a thread, so that a long pass is not taken for a hang.

    It stops while the event loop has been held for over `hang_seconds`, or during a load for over `load_seconds`.
    """

    def __init__(self, descriptor: int) -> None:
        self.hang_seconds = self.load_seconds = math.inf
        self._descriptor, self._turned, self._loads = descriptor, time.monotonic(), 0

    def start(self) -> None:
        self._turn()
        threading.Thread(target=self._keep_beating, daemon=True).start()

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
        self._turned = time.monotonic()
        self._loads += change
        self._send()  # at once, since the last beat decides how long a silence the parent allows

    def _keep_beating(self) -> None:
        while True:
            self._send()
            time.sleep(TICK_SECONDS)

    def _send(self) -> None:
        with suppress(OSError):  # a full buffer shows life too
            os.write(self._descriptor, self.beat())

    def _turn(self) -> None:
        self._turned = time.monotonic()
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._turn)
