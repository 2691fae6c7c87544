"""A release that is running, as the gateway sees it: its generators, its verifier's workers, and a bounded queue."""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.config import Release
from branchwise.engine.serving.messages import Facts, Outcome, Query, Scores
from branchwise.engine.serving.replica import OnProgress, Replica
from branchwise.engine.serving.router import Router
from branchwise.engine.workers.pool import retry
from branchwise.engine.workers.supervisor import Worker
from branchwise.engine.workers.verifier_pool import VerifierPool

GRACE_SECONDS = 30  # after a deadline, for the pass in flight and the vote


class BusyError(Exception):
    """The queue is full, or the request's deadline passed while it was queued."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RunningRelease:
    """A request stays with the release that accepted it, so one verifier scores all of a search."""

    facts: Facts  # once it has started

    def __init__(self, release: Release, replicas: Sequence[Replica]) -> None:
        self.release, self.replicas, self.scorers = release, replicas, VerifierPool(release.scorers, release.launch)
        self.running = self.waiting = 0
        self.has_workers = False  # whether all its own have started
        self.idle = asyncio.Event()
        self.idle.set()
        self._profile, self._router = uuid.uuid4().hex, Router[Replica]()
        self._capacity = release.concurrency * len(replicas)
        self._places = asyncio.Semaphore(self._capacity)
        self._usual_seconds = 1.0  # moving average of how long a request holds its slot

    @property
    def workers(self) -> list[Worker]:
        return [*(replica.worker for replica in self.replicas), *self.scorers.workers]

    @property
    def ready(self) -> bool:
        scorers = self.scorers.workers
        return any(replica.worker.up for replica in self.replicas) and (
            not scorers or any(worker.up for worker in scorers)
        )

    async def start(self) -> None:
        """Starts the workers, except generators that are already running, and installs the release on each replica."""
        await asyncio.gather(
            self.scorers.start(), *(each.worker.start() for each in self.replicas if not each.worker.pid)
        )
        self.has_workers = True
        launch, traits = self.release.launch, self.scorers.traits or None
        facts = await asyncio.gather(
            *(
                each.install(self._profile, config=launch.config, pins=launch.pins, traits=traits)
                for each in self.replicas
            )
        )
        if len({own.fingerprint for own in facts}) > 1:
            raise WorkerError(f"The replicas have found different weights under the name {self.release.model}.")
        self.facts = facts[0]

    async def stop(self) -> None:
        """Stops everything but the generators, which another release may share."""
        for replica in self.replicas:
            replica.uninstall(self._profile)
        await self.scorers.stop()

    async def search(
        self, query: Query, seconds: float | None = None, on_progress: OnProgress | None = None, queued: bool = True
    ) -> Outcome:
        seconds, clock = seconds or self.release.serve.deadline, asyncio.get_running_loop().time
        arguments = {"progress": on_progress is not None, "query": asdict(query)}
        async with self._admitted(seconds) if queued else _bounded(seconds) as left:
            ends = clock() + left
            found = await self._call("search", query.text, on_progress, lambda: arguments | {"seconds": ends - clock()})
        outcome = Outcome(**found)
        outcome.search.verifier, outcome.search.release = self.release.verifier, self.release.digest
        return outcome

    async def score(self, question: str, steps: list[str]) -> Scores:
        async with self._admitted(self.release.serve.deadline):
            return Scores(**await self._call("score", question, None, lambda: {"question": question, "steps": steps}))

    async def grade(self, **feedback: Any) -> Any:
        async with self._admitted(self.release.serve.deadline):
            return await self._call("grade", "", None, lambda: feedback)

    async def _call(
        self, method: str, text: str, on_progress: OnProgress | None, arguments: Callable[[], dict[str, Any]]
    ) -> Any:
        """Retries on another replica if the first dies, but only once, since the request may be what kills them."""
        replica = None

        async def attempt() -> Any:
            nonlocal replica
            replica = self._choose(text, but=replica) or self.replicas[0]
            return await replica.call(method, self.scorers, on_progress, profile=self._profile, **arguments())

        return await retry(attempt, "request", min(2, len(self.replicas)))

    def _choose(self, text: str, but: Replica | None = None) -> Replica | None:
        loads = {replica: replica.load for replica in self.replicas if replica.worker.up and replica is not but}
        return self._router.choose(text, loads) if loads else None

    @asynccontextmanager
    async def _admitted(self, seconds: float) -> AsyncIterator[float]:
        """Waits for a slot, first come first served, and yields the seconds left until the deadline."""
        if self.running + self.waiting >= self._capacity + self.release.serve.queue:
            raise self._busy("The queue is full.")
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        self._count(waiting=1)
        try:
            async with asyncio.timeout_at(deadline):
                await self._places.acquire()
            self._count(running=1)
        except TimeoutError:
            raise self._busy("The deadline passed while the request was in the queue.") from None
        finally:
            self._count(waiting=-1)
        started = clock()
        try:
            async with _bounded(deadline - started) as left:
                yield left
        finally:
            self._usual_seconds += (clock() - started - self._usual_seconds) / 8
            self._places.release()
            self._count(running=-1)

    def _count(self, running: int = 0, waiting: int = 0) -> None:
        self.running, self.waiting = self.running + running, self.waiting + waiting
        self.idle.clear() if self.running or self.waiting else self.idle.set()

    def _busy(self, cause: str) -> BusyError:
        seconds = self._usual_seconds * (self.waiting + 1) / self._capacity
        return BusyError(f"{cause} Try again later.", min(math.ceil(seconds), 60))


@asynccontextmanager
async def _bounded(seconds: float) -> AsyncIterator[float]:
    try:
        async with asyncio.timeout(seconds + GRACE_SECONDS):
            yield seconds
    except TimeoutError:
        raise WorkerError(f"The generator has not answered {GRACE_SECONDS} seconds after the deadline.") from None
