"""Interchangeable workers, and the one rule for a call whose worker has died."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from branchwise.engine.errors import UpstreamError, WorkerError
from branchwise.engine.workers.supervisor import Worker

T = TypeVar("T")


class NoWorkerError(WorkerError):
    """No worker is left to take a call."""


class WorkerPool:
    def __init__(self, role: str) -> None:
        self.workers: list[Worker] = []
        self.changed = asyncio.Event()  # set whenever a worker has started, or failed to
        self._role = role

    async def start(self) -> None:
        await asyncio.gather(*(worker.start() for worker in self.workers))

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self.workers))

    async def available(self, has_room: Callable[[Worker], bool] = lambda _: True) -> list[Worker]:
        """Waits until some workers are up and have room, and returns them."""
        while not (found := [worker for worker in self.workers if worker.up and has_room(worker)]):
            if all(worker.given_up for worker in self.workers):
                raise NoWorkerError(
                    f"The {self._role}'s processes have died, and do not start again. The log says why."
                )
            self.changed.clear()
            await self.changed.wait()
        return found


async def retry(call: Callable[[], Awaitable[T]], subject: str, attempts: int = 3) -> T:
    """Makes the call again if its worker fails, but only a few times, since the `subject` may be what kills them."""
    for _ in range(attempts):
        try:
            return await call()
        except (NoWorkerError, UpstreamError):
            raise
        except WorkerError as error:
            cause = error
    if attempts == 1:
        raise cause
    remedy = "If memory ran out, lower concurrency or kv.memory_gb"
    raise WorkerError(f"Workers have failed {attempts} times over one {subject}. {cause} {remedy}.")
