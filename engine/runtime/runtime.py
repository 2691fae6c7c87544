"""Continuous batching: callers await jobs, and one loop advances all of them together."""

import asyncio
import gc
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.offload import Tiering
from branchwise.engine.runtime.requests import Account, Drawn, Executor, Job, Reading, Span, State, Then, Writer
from branchwise.engine.runtime.scheduler import Twins, schedule
from branchwise.engine.runtime.speculation import Drafter
from branchwise.engine.runtime.state_cache import Recall

# A finished job takes several turns of the event loop to wake its search and come back as new jobs. Waiting for
# those keeps batches full. No result depends on it.
_TURNS_TO_SETTLE = 12
_NAN = "The model's logits are NaN. Check its weights, or set model.dtype=float32."
_IDLE_SECONDS = 0.0005  # between ticks in which every job waits for its pages


class PrunedError(Exception):
    """The job's branch was pruned before the job ended."""


class Runtime:
    """One model and its cache. Cancelling an awaiting task withdraws its job.

    Passes run on the event loop's own thread: a second thread would get a second OpenMP team on the same cores.
    """

    def __init__(
        self,
        executor: Executor,
        cache: TreeCache,
        batch_tokens: int = 384,
        tiering: Tiering | None = None,
        fill_rows: int = 0,
    ) -> None:
        require_positive("model", batch_tokens=batch_tokens)
        self.executor, self.cache, self.batch_tokens, self.tiering = executor, cache, batch_tokens, tiering
        # With a quantum, trees take turns of that many tokens, so that a huge one cannot starve the rest. With none,
        # each keeps its place to the end, which recomputes least.
        self.quantum: int | None = None
        self.fill_rows = fill_rows  # a pass with fewer has idle rows
        self.fillers: dict[Callable[[int], int], None] = {}  # each may start that many jobs, and says how many it did
        self.elastic = False  # whether the pool's size is free to change
        self.recall = Recall(cache)
        self.drafter: Drafter | None = None  # it needs each token read before the next pass
        self.sampled = self.evictions = 0
        self.failure: BaseException | None = None  # of the last tick that failed
        self._jobs: dict[Branch, Job] = {}
        self._ending: list[Job] = []  # in this tick
        self._exports: deque[tuple[list[Job], Callable[[], Sequence[Reading] | None]]] = deque()
        self._woke = False  # whether this tick has finished a job
        self._driver: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return not (self._jobs or self.cache.used_pages)

    async def read(self, branch: Branch, account: Account, observe: int = 1) -> Reading:
        """Computes the branch's pending tokens, and pools features over the last `observe` of them."""
        if not 0 < observe <= branch.pending:
            raise ValueError(f"Cannot observe {observe} tokens of a branch with {branch.pending} pending.")
        self.cache.admit(branch.size)
        reading = await self._run(Job(branch, account, branch.size - observe, asyncio.Future()))
        if self.tiering:
            self.tiering.offer(branch)
        return reading

    async def write(self, branch: Branch, account: Account, state: State, writer: Writer) -> Reading:
        """Samples onto the branch, from the `state` of its last token, until `writer` stops it."""
        return await self._run(Job(branch, account, branch.size, asyncio.Future(), writer, state, True))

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
            passed = self._woke = False
            try:
                with _collector_paused():
                    passed = self._tick()
            except BaseException as error:
                self.cache.clear()  # pages were promised KV that they never got
                self.failure, self._ending = error, []
                with suppress(RuntimeError):  # a device that is lost
                    self.executor.recover()
                if isinstance(error, KeyboardInterrupt | SystemExit):  # the only two that asyncio lets out of its loop
                    raise
                for job in self._jobs.values():
                    self._fail(job, error)
                self._exports.clear()
            for _ in range(_TURNS_TO_SETTLE if self._woke else 1):
                await asyncio.sleep(0)
            if self.tiering:
                if not passed and any(job.fetch for job in self._jobs.values()):
                    await asyncio.sleep(_IDLE_SECONDS)
                self.tiering.drop_unwanted(self._jobs.values())
            if self.fillers and self._fill():
                await asyncio.sleep(0)
        self._exports.clear()

    def _fill(self) -> bool:
        """Offers the idle rows to the oldest searches first. Returns whether any was taken."""
        offered = idle = self.fill_rows - len(self._jobs)
        for filler in self.fillers:
            if idle <= 0:
                break
            idle -= filler(idle)
        return idle < offered

    def _tick(self) -> bool:
        """Draws a token for each job that is ready, and runs a pass. Returns whether there was one.

        Where the host and the device overlap, the pass is queued before its tokens are read. The host then checks
        them and plans the next tick while the device works.
        """
        jobs = [job for job in self._jobs.values() if not (job.branch.pruned or job.ended or job.done.done())]
        if len(jobs) < len(self._jobs):
            for job in [job for job in self._jobs.values() if job.branch.pruned]:
                self._fail(job, PrunedError())
        drawing, drawn = self._draw(jobs)
        if overlaps := self.executor.overlaps and not self.drafter:
            self._append_unread(drawing)
        else:
            self._accept(drawing, *drawn())
        pending = [job for job in jobs if not (job.ready or job.ended)]
        batch = schedule(self.cache, pending, self.batch_tokens, self._evict, self.tiering)
        drafts = self.drafter.draft(batch, self.batch_tokens) if self.drafter else {}
        states = self.executor.forward([*(span for _, span in batch), *chain(*drafts.values())]) if batch else ()
        if overlaps:
            self._accept(drawing, *drawn())
        self._absorb(batch, states[: len(batch)], drafts)
        if drafts:
            self._verify(jobs, drafts, iter(states[len(batch) :]))
        self._deliver()
        return bool(batch)

    def _evict(self, branch: Branch) -> None:
        self.evictions += 1
        if self.tiering:
            self.tiering.keep(branch)
        if job := self._jobs.get(branch):
            job.looked = False
        self.cache.evict(branch)

    def _draw(self, jobs: Sequence[Job]) -> tuple[list[Job], Callable[[], Drawn]]:
        drawing, states, keys, samplings = [], [], [], []
        for job in jobs:
            if job.ready and (writer := job.writer):
                if job.account.known is not None:
                    job.known = self.recall.look_up(job, job.branch.size)
                drawing.append(job)
                states.append(job.state)
                keys.append(writer.next_key())
                samplings.append(writer.sampling)
        self.sampled += len(drawing)
        return drawing, self.executor.sample(states, keys, samplings) if drawing else lambda: ((), ())

    def _append_unread(self, drawing: Sequence[Job]) -> None:
        """Twins are all fed the first one's token, in one row. A job whose token may be a known one waits for it."""
        firsts: dict[tuple[int, Account], int] = {}
        references = self.cache.pool.references
        for place, job in enumerate(drawing):
            if not job.known:
                branch, job.ready = job.branch, False
                alone = branch.length and references[branch.table[-1]] == 1
                branch.own.append(~(place if alone else firsts.setdefault((id(job.state), job.account), place)))
                branch.size += 1

    def _accept(self, drawing: Sequence[Job], tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        cache, going_on, ending = self.cache, Then.CONTINUE, Then.END
        page_size, longest = cache.page_size, cache.pool.size * cache.page_size
        for job, token, logprob in zip(drawing, tokens, logprobs, strict=True):
            branch = job.branch
            assert job.writer is not None
            if logprob == logprob:  # not NaN
                then = job.writer.accept(token, logprob)
            else:
                then = ending
                self._fail(job, InputError(_NAN))
            if job.ready:
                if self.drafter:
                    self.drafter.learn(job, branch.size, token)
                branch.push(token)
                job.ready = False
            else:
                branch.own[-1] = fed = tokens[~branch.own[-1]]
                if not branch.length % page_size:
                    cache.publish_last(branch)
                if fed != token or then is ending:
                    self._take_back(job, branch.size - 1)
                    branch.push(token)
            if then is not going_on:
                job.writer = None
                if then is ending:
                    self._end(job)
                    continue
            if branch.size > longest:
                cache.admit(branch.size)
            if job.known and self.recall.resume(job):
                self._caught_up(job)

    def _verify(self, jobs: Sequence[Job], drafts: Mapping[Job, Sequence[Span]], after: Iterator[State]) -> None:
        """Draws at every drafted position, and for all other jobs too, so that the head's weights are read once."""
        paths = {job: [job.state, *islice(after, len(spans))] for job, spans in drafts.items()}
        paths |= {job: [job.state] for job in jobs if job.ready and job.writer}
        draws = [
            (state, job.writer.next_key(ahead), job.writer.sampling)
            for job, states in paths.items()
            for ahead, state in enumerate(states)
            if job.writer
        ]
        drawn = zip(*self.executor.sample(*zip(*draws, strict=True))(), strict=True)
        for job, states in paths.items():
            self._keep_drafts(job, states, list(islice(drawn, len(states))))

    def _keep_drafts(self, job: Job, states: Sequence[State], drawn: Sequence[tuple[int, float]]) -> None:
        """Keeps drafts up to the first that was not drawn, and accepts the token that was drawn in its place."""
        branch, writer, size = job.branch, job.writer, job.branch.size + 1 - len(states)
        assert writer is not None
        assert self.drafter is not None
        guesses = branch.between(size, branch.size)
        for kept, (token, logprob) in enumerate(drawn):
            self.sampled += 1
            job.state, job.ready = states[kept], False
            if job.account.known is not None:
                job.known = self.recall.look_up(job, size + kept)
            if kept == len(guesses) or token != guesses[kept] or logprob != logprob:
                self._take_back(job, size + kept)
                job.ready = True
                self._accept([job], [token], [logprob])
                return
            self.drafter.learn(job, size + kept, token)
            if (then := writer.accept(token, logprob)) is Then.END:
                self._take_back(job, size + kept)
                branch.push(token)
                break
            if job.known is not None:
                self.recall.add(job, token, *self.executor.keep([states[kept + 1]]))
            if then is Then.PAUSE:
                self._take_back(job, size + kept + 1)
                job.state = states[kept + 1]
                break
        self._end(job)

    def _take_back(self, job: Job, length: int) -> None:
        """Drops tokens that were fed in vain."""
        wasted = max(0, job.branch.reached - length)
        if job.follows:
            job.account.cached -= wasted
        else:
            job.account.computed -= wasted
            job.account.discarded += wasted
        job.observe_from = min(job.observe_from, length)
        self.cache.truncate(job.branch, length)

    def _absorb(self, batch: Sequence[tuple[Twins, Span]], states: Sequence[State], drafted: Container[Job]) -> None:
        new: list[Job] = []  # to their trees, which remember
        for (twins, span), state in zip(batch, states, strict=True):
            for job in twins:
                if job in drafted:
                    job.state = state
                    if job.known is not None:
                        self.recall.add(job, span.tokens[-1], *self.executor.keep([state]))
                elif span.observed and job.branch.length == span.end:  # or its token was taken back
                    job.state = state
                    if span.end == job.branch.size:
                        self._caught_up(job)
                        if job.known is not None:
                            new.append(job)
            if self.quantum:
                twins[0].account.take_turns(self.quantum)
        if new:
            self.recall.remember(new, self.executor.keep)

    def _caught_up(self, job: Job) -> None:
        if job.writer is None:
            self._end(job)
        else:
            job.ready = True

    def _end(self, job: Job) -> None:
        job.ended = True
        self._ending.append(job)

    def _deliver(self) -> None:
        """Asks for the readings of the jobs that have just ended, and hands out those that have arrived."""
        if ending := self._ending:
            arrival = self.executor.export([job.state for job in ending], [job.account.taps for job in ending])
            self._exports.append((ending, arrival))
            self._ending = []
        while self._exports and (readings := self._exports[0][1]()) is not None:
            for job, reading in zip(self._exports.popleft()[0], readings, strict=True):
                if not job.done.done():
                    job.done.set_result(reading)
                    self._woke = True

    def _fail(self, job: Job, error: BaseException) -> None:
        if not job.done.done():
            job.done.set_exception(error)
            self._woke = True


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A tick's records die with it. Counted midway, they would set off collections of the whole heap."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
