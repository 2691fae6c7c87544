"""The generator process of a `BatchPool`, which evaluates or labels problems."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from branchwise.engine.engine import Engine
from branchwise.engine.ipc.rpc import Handlers, RpcChannel
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.workers.service import Service
from branchwise.engine.workers.verifier_client import RemoteVerifier


@dataclass(frozen=True)
class BatchJob:
    engine: Engine
    strategy: Strategy
    work: Callable[..., Awaitable[Any]]  # takes a task's arguments


class BatchWorker(Service):
    """Each call describes its whole job, so a worker that has just started can take it.

    `read` builds the job from that description, and from a remote verifier if there is one.
    """

    def __init__(
        self, generator: Generator, channel: RpcChannel, read: Callable[[Generator, Any, Verifier | None], BatchJob]
    ) -> None:
        super().__init__(*generator.runtimes)
        self._generator, self._channel, self._read = generator, channel, read
        self._current: tuple[str, BatchJob] | None = None
        self._working: set[asyncio.Task[Any]] = set()
        self._changing = asyncio.Lock()

    @property
    def handlers(self) -> Handlers:
        return {"check": self.check, "work": self.work}

    @property
    def facts(self) -> dict[str, Any]:
        generator = self._generator
        facts = {
            name: getattr(generator, name) for name in ("name", "fingerprint", "identity", "kv_heads", "weight_bits")
        }
        return facts | {"page_size": generator.page_size}

    async def check(self, task: Sequence[str], **run: Any) -> None:
        job = await self._job(**run)
        job.engine.check(task, job.strategy)

    async def work(self, task: Mapping[str, Any], **run: Any) -> Any:
        job, own = await self._job(**run), asyncio.current_task()
        assert own is not None
        self._working.add(own)
        own.add_done_callback(self._working.discard)
        return await job.work(**task)

    async def _job(self, run: str, job: Any, traits: Mapping[str, Any] | None) -> BatchJob:
        async with self._changing:
            if self._current is None or self._current[0] != run:
                if self._working:  # already cancelled, but a new job must not clear the cache before they end
                    await asyncio.wait(self._working)
                score, free = partial(self._channel.call, "score"), partial(self._channel.notify, "free")
                remote = RemoteVerifier(traits, score, free, lambda: uuid.uuid4().hex) if traits else None
                self._current = run, self._read(self._generator, job, remote)
            return self._current[1]
