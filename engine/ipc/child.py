"""Blocking functions in a child process, which any thread of its parent can call.

The child is a fresh `python -m MODULE`. multiprocessing, and so pebble, would fork a process that has threads, or run
the user's script again.
"""

import asyncio
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import PriorityQueue
from typing import Any, NoReturn

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.ipc.heartbeat import Pulse
from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.lifeline import exiting_at_once
from branchwise.engine.loop_thread import LoopThread

log = logging.getLogger(__name__)


class Child:
    """The parent's side of a `process` that runs `serve` at the other end of `end`. A `watched` one must not hang."""

    def __init__(
        self, name: str, process: "subprocess.Popen[bytes]", end: socket.socket, watched: bool = False
    ) -> None:
        async def warn(text: str) -> None:
            log.warning("From the %s process: %s", name, text)

        def kill() -> None:
            log.warning("The %s process has stopped answering, and is killed.", name)
            process.kill()

        async def connect() -> RpcChannel:
            channel = await RpcChannel.over(name, end, {"warn": warn})
            if watched:
                channel.watch_heartbeats(kill)
            return channel

        self.process, self._background = process, LoopThread(self._disconnect)
        self._channel = self._background.submit(connect()).result()
        self.lost = self._background.submit(self._channel.closed.wait())

    def call(self, function: str, /, **arguments: Any) -> "Future[Any]":
        """Queues a call. The child runs that of the lowest `priority` first, and otherwise keeps their order."""
        return self._background.submit(self._channel.call(function, **arguments))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._background.stop()

    async def _disconnect(self) -> None:
        self.process.kill()
        self._channel.close()


class Helper:
    """A child that takes one call at a time. It starts when it is needed, and its `load` function then gets `setup`."""

    def __init__(self, name: str, module: str, **setup: Any) -> None:
        self.child: Child | None = None
        self._name, self._module, self._setup, self._lock = name, module, setup, threading.Lock()

    def call(self, function: str, timeout: float | None = None, /, **arguments: Any) -> Any:
        with self._lock:
            try:
                if self.child is None or self.child.process.poll() is not None:
                    self._start()
                assert self.child
                return self.child.call(function, **arguments).result(timeout)
            except InputError:
                raise
            except BaseException:  # it is dead, or busy with a call that nobody waits for
                self.close()
                raise

    def close(self) -> None:
        if self.child:
            self.child.close()

    def _start(self) -> None:
        self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", self._module, str(theirs.fileno())]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()])
        self.child = Child(self._name, process, ours)
        try:
            self.child.call("load", **self._setup).result()
        except (WorkerError, InputError) as error:
            raise WorkerError(f"The {self._name} process did not start. {error}") from None


def serve(*functions: Callable[..., Any]) -> NoReturn:
    """Runs the parent's calls on the main thread, and ends the process when the parent has gone.

    An `InputError` fails its call, and any other error ends the process. A function may return a future of its result.
    """
    calls: PriorityQueue[tuple[int, int, Callable[[], Any], Future[Any]]] = PriorityQueue()
    descriptor, order = int(sys.argv[-1]), itertools.count()
    pulse = Pulse(descriptor)

    async def enqueue(function: Callable[..., Any], /, priority: int = 0, **arguments: Any) -> Any:
        run = pulse.loading()(function) if function.__name__ == "load" else function
        result: Any = Future()
        calls.put((priority, next(order), partial(run, **arguments), result))
        while isinstance(result, Future):
            result = await asyncio.wrap_future(result)
        return result

    async def answer() -> None:
        handlers = {function.__name__: partial(enqueue, function) for function in functions}
        channel = await RpcChannel.over("parent", socket.socket(fileno=descriptor), handlers)
        logging.getLogger("branchwise").addHandler(_ToParent(channel))
        pulse.start()
        await channel.closed.wait()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when this process ends
    os.set_inheritable(descriptor, False)
    threading.Thread(target=asyncio.run, args=[answer()], daemon=True).start()
    with exiting_at_once():
        while True:
            *_, run, result = calls.get()
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(run())
                except InputError as error:
                    result.set_exception(error)


class _ToParent(logging.Handler):
    """Forwards warnings, such as a fallback to slower kernels, since nobody reads a child's log."""

    def __init__(self, channel: RpcChannel) -> None:
        super().__init__(logging.WARNING)
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(partial(self._channel.notify, "warn", text=record.getMessage()))
