"""A worker's heartbeat, which also stops if its event loop does."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from branchwise.engine.heartbeat import TICK_SECONDS, start_beating


class Pulse:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._turned, self._excuses = descriptor, time.monotonic(), 0

    async def start(self, hang_seconds: float | None) -> None:
        """With no `hang_seconds`, the loop may be held for any time."""

        def is_well() -> bool:
            return not hang_seconds or self._excuses > 0 or time.monotonic() - self._turned < hang_seconds

        self._turn()
        start_beating(self._descriptor, is_well)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Encloses work that may hold the loop for long."""
        self._excuses += 1
        try:
            yield
        finally:
            self._turned = time.monotonic()
            self._excuses -= 1

    def _turn(self) -> None:
        self._turned = time.monotonic()
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._turn)
