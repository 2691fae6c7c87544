"""A background event loop, for workers and connections that outlive a run of searches, which has a loop of its own."""

import asyncio
import atexit
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """Runs `clean_up` last: when it is stopped, or else at exit."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[clean_up], daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def stop(self) -> None:
        """Requests a stop without blocking, so the garbage collector can call it on any thread."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """Returns when the loop has ended."""
        self.stop()
        self._thread.join()

    def _run(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        async def until_stopped() -> None:
            await self._stopping.wait()
            await clean_up()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_stopped())
        atexit.unregister(self.close)
