"""Blue-green deployment: starts a release beside the current one, and switches traffic with no request lost."""

import asyncio

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.config import Release
from branchwise.engine.serving.replica import Replica
from branchwise.engine.serving.running_release import RunningRelease


class Gateway:
    def __init__(self) -> None:
        self.current: RunningRelease | None = None
        self._releases: set[RunningRelease] = set()

    @property
    def serving(self) -> RunningRelease:
        if self.current is None:
            raise WorkerError("The server is still starting.")
        return self.current

    async def prepare(self, release: Release) -> RunningRelease:
        """Starts a release that takes no traffic yet. It shares the current generators, if they are the same."""
        same = self.current.replicas if self.current and _same_generators(self.current.release, release) else ()
        kept = {number: replica for number, replica in enumerate(same) if replica.worker.up}
        running = RunningRelease(release, [kept.get(n) or Replica(release.launch, n) for n in range(release.replicas)])
        try:
            return await self._start(running)
        except WorkerError:
            if not (kept and running.has_workers):
                raise
        # A shared generator had hung, and was found out only now.
        return await self._start(RunningRelease(release, [Replica(release.launch, n) for n in range(release.replicas)]))

    async def _start(self, running: RunningRelease) -> RunningRelease:
        self._releases.add(running)
        try:
            await running.start()
        except BaseException:
            await self.retire(running)
            raise
        return running

    async def switch(self, running: RunningRelease) -> None:
        """Routes new requests to `running` at once. Returns when the previous release has drained and stopped."""
        before, self.current = self.current, running
        if before:
            await asyncio.shield(self.retire(before))

    async def retire(self, running: RunningRelease) -> None:
        await running.idle.wait()
        await running.stop()
        self._releases.discard(running)
        unused = set(running.replicas).difference(*(other.replicas for other in self._releases))
        await asyncio.gather(*(replica.worker.stop() for replica in unused))

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in {w for running in self._releases for w in running.workers}))


def _same_generators(first: Release, second: Release) -> bool:
    """Compares the secrets separately: they are not in the digest, since that is logged."""
    return (first.generator, first.launch.secrets) == (second.generator, second.launch.secrets)
