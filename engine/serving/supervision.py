"""Starts a worker process, and starts it again whenever it dies."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.config import KEY_VARIABLE, Launch
from branchwise.engine.serving.link import MAX_LINE, Handlers, Link

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30  # seconds between starts that fail


class Worker:
    """It listens nowhere: its only connection is one end of a socket pair, so nothing but its parent can reach it.

    With a `host`, that starts the process, and the connection is to its Unix socket.
    `prepare` makes each new process ready, and `changed` hears when that has succeeded or failed.
    """

    def __init__(
        self,
        name: str,
        launch: Launch,
        prepare: Callable[[Link], Awaitable[None]],
        handlers: Handlers,
        changed: Callable[[], None] = lambda: None,
        host: str | None = None,
    ) -> None:
        self.name, self._launch, self._prepare, self._handlers, self._changed = name, launch, prepare, handlers, changed
        self._host = host
        self.pid: int | None = None
        self.restarts = 0
        self.failures = 0  # of starts, since the last that succeeded
        self._link: Link | None = None
        self._supervising: asyncio.Task[None] | None = None

    @property
    def up(self) -> bool:
        return self._link is not None and not self._link.closed.is_set()

    @property
    def link(self) -> Link:
        if self._link is None or not self.up:
            raise WorkerError(f"The {self.name} process has died, and is starting again.")
        return self._link

    async def start(self) -> None:
        """Returns when it is ready. A first start that fails is not repeated."""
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
                async with self._hosted(self._host) if self._host else self._process() as link:
                    await self._prepare(link)
                    self._link, self.failures = link, 0
                    if not started.done():
                        started.set_result(None)
                    self._changed()
                    await link.closed.wait()
                log.warning("The %s process has died, and is starting again.", self.name)
            except Exception as error:
                if not started.done():
                    started.set_exception(error)
                    return
                log.error("The %s process did not start again: %s", self.name, error)
                self.failures += 1
                self._changed()
            self.restarts += 1
            await asyncio.sleep(min(2**self.failures - 1, _LONGEST_PAUSE))

    @asynccontextmanager
    async def _hosted(self, path: str) -> AsyncIterator[Link]:
        try:
            streams = await asyncio.open_unix_connection(path, limit=MAX_LINE)
        except OSError as error:
            remedy = f"Run `branchwise host-verifiers {path}` as this user"
            raise WorkerError(f"No workers can be had at {path}: {error.strerror or error}. {remedy}.") from None
        with closing(Link(self.name, *streams, self._handlers)) as link:
            yield link

    @asynccontextmanager
    async def _process(self) -> AsyncIterator[Link]:
        ours, theirs = socket.socketpair()
        scratch = tempfile.TemporaryDirectory(prefix="branchwise-", ignore_cleanup_errors=True)  # a kill cleans nothing
        with theirs:
            link = Link(self.name, *await asyncio.open_connection(sock=ours, limit=MAX_LINE), self._handlers)
            process = spawn(self._launch, theirs, scratch.name)
        self.pid = process.pid
        try:
            yield link
        finally:
            link.close()
            # It holds only caches. Its group has its ranks and its grader, and keeps its id until it is waited for.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with scratch:
                await asyncio.to_thread(process.communicate)


def spawn(launch: Launch, end: socket.socket, scratch: str) -> "subprocess.Popen[bytes]":
    environment = {"OMP_NUM_THREADS": str(launch.threads), **os.environ, "TMPDIR": scratch}
    environment.pop(KEY_VARIABLE, None)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", launch.module, str(end.fileno())],
        stdin=subprocess.PIPE,  # closes when this process ends, however it ends
        stdout=sys.__stderr__,
        pass_fds=[end.fileno()],
        env=environment,
        cwd=launch.folder,
        start_new_session=True,  # Ctrl-C is for the parent, which drains first
    )
