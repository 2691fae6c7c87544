"""Which stack takes the traffic. Another can be started beside it, tried, and switched to with no request lost."""

import asyncio

from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.config import Release
from branchwise.engine.serving.stack import GeneratorProcess, Stack


class Gateway:
    def __init__(self) -> None:
        self.current: Stack | None = None
        self._stacks: set[Stack] = set()

    @property
    def serving(self) -> Stack:
        if self.current is None:
            raise WorkerError("The server is still starting.")
        return self.current

    async def prepare(self, release: Release) -> Stack:
        """Starts a stack that takes no traffic yet. It shares the current generator, if that is the same."""
        current = self.current
        if current and current.release.generator == release.generator and current.generator.worker.up:
            stack = Stack(release, current.generator)
        else:
            stack = Stack(release, GeneratorProcess(release.launch))
        self._stacks.add(stack)
        try:
            await stack.start()
        except BaseException:
            await self.retire(stack)
            raise
        return stack

    async def switch(self, stack: Stack) -> None:
        """New requests go to `stack` at once. Returns when the one before has finished its own, and stopped."""
        before, self.current = self.current, stack
        if before:
            await asyncio.shield(self.retire(before))

    async def retire(self, stack: Stack) -> None:
        await stack.idle.wait()
        await stack.stop()
        self._stacks.discard(stack)
        if all(other.generator is not stack.generator for other in self._stacks):
            await stack.generator.worker.stop()

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in {w for stack in self._stacks for w in stack.workers}))
