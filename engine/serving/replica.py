"""The gateway's handle on one generator process."""

import uuid
from collections.abc import Callable
from typing import Any

from branchwise.engine.errors import PrunedError
from branchwise.engine.ipc.rpc import Handlers, RpcChannel
from branchwise.engine.serving.messages import Facts, Progress
from branchwise.engine.serving.typed_rpc import typed
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.supervisor import Worker
from branchwise.engine.workers.verifier_pool import VerifierPool

OnProgress = Callable[[Progress, str, int, str], None]  # with what a `TextStream` sends, or with no text


class Replica:
    """Serves one release, or two during a switch, and forwards its searches' steps to their verifier pools."""

    def __init__(self, launch: Launch, number: int) -> None:
        handlers: Handlers = {"score": self._score, "free": self._free, **typed(self.progress)}
        name, self._launch, self._number = f"generator-{number}".removesuffix("-0"), launch, number
        self.worker = Worker(name, launch, self._load, handlers, gpus=launch.generator_gpus)
        self._profiles: dict[str, dict[str, Any]] = {}
        self._requests: dict[str, tuple[VerifierPool, OnProgress | None]] = {}

    @property
    def load(self) -> int:
        return len(self._requests)

    async def install(self, profile: str, **contents: Any) -> Facts:
        facts = await self.worker.channel.call("install", profile=profile, **contents)
        self._profiles[profile] = contents
        return Facts(**facts)

    def uninstall(self, profile: str) -> None:
        if self._profiles.pop(profile, None) and self.worker.up:
            self.worker.channel.notify("uninstall", profile=profile)

    async def call(self, method: str, scorers: VerifierPool, on_progress: OnProgress | None, **arguments: Any) -> Any:
        request = uuid.uuid4().hex
        self._requests[request] = scorers, on_progress
        try:
            return await self.worker.channel.call(method, request=request, **arguments)
        finally:
            del self._requests[request]
            scorers.free(request)  # a generator that dies frees nothing

    async def _load(self, channel: RpcChannel) -> None:
        await channel.call("load_generator", config=self._launch.config, pins=self._launch.pins, replica=self._number)
        for profile, contents in list(self._profiles.items()):
            await channel.call("install", profile=profile, **contents)

    async def _score(self, tree: str, **step: Any) -> Any:
        if tree not in self._requests:
            raise PrunedError
        return await self._requests[tree][0].score(tree, **step)

    async def _free(self, tree: str, **place: Any) -> None:
        if tree in self._requests:
            self._requests[tree][0].free(tree, **place)

    async def progress(self, request: str, figures: Progress, field: str, start: int, text: str) -> None:
        if request in self._requests and (on_progress := self._requests[request][1]):
            on_progress(figures, field, start, text)
