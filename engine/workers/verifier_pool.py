"""A verifier's worker processes. A tree stays with the one that has its prefix, and moves only if that one dies."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from branchwise.engine.errors import PrunedError
from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.pool import WorkerPool, retry
from branchwise.engine.workers.supervisor import Worker


class VerifierPool(WorkerPool):
    def __init__(self, count: int, launch: Launch) -> None:
        super().__init__("verifier")
        self.traits: dict[str, Any] = {}
        self._launch = launch
        place = launch.verifier_socket, launch.verifier_gpus
        self.workers = [Worker(f"verifier-{n}", launch, self._load, {}, self.changed.set, *place) for n in range(count)]
        self._homes: dict[str, Worker | None] = {}

    async def score(self, tree: str, **step: Any) -> Any:
        async def attempt() -> Any:
            return await (await self._home(tree)).channel.call("score", tree=tree, **step)

        self._homes.setdefault(tree, None)
        return await retry(attempt, "step")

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
        running = await self.available()
        if tree not in self._homes:
            raise PrunedError
        if (home := self._homes[tree]) is None or not home.up:
            self._homes[tree] = home = min(running, key=Counter(self._homes.values()).__getitem__)
        return home
