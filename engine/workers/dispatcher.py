"""Distributes tasks over workers that may be slow or die."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from branchwise.engine.concurrency import Done, WorkItem
from branchwise.engine.errors import WorkerError
from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.workers.supervisor import Worker

_ATTEMPTS = 3  # per task, since the task may be what kills the workers

Call = Callable[[RpcChannel, Any], Coroutine[Any, Any, Any]]


class Dispatcher:
    """Sends each task to the least loaded worker, up to `max_in_flight` each, so a faster worker gets more.

    When the queue is empty, an idle worker runs backup copies of the busiest one's tasks, and the first result wins.
    Every worker gives the same result. `changed` is set whenever a worker has started, or failed to.
    """

    def __init__(
        self, workers: Sequence[Worker], changed: asyncio.Event, call: Call, max_in_flight: int, done: Done
    ) -> None:
        self._workers, self._changed, self._call, self._max_in_flight, self._done = (
            workers,
            changed,
            call,
            max_in_flight,
            done,
        )
        self._open: dict[int, Any] = {}  # the arguments of the tasks that are taken and not yet done
        self._waiting: deque[int] = deque()
        self._calls: list[dict[int, asyncio.Task[Any]]] = [{} for _ in workers]  # per worker, oldest first
        self._ended: deque[tuple[int, int, RpcChannel, asyncio.Task[Any]]] = deque()
        self._losses = Counter[int]()

    async def run(self, tasks: Iterable[WorkItem]) -> None:
        unread = iter(tasks)
        try:
            while True:
                self._changed.clear()
                while self._ended:
                    self._collect(*self._ended.popleft())
                for key, arguments in islice(unread, len(self._workers) * self._max_in_flight - len(self._open)):
                    self._open[key] = arguments
                    self._waiting.append(key)
                if not self._open:
                    return
                if all(worker.given_up for worker in self._workers):
                    raise WorkerError("The generator's processes have died, and do not start again. The log says why.")
                self._assign()
                await self._changed.wait()
        finally:
            for call in (call for calls in self._calls for call in calls.values()):
                call.cancel()

    def _assign(self) -> None:
        def load(number: int) -> int:
            return len(self._calls[number])

        running = [number for number, worker in enumerate(self._workers) if worker.up]
        while self._waiting and running and load(freest := min(running, key=load)) < self._max_in_flight:
            self._begin(freest, self._waiting.popleft())
        for idle in (number for number in running if not load(number)):
            copies = Counter(key for calls in self._calls for key in calls)
            single = max(([key for key in calls if copies[key] == 1] for calls in self._calls), key=len)
            for key in single[len(single) // 2 :]:  # the newest, which have made the least progress
                self._begin(idle, key)

    def _begin(self, number: int, key: int) -> None:
        def ended(call: "asyncio.Task[Any]") -> None:
            with suppress(asyncio.CancelledError):
                call.exception()  # marks it as seen, in case the run has ended
                self._ended.append((number, key, channel, call))
                self._changed.set()

        channel = self._workers[number].channel
        self._calls[number][key] = call = asyncio.create_task(self._call(channel, self._open[key]))
        call.add_done_callback(ended)

    def _collect(self, number: int, key: int, channel: RpcChannel, call: "asyncio.Task[Any]") -> None:
        if not self._calls[number].pop(key, None):  # another copy finished first
            return
        try:
            self._done(key, number, call.result())
        except WorkerError as error:
            channel.close()  # a worker that has lost a rank would fail every task until it noticed
            if not any(key in calls for calls in self._calls):
                self._retry(key, error)
            return
        del self._open[key]
        for calls in self._calls:
            if copy := calls.pop(key, None):
                copy.cancel()

    def _retry(self, key: int, error: WorkerError) -> None:
        self._losses[key] += 1
        if self._losses[key] == _ATTEMPTS:
            remedy = "If memory ran out, lower concurrency or kv.memory_gb"
            raise WorkerError(f"Workers have failed {_ATTEMPTS} times over one problem. {error} {remedy}.")
        self._waiting.append(key)
