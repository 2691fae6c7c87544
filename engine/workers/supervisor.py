"""Starts a worker process, and restarts it whenever it dies or stops answering."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.ipc.rpc import MAX_LINE, Handlers, RpcChannel
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.ray.client import placed
from branchwise.engine.workers.spawn import running

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30  # the longest backoff between failed starts, in seconds
_FAILED_STARTS = 2  # consecutive failures after which callers stop waiting for the worker


class Worker:
    """A supervised process. It has no listener: its only connection is a socket pair, so only its parent can reach it.

    With a `host`, the spawn server at that Unix socket starts the process. Otherwise, with `cluster=ray`, each start
    is on whichever node has the cores and the `gpus` free, and Ray forwards the connection's bytes.
    `prepare` initializes each new process, and `changed` is called when that has succeeded or failed.
    """

    def __init__(
        self,
        name: str,
        launch: Launch,
        prepare: Callable[[RpcChannel], Awaitable[None]],
        handlers: Handlers,
        changed: Callable[[], None] = lambda: None,
        host: str | None = None,
        gpus: int = 0,
    ) -> None:
        self.name, self._launch, self._prepare, self._handlers, self._changed = name, launch, prepare, handlers, changed
        self._host, self._gpus = host, gpus
        self.pid: int | None = None
        self.node: str | None = None  # its Ray node, as HOST/ID
        self.restarts = 0
        self._failures = 0  # failed starts since the last successful one
        self._channel: RpcChannel | None = None
        self._supervising: asyncio.Task[None] | None = None

    @property
    def up(self) -> bool:
        return self._channel is not None and not self._channel.closed.is_set()

    @property
    def given_up(self) -> bool:
        """Whether callers should stop waiting for it. Restarts are still attempted."""
        return self._failures >= _FAILED_STARTS

    @property
    def channel(self) -> RpcChannel:
        if self._channel is None or not self.up:
            raise WorkerError(f"The {self.name} process has died, and is starting again.")
        return self._channel

    async def start(self) -> None:
        """Returns when the worker is ready. A failed first start is not retried."""
        started = asyncio.get_running_loop().create_future()
        self._supervising = asyncio.create_task(self._supervise(started))
        self._supervising.add_done_callback(lambda _: started.cancel())
        await started

    async def stop(self) -> None:
        if self._supervising:
            self._supervising.cancel()
            await asyncio.wait([self._supervising])

    async def _supervise(self, started: "asyncio.Future[None]") -> None:
        while True:
            try:
                async with self._hosted(self._host) if self._host else self._process() as channel:
                    hung = partial(log.warning, "The %s process has stopped answering, and is killed.", self.name)
                    channel.watch_heartbeats(hung)
                    await self._make_ready(channel)
                    self._channel, self._failures = channel, 0
                    if not started.done():
                        started.set_result(None)
                    self._changed()
                    await channel.closed.wait()
                log.warning("The %s process has died, and is starting again.", self.name)
            except Exception as error:
                if not started.done():
                    started.set_exception(error)
                    return
                log.error("The %s process did not start again: %s", self.name, error)
                self._failures += 1
                self._changed()
            self.restarts += 1
            await asyncio.sleep(min(2**self._failures - 1, _LONGEST_PAUSE))

    async def _make_ready(self, channel: RpcChannel) -> None:
        try:
            await self._prepare(channel)
        except InputError as error:
            if not (self.node and self._launch.cluster.address):
                raise
            raise InputError(f"On the node {self.node}: {error}") from None  # it may lack files that this machine has

    @asynccontextmanager
    async def _hosted(self, path: str) -> AsyncIterator[RpcChannel]:
        try:
            streams = await asyncio.open_unix_connection(path, limit=MAX_LINE)
        except OSError as error:
            remedy = f"Run `branchwise host-verifiers {path}` as this user"
            raise WorkerError(f"No workers can be had at {path}: {error.strerror or error}. {remedy}.") from None
        with closing(RpcChannel(self.name, *streams, self._handlers)) as channel:
            yield channel

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[RpcChannel]:
        ours, theirs = socket.socketpair()
        async with AsyncExitStack() as stack:
            stack.enter_context(theirs)
            channel = await RpcChannel.over(self.name, ours, self._handlers)
            if self._launch.cluster.kind == "ray":
                self.pid, self.node = await stack.enter_async_context(placed(self._launch, theirs, self._gpus))
            else:
                self.pid = await stack.enter_async_context(running(self._launch, theirs))
            with closing(channel):
                yield channel
