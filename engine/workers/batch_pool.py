"""A pool of generator processes that share a run's problems. They stay loaded from run to run."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from functools import partial
from queue import SimpleQueue
from typing import Any

from branchwise.engine.concurrency import Done, WorkItem
from branchwise.engine.errors import InputError
from branchwise.engine.ipc.rpc import RpcChannel
from branchwise.engine.loop_thread import LoopThread
from branchwise.engine.workers.config import Launch
from branchwise.engine.workers.dispatcher import Dispatcher
from branchwise.engine.workers.pool import WorkerPool
from branchwise.engine.workers.ray.client import room
from branchwise.engine.workers.supervisor import Worker
from branchwise.engine.workers.verifier_client import VerifierWorkers

log = logging.getLogger(__name__)


class BatchPool(WorkerPool):
    """With no `count`, it starts as many workers as Ray has room for. Use it from one thread at a time."""

    def __init__(self, count: int | None, launch: Launch) -> None:
        super().__init__("generator")
        self.facts: dict[str, Any] = {}  # about the generator
        self._launch = launch
        self._handlers: dict[str, Any] = {}  # forward scoring calls to a verifier's workers
        self._background = LoopThread(self.stop)
        try:
            self._background.submit(self._start(count)).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._background.close()

    def map_tasks(
        self,
        method: str,
        job: Mapping[str, Any],
        verifier: VerifierWorkers | None,
        max_in_flight: int,
        tasks: Iterable[WorkItem],
        done: Done,
    ) -> None:
        """Calls a `BatchWorker`'s `method` for each task. `done` runs on this thread, which signals can interrupt."""
        run = {"run": uuid.uuid4().hex, "job": job, "traits": verifier and verifier.traits}
        if verifier:
            verifier.forget()
            self._handlers.update(verifier.handlers)
        results: SimpleQueue[tuple[int, int, Any] | None] = SimpleQueue()

        async def call(channel: RpcChannel, task: Any) -> Any:
            return await channel.call(method, **run, task=task)

        dispatcher = Dispatcher(self, call, max_in_flight)
        outcome = self._background.submit(dispatcher.run(tasks, lambda *result: results.put(result)))
        outcome.add_done_callback(lambda _: results.put(None))
        try:
            for result in iter(results.get, None):
                done(*result)
            outcome.result()
        finally:
            outcome.cancel()

    async def _start(self, count: int | None) -> None:
        launch, gpus = self._launch, self._launch.generator_gpus
        for number in range(count or max(1, await room(launch, gpus))):
            load = partial(self._load, number)
            self.workers.append(
                Worker(f"generator-{number}", launch, load, self._handlers, self.changed.set, gpus=gpus)
            )
        await self.start()

    async def _load(self, number: int, channel: RpcChannel) -> None:
        worker = self.workers[number]
        facts = await channel.call("load_batch_worker", config=self._launch.config, replica=number)
        self.facts = self.facts or facts
        if facts["identity"] != self.facts["identity"]:
            raise InputError(f"Workers have read different files for {facts['name']}. Give every node the same files.")
        log.info("Worker %d is process %d on %s.", number, worker.pid, worker.node or "this machine")
