"""The child side of a worker: it answers its parent's calls, and exits when the parent does or its model fails."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.ipc.heartbeat import Pulse
from branchwise.engine.ipc.rpc import Handlers, RpcChannel
from branchwise.engine.lifeline import exit_with_parent
from branchwise.engine.runtime.runtime import Runtime

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25


class Service:
    """The base class of workers: it reports the runtime's stats, and exits the process if the model fails."""

    def __init__(self, runtime: Runtime | None = None) -> None:
        self._runtime = runtime
        if self._runtime:
            self._watching = asyncio.create_task(self._watch(self._runtime))

    async def stats(self) -> dict[str, float]:
        if (runtime := self._runtime) is None:
            return {}
        cache = runtime.cache
        executor: Any = runtime.executor
        return {
            "pool_pages": cache.pool.size,
            "used_pages": cache.used_pages,
            "unshared_pages": cache.unshared_pages,
            "evictions": runtime.scheduler.evictions,
            "restored_tokens": runtime.offloader.restored if runtime.offloader else 0,
            "passes": executor.passes,
            "rows": executor.rows,
            "sampled_tokens": runtime.sampled,
            "model_seconds": executor.seconds,
            "all_reduce_seconds": executor.reduce_seconds,
        }

    async def _watch(self, runtime: Runtime) -> None:
        """Exits, even when idle, after a lost rank or a device error, which only a new process fixes."""
        executor: Any = runtime.executor
        cause = None
        while cause is None:
            await asyncio.sleep(_WATCH_SECONDS)
            if (failure := runtime.failure) and not isinstance(failure, InputError):
                cause = str(failure) or repr(failure)
            elif any(rank.poll() is not None for rank in executor.ranks):
                cause = "A rank has died."
        log.error("%s", cause)
        os._exit(1)


def worker_main(handlers: Callable[[RpcChannel, Pulse], Handlers]) -> None:
    """Runs a worker process that `supervisor.Worker` has started."""

    async def answer() -> None:
        channel = await RpcChannel.over("gateway", socket.socket(fileno=int(sys.argv[1])), {})
        channel.handlers = handlers(channel, pulse := Pulse(int(sys.argv[1])))
        pulse.start()
        await channel.closed.wait()

    os.set_inheritable(int(sys.argv[1]), False)
    exit_with_parent(status=0)
    asyncio.run(answer())
