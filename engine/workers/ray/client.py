"""Requests workers on Ray, without importing it.

Ray takes over signals, joins one cluster permanently, and kills a process whose cluster has died. So its driver is a
separate process: when that is lost, the RPC channels close and workers restart, as after any other crash.
"""

import atexit
import importlib.util
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict

from branchwise.engine.errors import InputError, WorkerError
from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.spawn import spawn

_DRIVER = "branchwise.engine.workers.ray.driver"


class _Driver:
    """The Ray driver process. It has no listener: it receives connections over `socket`, and exits when that closes."""

    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="branchwise-")
        self.socket, theirs = socket.socketpair()
        self.socket.sendall(os.fsencode(self._scratch) + b"\n")
        with theirs:
            self.process = spawn(Launch(_DRIVER, {}, 1, self._scratch), theirs, self._scratch)

    def close(self) -> None:
        self.socket.close()
        self.process.communicate()
        shutil.rmtree(self._scratch, ignore_errors=True)  # a killed driver leaves it behind


_drivers: dict[str | None, _Driver] = {}  # by address
_lock = threading.Lock()  # workers are supervised from several threads


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise InputError("cluster=ray needs ray: pip install 'branchwise[ray]'.")


@asynccontextmanager
async def placed(launch: Launch, end: socket.socket, gpus: int) -> AsyncIterator[tuple[int, str]]:
    """Like `spawn.running`, but on a Ray node that has room. Yields the pid and the node."""
    async with _connected(launch, end) as channel:
        end.close()
        pid, node = await channel.call("start", launch=asdict(launch), gpus=gpus)
        try:
            yield pid, node
        finally:
            with suppress(WorkerError):
                await channel.call("stop")


async def room(launch: Launch, gpus: int) -> int:
    """Returns how many more such workers the cluster can take now."""
    async with _connected(launch) as channel:
        return int(await channel.call("room", cluster=asdict(launch.cluster), gpus=gpus))


@atexit.register
def leave() -> None:
    """Stops the driver processes, and with them any Ray cluster that they started."""
    with _lock:
        while _drivers:
            _drivers.popitem()[1].close()


@asynccontextmanager
async def _connected(launch: Launch, *ends: socket.socket) -> AsyncIterator[RpcChannel]:
    address, (ours, theirs) = launch.cluster.address, socket.socketpair()
    with theirs, _lock:
        if address in _drivers and _drivers[address].process.poll() is not None:
            _drivers.pop(address).close()
        if address not in _drivers:
            _drivers[address] = _Driver()
        socket.send_fds(_drivers[address].socket, [b"."], [each.fileno() for each in (theirs, *ends)])
    with closing(await RpcChannel.over("Ray driver", ours, {})) as channel:
        yield channel
