"""The Ray actor: it reserves a worker's resources on a node, starts its process there, and forwards its RPC bytes."""

import asyncio
import json
import os
import socket
from contextlib import AsyncExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import ray

from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.spawn import running

CHUNK = 2**16  # bytes: Ray sends this little inline, not through its object store


class WorkerActor:
    """The worker process exits with the actor, and the actor with its node or its Ray driver."""

    def __init__(self) -> None:
        self._stack = AsyncExitStack()

    async def identify(self) -> tuple[str, str]:
        """Returns its node's name and the version of Branchwise there."""
        return f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}", version("branchwise")

    async def start(self, orders: bytes) -> int:
        launch = Launch.of(json.loads(orders))
        if not Path(launch.folder).is_dir():  # noqa: ASYNC240 (only relative paths need it, and they fail by name)
            launch = replace(launch, folder=".")
        if not ray.get_gpu_ids():  # Ray hides the GPUs of others only from an actor that has some
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        return await self._stack.enter_async_context(running(launch, theirs))

    async def read(self) -> bytes:
        """Returns the process's next bytes, or none once it has exited."""
        return await self._reader.read(CHUNK)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)

    async def stop(self) -> None:
        await self._stack.aclose()
