"""The gateway's admin RPC, which changes what it serves. It listens on loopback, and needs a per-start secret."""

import asyncio
import hmac
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.ipc.heartbeat import TICK_SECONDS
from branchwise.engine.ipc.rpc import MAX_LINE, DisconnectedError, RpcChannel
from branchwise.engine.serving.config import Release, ServeConfig
from branchwise.engine.serving.gateway import Gateway
from branchwise.engine.serving.messages import Outcome, Query
from branchwise.engine.serving.running_release import RunningRelease
from branchwise.engine.serving.typed_rpc import typed
from branchwise.engine.workers.supervisor import Worker

_LOOPBACK = "127.0.0.1"
_SECRET_SECONDS = 10
_PATIENCE = 32  # ticks for which a gateway may be silent
_HISTORY = 20  # earlier releases kept for rollback


@dataclass(frozen=True)
class Deployed:
    release: Release
    note: dict[str, Any]  # the deployer's metadata


class AdminServer:
    """Listens apart from the gateway's public address, since a release can name code to run."""

    def __init__(self, gateway: Gateway, config: ServeConfig, save: Callable[[list[Deployed]], None]) -> None:
        self.gateway, self.config, self._save = gateway, config, save
        self.history: list[Deployed] = []  # the last is being served
        self.finished = asyncio.Event()
        self._secret = secrets.token_hex(32)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[dict[str, Any]]:
        """Yields the port and secret that `connected` needs."""
        with closing(await asyncio.start_server(self._converse, _LOOPBACK, 0, limit=MAX_LINE)) as server:
            yield {"port": server.sockets[0].getsockname()[1], "secret": self._secret}

    async def status(self) -> dict[str, Any] | None:
        if (running := self.gateway.current) is None:
            return None
        *earlier, now = self.history
        return {
            "url": self.config.url,
            "ready": running.ready,
            "model": now.release.model,
            "verifier": now.release.verifier,
            "note": now.note,
            "earlier_releases": len(earlier),
            "requests_in_flight": running.running + running.waiting,
            "processes": {"gateway": os.getpid()}
            | {each.name: _whereabouts(each) if each.up else None for each in running.workers},
        }

    async def rollback(self) -> None:
        if len(self.history) < 2:
            raise InputError("This deployment has served no earlier release, so there is none to go back to.")
        await self.serve(await self.gateway.prepare(self.history[-2].release), self.history[:-1])

    async def resume(self, history: list[Deployed]) -> None:
        """Takes over the history of an earlier gateway, and serves what that served last."""
        await self.serve(await self.gateway.prepare(history[-1].release), history)

    async def serve(self, running: RunningRelease, history: list[Deployed]) -> None:
        self._save(history)
        self.history = history
        await self.gateway.switch(running)

    async def stop(self) -> None:
        self.finished.set()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        given = b""
        with suppress(OSError, asyncio.IncompleteReadError):
            given = await asyncio.wait_for(reader.readexactly(len(self._secret)), _SECRET_SECONDS)
        if not hmac.compare_digest(given, self._secret.encode()):
            writer.close()
            return
        trial = _Trial(self)
        methods = self.status, self.rollback, self.resume, self.stop, trial.prepare, trial.search, trial.switch
        await RpcChannel("deploying", reader, writer, typed(*methods)).closed.wait()
        await trial.end()


def _whereabouts(worker: Worker) -> int | str:
    return f"{worker.pid} on {worker.node}" if worker.node else worker.pid or "hosted"


class _Trial:
    """Holds a candidate release, which is retired when its deployer disconnects unless it has been switched to."""

    def __init__(self, control: AdminServer) -> None:
        self._control, self._gateway = control, control.gateway
        self._candidate: RunningRelease | None = None
        self._tried = False

    async def prepare(self, release: Release) -> None:
        host, self._tried = self._control.config.host, True
        if release.serve.host != host:
            raise InputError(f"This deployment listens on {host}. To change serve.host, run `deploy stop` first.")
        self._candidate = await self._gateway.prepare(release)

    async def search(self, question: str, candidate: bool) -> Outcome | None:
        running = self._candidate if candidate else self._gateway.current
        # Canaries bypass the queue: one that was rejected under load could not show that the candidate is worse.
        return await running.search(Query(question, include=["tree"]), queued=False) if running else None

    async def switch(self, note: dict[str, Any]) -> None:
        running, self._candidate = self._candidate, None
        assert running is not None
        await self._control.serve(running, [*self._control.history[-_HISTORY:], Deployed(running.release, note)])

    async def end(self) -> None:
        if self._candidate:
            await self._gateway.retire(self._candidate)
        if self._tried and self._gateway.current is None:  # a first release that failed leaves nothing to serve
            self._control.finished.set()


@asynccontextmanager
async def connected(port: int, secret: str) -> AsyncIterator[RpcChannel]:
    try:
        reader, writer = await asyncio.open_connection(_LOOPBACK, port, limit=MAX_LINE)
    except ConnectionError:
        raise DisconnectedError("The gateway is stopping. Wait until its last requests are answered.") from None
    writer.write(secret.encode())
    with closing(RpcChannel("gateway", reader, writer, {})) as channel:
        channel.watch_heartbeats(lambda: None, _PATIENCE)
        pinging = asyncio.create_task(_ping(channel))
        try:
            yield channel
        finally:
            pinging.cancel()


async def _ping(channel: RpcChannel) -> None:
    """Keeps the gateway answering, since it sends no heartbeat of its own."""
    with suppress(DisconnectedError):
        while True:
            await channel.call("status")
            await asyncio.sleep(2 * TICK_SECONDS)
