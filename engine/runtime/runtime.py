"""Continuous batching: callers await jobs, and one loop advances all of them together."""

import asyncio
from hashlib import blake2b

from branchwise.engine.errors import require_positive
from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.jobs import Account, Draw, Executor, Job, Reading, State, Then, Writer
from branchwise.engine.runtime.scheduler import schedule
from branchwise.engine.runtime.tiering import Tiering

# A finished job takes several turns of the event loop to wake its search and come back as new jobs. Waiting for
# those keeps batches full. No result depends on it.
_TURNS_TO_SETTLE = 12
_IDLE_SECONDS = 0.0005  # between ticks in which every job waits for its pages
_MOST_KNOWN = 4096  # tokens of one tree: their states lie outside the pool, and the earliest are the most repeated


class PrunedError(Exception):
    """The job's branch was pruned before the job ended."""


class Runtime:
    """One model and its cache. Cancelling an awaiting task withdraws its job.

    Passes run on the event loop's own thread: a second thread would get a second OpenMP team on the same cores.
    """

    def __init__(
        self, executor: Executor, cache: TreeCache, batch_tokens: int = 384, tiering: Tiering | None = None
    ) -> None:
        require_positive("model", batch_tokens=batch_tokens)
        self.executor, self.cache, self.batch_tokens, self.tiering = executor, cache, batch_tokens, tiering
        # With a quantum, trees take turns of that many tokens, so that a huge one cannot starve the rest. With none,
        # each keeps its place to the end, which recomputes least.
        self.quantum: int | None = None
        self.sampled = self.evictions = 0
        self.failure: BaseException | None = None  # of the last tick that failed
        self._jobs: dict[Branch, Job] = {}
        self._driver: asyncio.Task[None] | None = None

    async def read(self, branch: Branch, account: Account, observe: int = 1) -> Reading:
        """Computes the branch's pending tokens, and pools features over the last `observe` of them."""
        if not 0 < observe <= branch.pending:
            raise ValueError(f"Cannot observe {observe} tokens of a branch with {branch.pending} pending.")
        self.cache.admit(len(branch.tokens))
        reading = await self._run(Job(branch, account, len(branch.tokens) - observe, asyncio.Future()))
        if self.tiering:
            self.tiering.offer(branch)
        return reading

    async def write(self, branch: Branch, account: Account, state: State, writer: Writer) -> Reading:
        """Samples onto the branch, from the `state` of its last token, until `writer` stops it."""
        return await self._run(Job(branch, account, len(branch.tokens), asyncio.Future(), writer, state))

    def clear(self) -> None:
        """Forgets all that this process has cached, so that the cost of what follows is its own."""
        self.cache.clear()
        if self.tiering:
            self.tiering.mover.clear()

    async def _run(self, job: Job) -> Reading:
        if job.branch in self._jobs:
            raise ValueError("The branch already has a job. Fork it first.")
        self._jobs[job.branch] = job
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await job.done
        finally:
            del self._jobs[job.branch]

    async def _drive(self) -> None:
        while self._jobs:
            passed = False
            try:
                passed = self._tick()
            except BaseException as error:
                self.cache.clear()  # pages were promised KV that they never got
                self.failure = error
                if isinstance(error, KeyboardInterrupt | SystemExit):  # the only two that asyncio lets out of its loop
                    raise
                for job in self._live():
                    job.done.set_exception(error)
            for _ in range(_TURNS_TO_SETTLE if len(self._live()) < len(self._jobs) else 1):
                await asyncio.sleep(0)
            if self.tiering:
                if not passed and any(job.fetch for job in self._live()):
                    await asyncio.sleep(_IDLE_SECONDS)
                self.tiering.drop_unwanted(self._jobs.values())

    def _live(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.done.done()]

    def _tick(self) -> bool:
        """Returns whether there was a pass."""
        for job in self._live():
            if job.branch.pruned:
                job.done.set_exception(PrunedError())
        self._sample([(job, job.writer) for job in self._live() if job.writer and job.state is not None])
        pending = [job for job in self._live() if job.state is None]
        if batch := schedule(self.cache, pending, self.batch_tokens, self._evict, self.tiering):
            readings = self.executor.forward([span for _, span in batch])
            for (twins, _), reading in zip(batch, readings, strict=True):
                for job in twins:
                    self._absorb(job, reading)
                self._remember(twins[0], reading)
                if self.quantum:
                    twins[0].account.take_turns(self.quantum)
        return bool(batch)

    def _evict(self, branch: Branch) -> None:
        self.evictions += 1
        if self.tiering:
            self.tiering.keep(branch)
        if job := self._jobs.get(branch):
            job.looked = False
        self.cache.evict(branch)

    def _sample(self, ready: list[tuple[Job, Writer]]) -> None:
        draws = [Draw(job.state, writer.sampling, writer.next_key()) for job, writer in ready]
        self.sampled += len(draws)
        for (job, writer), (token, logprob) in zip(ready, self.executor.sample(draws), strict=True):
            self.cache.append(job.branch, [token])
            job.state = None
            then = writer.accept(token, logprob)
            if then is Then.END:
                job.done.set_result(Reading(None, job.features))
                continue
            self.cache.admit(len(job.branch.tokens))
            if then is Then.PAUSE:
                job.writer = None
            self._recall(job)

    def _remember(self, job: Job, reading: Reading) -> None:
        known = job.account.known
        if known is not None and not job.branch.pending and len(known) < _MOST_KNOWN:
            known[_digest(job.branch)] = reading, job.branch

    def _recall(self, job: Job) -> None:
        """Skips the pass for a token that the tree has met before. If its KV is gone, that waits until it is needed."""
        branch, known = job.branch, job.account.known
        if not known or (key := _digest(branch)) not in known:
            return
        reading, holder = known[key]
        if holder.length >= len(branch.tokens):
            reached = branch.reached
            self.cache.follow(branch, holder)
            job.account.cached += branch.reached - reached
        else:
            known[key] = reading, branch
        job.observe_from = len(branch.tokens)
        self._absorb(job, reading)

    def _absorb(self, job: Job, reading: Reading) -> None:
        if reading.features is not None:
            job.features = reading.features.copy() if job.features is None else job.features + reading.features
        if job.branch.pending == 0 or job.observe_from == len(job.branch.tokens):
            job.state = reading.state
            if job.writer is None:
                job.done.set_result(Reading(job.state, job.features))


def _digest(branch: Branch) -> bytes:
    return blake2b(branch.tokens, digest_size=16).digest()
