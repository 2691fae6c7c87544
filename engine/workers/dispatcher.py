"""Distributes tasks over workers that may be slow or die."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple

from branchwise.engine.concurrency import Done, WorkItem
from branchwise.engine.errors import UpstreamError, WorkerError
from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.workers.pool import WorkerPool, retry
from branchwise.engine.workers.supervisor import Worker

Call = Callable[[RpcChannel, Any], Coroutine[Any, Any, Any]]


class _Attempt(NamedTuple):
    arguments: Any
    outcome: "asyncio.Future[tuple[int, Any]]"  # the number of the first worker to finish, and its result


class Dispatcher:
    """Sends each task to the least loaded worker, up to `max_in_flight` each, so a faster worker gets more.

    An idle worker runs backup copies of the busiest one's tasks, and the first result wins. All give the same result.
    """

    def __init__(self, pool: WorkerPool, call: Call, max_in_flight: int) -> None:
        self._pool, self._call, self._max_in_flight = pool, call, max_in_flight
        self._calls: dict[Worker, dict[asyncio.Task[Any], _Attempt]] = {worker: {} for worker in pool.workers}

    async def run(self, tasks: Iterable[WorkItem], done: Done) -> None:
        unread = iter(tasks)

        async def consume() -> None:
            for key, arguments in unread:
                done(key, *await retry(partial(self._attempt, arguments), "problem"))

        consumers = [asyncio.create_task(consume()) for _ in range(len(self._calls) * self._max_in_flight)]
        backing_up = asyncio.create_task(self._back_up())
        try:
            await asyncio.gather(*consumers)
        finally:
            for task in (backing_up, *consumers):
                task.cancel()

    async def _attempt(self, arguments: Any) -> tuple[int, Any]:
        free = await self._pool.available(lambda worker: len(self._calls[worker]) < self._max_in_flight)
        attempt = _Attempt(arguments, asyncio.Future())
        self._begin(min(free, key=lambda worker: len(self._calls[worker])), attempt)
        return await attempt.outcome

    async def _back_up(self) -> None:
        while True:
            for idle in [worker for worker, calls in self._calls.items() if worker.up and not calls]:
                copies = self._copies()
                singles = ([each for each in own.values() if copies[each.outcome] == 1] for own in self._calls.values())
                most = max(singles, key=len)
                for attempt in most[len(most) // 2 :]:  # the newest, which have made the least progress
                    self._begin(idle, attempt)
            self._pool.changed.clear()
            await self._pool.changed.wait()

    def _copies(self) -> Counter[object]:
        """Counts the calls that run for each outcome that is still open."""
        return Counter(each.outcome for own in self._calls.values() for each in own.values() if not each.outcome.done())

    def _begin(self, worker: Worker, attempt: _Attempt) -> None:
        def ended(call: "asyncio.Task[Any]") -> None:
            del self._calls[worker][call]
            error = None if call.cancelled() else call.exception()
            if lost := isinstance(error, WorkerError) and not isinstance(error, UpstreamError):
                channel.close()  # a worker that has lost a rank would fail every task until it noticed
            if not (call.cancelled() or outcome.done() or (lost and self._copies()[outcome])):
                if error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result((self._pool.workers.index(worker), call.result()))
            self._pool.changed.set()

        channel, outcome = worker.channel, attempt.outcome
        call = asyncio.create_task(self._call(channel, attempt.arguments))
        self._calls[worker][call] = attempt
        call.add_done_callback(ended)
        outcome.add_done_callback(lambda _: call.cancel())
