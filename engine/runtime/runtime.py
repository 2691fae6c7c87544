"""Continuous batching: callers await requests, and one loop advances all of them together."""

import asyncio
import gc
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.offload import Offloader
from branchwise.engine.runtime.pacing import Pacer
from branchwise.engine.runtime.requests import (
    Drawn,
    Executor,
    ForwardOutput,
    NextAction,
    Request,
    ScheduledChunk,
    State,
    StopChecker,
    TreeUsage,
)
from branchwise.engine.runtime.scheduler import Duplicates, schedule
from branchwise.engine.runtime.speculation import Drafter
from branchwise.engine.runtime.state_cache import StateCache

# A finished request takes several turns of the event loop to wake its search and come back as new requests. Waiting for
# those keeps batches full. No result depends on it.
_TURNS_TO_SETTLE = 12
_NAN = "The model's logits are NaN. Check its weights, or set model.dtype=float32."
_IDLE_SECONDS = 0.0005  # between ticks in which every request waits for its pages, or for the pacer
_PAUSE_SHARE, _LONGEST_PAUSE = 0.05, 0.01  # after a long pass, so that requests that came during it reach the runtime


class PrunedError(Exception):
    """The request's branch was pruned before the request ended."""


class Runtime:
    """One model and its cache. Cancelling an awaiting task withdraws its request.

    Passes run on the event loop's own thread: a second thread would get a second OpenMP team on the same cores.
    """

    def __init__(
        self,
        executor: Executor,
        cache: TreeCache,
        batch_tokens: int = 384,
        offloader: Offloader | None = None,
        fill_rows: int = 0,
    ) -> None:
        require_positive("model", batch_tokens=batch_tokens)
        self.executor, self.cache, self.batch_tokens, self.offloader = executor, cache, batch_tokens, offloader
        # With a quantum, trees take turns of that many tokens, so that a huge one cannot starve the rest. Without one,
        # each keeps its priority until it ends, which minimizes recomputation.
        self.quantum: int | None = None
        self.pacer: Pacer | None = None
        self.fill_rows = fill_rows  # a pass with fewer rows than this has idle rows
        self.fillers: dict[
            Callable[[int], int], None
        ] = {}  # each takes a number of idle rows, and returns how many requests it started
        self.elastic = False  # whether the pool may be resized
        self.state_cache = StateCache(cache)
        self.drafter: Drafter | None = None  # needs each token on the host before the next pass
        self.sampled = self.evictions = 0
        self.failure: BaseException | None = None  # the error of the last tick that failed
        self._requests: dict[Branch, Request] = {}
        self._ending: list[Request] = []  # requests that ended in this tick
        self._exports: deque[tuple[list[Request], Callable[[], Sequence[ForwardOutput] | None]]] = deque()
        self._woke = False  # whether this tick has finished a request
        self._pause = 0.0  # seconds, before the next tick
        self._driver: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return not (self._requests or self.cache.used_pages)

    async def prefill(self, branch: Branch, usage: TreeUsage, observe: int = 1) -> ForwardOutput:
        """Computes the branch's pending tokens, and pools features over the last `observe` of them."""
        if not 0 < observe <= branch.pending:
            raise ValueError(f"Cannot observe {observe} tokens of a branch with {branch.pending} pending.")
        self.cache.admit(branch.size)
        output = await self._run(Request(branch, usage, branch.size - observe, asyncio.Future()))
        if self.offloader:
            self.offloader.offer(branch)
        return output

    async def decode(self, branch: Branch, usage: TreeUsage, state: State, checker: StopChecker) -> ForwardOutput:
        """Samples onto the branch, from the `state` of its last token, until `checker` stops it."""
        return await self._run(Request(branch, usage, branch.size, asyncio.Future(), checker, state, True))

    def schedule_like(self, other: "Runtime") -> None:
        """Takes turns as another runtime of this process does."""
        self.quantum, self.pacer = other.quantum, other.pacer

    def clear(self) -> None:
        """Clears this process's caches, so that later work gains nothing from earlier work."""
        self.cache.clear()
        if self.offloader:
            self.offloader.backend.clear()

    async def _run(self, request: Request) -> ForwardOutput:
        if request.branch in self._requests:
            raise ValueError("The branch already has a request. Fork it first.")
        self._requests[request.branch] = request
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await request.done
        finally:
            del self._requests[request.branch]

    async def _drive(self) -> None:
        while self._requests:
            passed = self._woke = False
            try:
                with _collector_paused():
                    passed = self._tick()
            except BaseException as error:
                self.cache.clear()  # reserved pages never got their KV
                self.failure, self._ending = error, []
                with suppress(RuntimeError):  # the device may be lost
                    self.executor.recover()
                if isinstance(error, KeyboardInterrupt | SystemExit):  # the only two that asyncio lets out of its loop
                    raise
                for request in self._requests.values():
                    self._fail(request, error)
                self._exports.clear()
            for _ in range(_TURNS_TO_SETTLE if self._woke else 1):
                await asyncio.sleep(0)
            if self._pause:
                await asyncio.sleep(self._pause)
                self._pause = 0.0
            if self.offloader:
                if not passed and any(request.fetch for request in self._requests.values()):
                    await asyncio.sleep(_IDLE_SECONDS)
                self.offloader.drop_unwanted(self._requests.values())
            if self.fillers and self._fill():
                await asyncio.sleep(0)
        self._exports.clear()

    def _fill(self) -> bool:
        """Offers the idle rows to the oldest searches first. Returns whether any was taken."""
        offered = idle = self.fill_rows - len(self._requests)
        for filler in self.fillers:
            if idle <= 0:
                break
            idle -= filler(idle)
        return idle < offered

    def _tick(self) -> bool:
        """Samples a token for each request that is ready, and runs a forward pass. Returns whether a pass ran.

        Where the host and the device overlap, the pass is queued before its tokens are read. The host then checks
        them and plans the next tick while the device works.
        """
        requests = [
            request
            for request in self._requests.values()
            if not (request.branch.pruned or request.ended or request.done.done())
        ]
        if len(requests) < len(self._requests):
            for request in [request for request in self._requests.values() if request.branch.pruned]:
                self._fail(request, PrunedError())
        drawing, drawn = self._draw(requests)
        if overlaps := self.executor.overlaps and not self.drafter:
            self._append_unread(drawing)
        else:
            self._accept(drawing, *drawn())
        pending = [request for request in requests if not (request.ready or request.ended)]
        rows = self.batch_tokens
        admitted, rows = self.pacer.admit(self.cache, pending, rows) if self.pacer else (pending, rows)
        batch = schedule(self.cache, admitted, rows, self._evict, self.offloader)
        drafts = self.drafter.draft(batch, self.batch_tokens) if self.drafter else {}
        states = self.executor.forward([*(chunk for _, chunk in batch), *chain(*drafts.values())]) if batch else ()
        if overlaps:
            self._accept(drawing, *drawn())
        self._absorb(batch, states[: len(batch)], drafts)
        if drafts:
            self._verify(requests, drafts, iter(states[len(batch) :]))
        self._deliver()
        if self.pacer and any(chunk.end - chunk.start > 1 and chunk.branch.pending for _, chunk in batch):
            self._pause = min(_LONGEST_PAUSE, _PAUSE_SHARE * self.pacer.ran_long_pass())
        elif not batch and len(admitted) < len(pending):
            self._pause = _IDLE_SECONDS
        return bool(batch)

    def _evict(self, branch: Branch) -> None:
        self.evictions += 1
        if self.offloader:
            self.offloader.keep(branch)
        if request := self._requests.get(branch):
            request.looked = False
        self.cache.evict(branch)

    def _draw(self, requests: Sequence[Request]) -> tuple[list[Request], Callable[[], Drawn]]:
        drawing, states, keys, samplings = [], [], [], []
        for request in requests:
            if request.ready and (checker := request.checker):
                if request.usage.known is not None:
                    request.known = self.state_cache.look_up(request, request.branch.size)
                drawing.append(request)
                states.append(request.state)
                keys.append(checker.next_key())
                samplings.append(checker.next_sampling() if checker.steering else checker.sampling)
        self.sampled += len(drawing)
        return drawing, self.executor.sample(states, keys, samplings) if drawing else lambda: ((), ())

    def _append_unread(self, drawing: Sequence[Request]) -> None:
        """Appends placeholder tokens, shared by duplicates. A request waits if the state cache may hold its token."""
        firsts: dict[tuple[int, TreeUsage], int] = {}
        references = self.cache.pool.references
        for place, request in enumerate(drawing):
            if not request.known:
                branch, request.ready = request.branch, False
                alone = branch.length and references[branch.table[-1]] == 1
                branch.own.append(~(place if alone else firsts.setdefault((id(request.state), request.usage), place)))
                branch.size += 1

    def _accept(self, drawing: Sequence[Request], tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        cache, going_on, ending = self.cache, NextAction.CONTINUE, NextAction.END
        page_size, longest = cache.page_size, cache.pool.size * cache.page_size
        for request, token, logprob in zip(drawing, tokens, logprobs, strict=True):
            branch = request.branch
            checker = request.checker
            assert checker is not None
            if checker.steering:
                token, logprob = checker.steer(token, logprob)
            if logprob == logprob:  # not NaN
                action = checker.accept(token, logprob)
            else:
                action = ending
                self._fail(request, InputError(_NAN))
            if request.ready:
                if self.drafter:
                    self.drafter.learn(request, branch.size, token)
                branch.push(token)
                request.ready = False
            else:
                branch.own[-1] = fed = tokens[~branch.own[-1]]
                if not branch.length % page_size:
                    cache.publish_last(branch)
                if fed != token or action is ending:
                    self._take_back(request, branch.size - 1)
                    branch.push(token)
            if action is not going_on:
                request.checker = None
                if action is ending:
                    self._end(request)
                    continue
            if branch.size > longest:
                cache.admit(branch.size)
            if request.known and self.state_cache.resume(request):
                self._caught_up(request)

    def _verify(
        self, requests: Sequence[Request], drafts: Mapping[Request, Sequence[ScheduledChunk]], after: Iterator[State]
    ) -> None:
        """Samples at every draft position, and for all other requests too, so the head's weights are read once."""
        paths = {request: [request.state, *islice(after, len(chunks))] for request, chunks in drafts.items()}
        paths |= {request: [request.state] for request in requests if request.ready and request.checker}
        draws = [
            (state, request.checker.next_key(ahead), request.checker.next_sampling())
            for request, states in paths.items()
            for ahead, state in enumerate(states)
            if request.checker
        ]
        drawn = zip(*self.executor.sample(*zip(*draws, strict=True))(), strict=True)
        for request, states in paths.items():
            self._keep_drafts(request, states, list(islice(drawn, len(states))))

    def _keep_drafts(self, request: Request, states: Sequence[State], drawn: Sequence[tuple[int, float]]) -> None:
        """Accepts draft tokens up to the first mismatch, and then the token that was sampled in its place."""
        branch, checker, size = request.branch, request.checker, request.branch.size + 1 - len(states)
        assert checker is not None
        assert self.drafter is not None
        guesses = branch.between(size, branch.size)
        for kept, (token, logprob) in enumerate(drawn):
            self.sampled += 1
            if checker.steering:
                token, logprob = checker.steer(token, logprob)
            request.state, request.ready = states[kept], False
            if request.usage.known is not None:
                request.known = self.state_cache.look_up(request, size + kept)
            if kept == len(guesses) or token != guesses[kept] or logprob != logprob:
                self._take_back(request, size + kept)
                request.ready = True
                self._accept([request], [token], [logprob])
                return
            self.drafter.learn(request, size + kept, token)
            if (action := checker.accept(token, logprob)) is NextAction.END:
                self._take_back(request, size + kept)
                branch.push(token)
                break
            if request.known is not None:
                self.state_cache.add(request, token, *self.executor.keep([states[kept + 1]]))
            if action is NextAction.PAUSE:
                self._take_back(request, size + kept + 1)
                request.state = states[kept + 1]
                break
        self._end(request)

    def _take_back(self, request: Request, length: int) -> None:
        """Rolls back tokens that were fed speculatively and then rejected."""
        wasted = max(0, request.branch.reached - length)
        if request.follows:
            request.usage.cached -= wasted
        else:
            request.usage.computed -= wasted
            request.usage.discarded += wasted
        request.observe_from = min(request.observe_from, length)
        self.cache.truncate(request.branch, length)

    def _absorb(
        self, batch: Sequence[tuple[Duplicates, ScheduledChunk]], states: Sequence[State], drafted: Container[Request]
    ) -> None:
        new: list[Request] = []  # requests whose last state goes into the state cache
        for (duplicates, chunk), state in zip(batch, states, strict=True):
            for request in duplicates:
                if request in drafted:
                    request.state = state
                    if request.known is not None:
                        self.state_cache.add(request, chunk.tokens[-1], *self.executor.keep([state]))
                elif chunk.observed and request.branch.length == chunk.end:  # false if its token was rolled back
                    request.state = state
                    if chunk.end == request.branch.size:
                        self._caught_up(request)
                        if request.known is not None:
                            new.append(request)
            if self.quantum:
                duplicates[0].usage.rotate_priority(self.quantum)
        if new:
            self.state_cache.remember(new, self.executor.keep)

    def _caught_up(self, request: Request) -> None:
        if request.checker is None:
            self._end(request)
        else:
            request.ready = True

    def _end(self, request: Request) -> None:
        request.ended = True
        self._ending.append(request)

    def _deliver(self) -> None:
        """Exports the outputs of the requests that have just ended, and delivers those that have arrived."""
        if ending := self._ending:
            arrival = self.executor.export(
                [request.state for request in ending], [request.usage.taps for request in ending]
            )
            self._exports.append((ending, arrival))
            self._ending = []
        while self._exports and (outputs := self._exports[0][1]()) is not None:
            for request, output in zip(self._exports.popleft()[0], outputs, strict=True):
                if not request.done.done():
                    request.done.set_result(output)
                    self._woke = True

    def _fail(self, request: Request, error: BaseException) -> None:
        if not request.done.done():
            request.done.set_exception(error)
            self._woke = True


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses the garbage collector: a tick's short-lived objects would otherwise trigger full collections."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
