"""A verifier's worker processes. A tree stays with the one that has its prefix, and moves only if that one dies."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from branchwise.engine.errors import PrunedError, WorkerError
from branchwise.engine.ipc.rpc import DisconnectedError, RpcChannel
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.supervisor import Worker

_ATTEMPTS = 3  # per step, since the step may be what kills the workers


class VerifierPool:
    def __init__(self, count: int, launch: Launch) -> None:
        self.traits: dict[str, Any] = {}
        self._launch, self._changed = launch, asyncio.Event()
        place = launch.verifier_socket, launch.verifier_gpus
        self.workers = [
            Worker(f"verifier-{n}", launch, self._load, {}, self._changed.set, *place) for n in range(count)
        ]
        self._homes: dict[str, Worker | None] = {}

    async def start(self) -> None:
        await asyncio.gather(*(worker.start() for worker in self.workers))

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self.workers))

    async def score(self, tree: str, **step: Any) -> Any:
        self._homes.setdefault(tree, None)
        for _ in range(_ATTEMPTS):
            with suppress(DisconnectedError):
                return await (await self._home(tree)).channel.call("score", tree=tree, **step)
        raise WorkerError(f"A process of the verifier has died {_ATTEMPTS} times over one step.")

    def free(self, tree: str, path: Sequence[int] = (), for_good: bool = True) -> None:
        home = self._homes.pop(tree, None) if for_good and not path else self._homes.get(tree)
        if home and home.up:
            home.channel.notify("free", tree=tree, path=path, for_good=for_good)

    def forget(self) -> None:
        for tree in list(self._homes):  # left by a generator that died
            self.free(tree)
        for worker in self.workers:
            if worker.up:
                worker.channel.notify("forget")

    async def _load(self, channel: RpcChannel) -> None:
        self.traits = await channel.call("load_verifier", config=self._launch.config, pins=self._launch.pins)

    async def _home(self, tree: str) -> Worker:
        while tree in self._homes:
            if (home := self._homes[tree]) and home.up:
                return home
            if running := [worker for worker in self.workers if worker.up]:
                self._homes[tree] = min(running, key=Counter(self._homes.values()).__getitem__)
            elif all(worker.given_up for worker in self.workers):
                raise WorkerError("The verifier's processes have died, and do not start again. The log says why.")
            else:
                self._changed.clear()
                await self._changed.wait()
        raise PrunedError
