"""A release that is running, as the gateway sees it: a generator, its verifier's workers, and a bounded queue."""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from branchwise.engine.errors import WorkerError
from branchwise.engine.runtime.runtime import PrunedError
from branchwise.engine.serving.config import Launch, Release
from branchwise.engine.serving.link import Link
from branchwise.engine.serving.query import Query
from branchwise.engine.serving.scorers import Scorers
from branchwise.engine.serving.supervision import Worker

OnProgress = Callable[[dict[str, int]], None]

GRACE_SECONDS = 30  # after a deadline, for the pass in flight and the vote


class BusyError(Exception):
    """No place for a request, now or before its deadline."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class GeneratorProcess:
    """Serves one release, or two during a swap. A search's steps come back through here, on their way to be scored."""

    def __init__(self, launch: Launch) -> None:
        handlers = {"score": self._score, "free": self._free, "progress": self._progress}
        self.worker, self._launch = Worker("generator", launch, self._load, handlers), launch  # type: ignore[arg-type]
        self._profiles: dict[str, dict[str, Any]] = {}
        self._requests: dict[str, tuple[Scorers, OnProgress | None]] = {}

    async def install(self, profile: str, **contents: Any) -> Any:
        facts = await self.worker.link.call("install", profile=profile, **contents)
        self._profiles[profile] = contents
        return facts

    def uninstall(self, profile: str) -> None:
        if self._profiles.pop(profile, None) and self.worker.up:
            self.worker.link.tell("uninstall", profile=profile)

    async def call(self, method: str, scorers: Scorers, on_progress: OnProgress | None, **arguments: Any) -> Any:
        request = uuid.uuid4().hex
        self._requests[request] = scorers, on_progress
        try:
            return await self.worker.link.call(method, request=request, **arguments)
        finally:
            del self._requests[request]
            scorers.free(request)  # a generator that dies frees nothing

    async def _load(self, link: Link) -> None:
        await link.call("load_generator", config=self._launch.config)
        for profile, contents in list(self._profiles.items()):
            await link.call("install", profile=profile, **contents)

    async def _score(self, tree: str, **step: Any) -> Any:
        if tree not in self._requests:
            raise PrunedError
        return await self._requests[tree][0].score(tree, **step)

    async def _free(self, tree: str, **place: Any) -> None:
        if tree in self._requests:
            self._requests[tree][0].free(tree, **place)

    async def _progress(self, request: str, figures: dict[str, int]) -> None:
        if request in self._requests and (on_progress := self._requests[request][1]):
            on_progress(figures)


class Stack:
    """A request stays with the stack that took it, so one verifier scores all of a search."""

    def __init__(self, release: Release, generator: GeneratorProcess) -> None:
        self.release, self.generator, self.scorers = release, generator, Scorers(release.scorers, release.launch)
        self.facts: dict[str, Any] = {}  # about the loaded model, with its `strategies`
        self.running = self.waiting = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self._profile, self._places = uuid.uuid4().hex, asyncio.Semaphore(release.concurrency)
        self._usual_seconds = 1.0  # that a request holds its place

    @property
    def workers(self) -> list[Worker]:
        return [self.generator.worker, *self.scorers.workers]

    @property
    def ready(self) -> bool:
        scorers = self.scorers.workers
        return self.generator.worker.up and (not scorers or any(worker.up for worker in scorers))

    async def start(self) -> None:
        """Leaves a generator that is running as it is."""
        worker = self.generator.worker
        await asyncio.gather(self.scorers.start(), *([] if worker.pid else [worker.start()]))
        config, traits = self.release.launch.config, self.scorers.traits or None
        self.facts = await self.generator.install(self._profile, config=config, traits=traits)

    async def stop(self) -> None:
        """All but the generator."""
        self.generator.uninstall(self._profile)
        await self.scorers.stop()

    async def search(
        self, query: Query, seconds: float | None = None, on_progress: OnProgress | None = None, queued: bool = True
    ) -> Any:
        seconds = seconds or self.release.serve.deadline
        async with self._admitted(seconds) if queued else _bounded(seconds) as left:
            arguments = {"seconds": left, "progress": on_progress is not None, "query": vars(query)}
            found = await self.generator.call("search", self.scorers, on_progress, profile=self._profile, **arguments)
        found["search"] |= {"verifier": self.release.verifier, "release": self.release.digest}
        return found

    async def score(self, question: str, steps: list[str]) -> Any:
        async with self._admitted(self.release.serve.deadline):
            arguments = {"profile": self._profile, "question": question, "steps": steps}
            return await self.generator.call("score", self.scorers, None, **arguments)

    @asynccontextmanager
    async def _admitted(self, seconds: float) -> AsyncIterator[float]:
        """Waits for a place, first come first served, and yields the seconds that are left."""
        if self.running + self.waiting >= self.release.concurrency + self.release.serve.queue:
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
        seconds = self._usual_seconds * (self.waiting + 1) / self.release.concurrency
        return BusyError(f"{cause} Try again later.", min(math.ceil(seconds), 60))


@asynccontextmanager
async def _bounded(seconds: float) -> AsyncIterator[float]:
    try:
        async with asyncio.timeout(seconds + GRACE_SECONDS):
            yield seconds
    except TimeoutError:
        raise WorkerError(f"The generator has not answered {GRACE_SECONDS} seconds after the deadline.") from None
