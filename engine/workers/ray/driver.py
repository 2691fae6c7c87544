"""The Ray driver process. Its parent passes it one connection for each worker or capacity query."""

import asyncio
import os
import shutil
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing, suppress
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

import psutil

from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.workers.config import ClusterConfig, Launch
from branchwise.engine.workers.ray.connection import join

_END_SECONDS = 2


@cache
def _joined(address: str | None) -> Any:
    """Joins Ray and returns `placement`, which imports it. A failure is not cached, so the next worker retries."""
    join(address)
    return import_module("branchwise.engine.workers.ray.placement")


class _Connection:
    """The RPC handlers of one connection. Its worker is stopped when the connection closes."""

    def __init__(self, stack: AsyncExitStack, ends: list[socket.socket]) -> None:
        self._stack, self._ends = stack, ends

    async def room(self, cluster: dict[str, Any], gpus: int) -> Any:
        config = ClusterConfig(**cluster)
        return await _joined(config.address).room(config, gpus)

    async def start(self, launch: dict[str, Any], gpus: int) -> tuple[int, str]:
        streams = await asyncio.open_connection(sock=self._ends[0])
        self._stack.callback(streams[1].close)
        wanted = Launch.of(launch)
        placement = _joined(wanted.cluster.address)
        actor, pid, node = await self._stack.enter_async_context(placement.started(wanted, gpus))
        self._carrying = asyncio.create_task(placement.carry(actor, *streams))
        return pid, node

    async def stop(self) -> None:
        """Waits for the worker process to exit, which it does when its RPC channel closes."""
        await self._carrying


async def _answer(connection: socket.socket, *ends: socket.socket) -> None:
    async with AsyncExitStack() as stack:
        own = _Connection(stack, list(ends))
        handlers: Any = {method.__name__: method for method in (own.room, own.start, own.stop)}
        channel = await RpcChannel.over("parent", connection, handlers)
        await stack.enter_context(closing(channel)).closed.wait()  # `stack` keeps it from being garbage-collected


def _receive(parent: socket.socket, loop: asyncio.AbstractEventLoop) -> NoReturn:
    """Receives connections, on a thread since joining Ray blocks the loop. `parent` closes however it exits."""
    scratch = parent.makefile("rb", buffering=0).readline()[:-1]  # removed here, since a killed parent cannot do it
    connections: set[Future[None]] = set()  # the loop holds its tasks and their streams only weakly
    with suppress(OSError):
        while descriptors := socket.recv_fds(parent, 1, 2)[1]:
            ends = [socket.socket(fileno=each) for each in descriptors]
            connections.add(connection := asyncio.run_coroutine_threadsafe(_answer(*ends), loop))
            connection.add_done_callback(connections.discard)
    own = psutil.Process().children(recursive=True)  # a Ray that this process started, with its workers
    for process in own:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(own, _END_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _loop = asyncio.new_event_loop()
    threading.Thread(target=_receive, args=[socket.socket(fileno=int(sys.argv[1])), _loop], daemon=True).start()
    _loop.run_forever()
