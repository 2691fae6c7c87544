"""Continuous batching: callers await requests, and one loop advances all of them together.

A token can be *fed early*, which means computed before the host knows that it was sampled. A placeholder stands for a
token that the device has not yet handed over, and a draft is a guess at a later one. `_commit` confirms either kind, or
rolls it back.
"""

import asyncio
import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from typing import NamedTuple

from branchwise.engine.errors import InputError, PrunedError
from branchwise.engine.kv import Branch, TreeCache
from branchwise.engine.runtime.offload import Offloader
from branchwise.engine.runtime.requests import (
    Drawn,
    Executor,
    ForwardOutput,
    NextAction,
    Plan,
    Request,
    State,
    StopChecker,
    Taps,
    TreeUsage,
)
from branchwise.engine.runtime.scheduler import Scheduler
from branchwise.engine.runtime.speculation import Drafter
from branchwise.engine.runtime.state_cache import StateCache

# A finished request takes several turns of the event loop to wake its search and come back as new requests, and so does
# a message that arrived during a long pass. Waiting for those keeps batches full. No result depends on it.
_TURNS_TO_SETTLE = 12
_IDLE_SECONDS = 0.0005  # between ticks in which every request waits for its offloaded pages
_NAN = "The model's logits are NaN. Check its weights, or set model.dtype=float32."
_CONTINUE, _END = NextAction.CONTINUE, NextAction.END  # an enum's attribute is slow to read


class _Draws(NamedTuple):
    """Tokens that are being sampled. A request with drafts has several, side by side."""

    requests: list[Request]
    states: list[State]  # that each is sampled from
    has_drafts: bool
    read: Callable[[], Drawn]  # waits for the device


class Runtime:
    """One model and its cache. Cancelling an awaiting task withdraws its request.

    Passes run on the event loop's own thread: a second thread would get a second OpenMP team on the same cores.
    `fair` is the scheduler's.
    """

    def __init__(
        self,
        executor: Executor,
        cache: TreeCache,
        batch_tokens: int = 384,
        *,
        offloader: Offloader | None = None,
        drafter: Drafter | None = None,
        fair: bool = False,
    ) -> None:
        self.executor, self.cache, self.batch_tokens = executor, cache, batch_tokens
        self.offloader, self.drafter = offloader, drafter
        self.scheduler = Scheduler(cache, batch_tokens, offloader, fair)
        self.state_cache = StateCache(cache, executor.keep)
        self.sampled = 0  # tokens
        self.failure: BaseException | None = None  # the error of the last tick that failed
        self._requests: dict[Branch, Request] = {}
        self._exports: deque[tuple[list[Request], Callable[[], Sequence[ForwardOutput] | None]]] = deque()
        self._woke = False  # whether this tick has woken a caller
        self._driver: asyncio.Task[None] | None = None
        self._thread = 0  # the driver's

    @property
    def idle(self) -> bool:
        return not (self._requests or self.cache.used_pages)

    @property
    def runs_on_another_thread(self) -> bool:
        return not self.idle and self._thread != threading.get_ident()

    async def prefill(self, branch: Branch, usage: TreeUsage, observe: int = 1, taps: Taps = ()) -> ForwardOutput:
        """Computes the branch's pending tokens, and pools the `taps` over the last `observe` of them."""
        if not 0 < observe <= branch.pending:
            raise ValueError(f"Cannot observe {observe} tokens of a branch with {branch.pending} pending.")
        self.cache.admit(branch.size)
        output = await self._submit(Request(branch, usage, self.scheduler.turn(usage), taps, branch.size - observe))
        if self.offloader:
            self.offloader.offer(branch)
        return output

    async def decode(
        self, branch: Branch, usage: TreeUsage, state: State, checker: StopChecker, taps: Taps = ()
    ) -> ForwardOutput:
        """Samples onto the branch, from the `state` of its last token, until `checker` stops it."""
        request = Request(branch, usage, self.scheduler.turn(usage), taps, branch.size, checker, state)
        self.state_cache.attach(request)
        return await self._submit(request)

    def clear(self) -> None:
        """Clears this process's caches, so that later work gains nothing from earlier work."""
        self.cache.clear()
        if self.offloader:
            self.offloader.backend.clear()

    async def _submit(self, request: Request) -> ForwardOutput:
        if request.branch in self._requests:
            raise ValueError("The branch already has a request. Fork it first.")
        self._requests[request.branch] = request
        if self._driver is None or self._driver.done():
            self._driver, self._thread = asyncio.create_task(self._drive()), threading.get_ident()
        try:
            return await request.done
        finally:
            self._requests.pop(request.branch, None)
            self._roll_back(request)

    async def _drive(self) -> None:
        """Ticks while there is work, and lets the callers run in between."""
        while self._requests or self._exports:
            self._woke = False
            try:
                with _collector_paused():
                    plan = self._tick()
            except BaseException as error:
                plan = Plan()
                self._abort(error)
            for _ in range(_TURNS_TO_SETTLE if self._woke or plan.has_prefill else 1):
                await asyncio.sleep(0)
            if self.offloader:
                if not plan and any(request.fetch for request in self._requests.values()):
                    await asyncio.sleep(_IDLE_SECONDS)
                self.offloader.drop_unwanted(self._requests.values())

    def _tick(self) -> Plan:
        """Samples a token for each request that is ready, then schedules a pass, runs it and commits the tokens.

        The commit comes first if the host cannot work while the device does. So it does after drafts, since only the
        tokens tell where their branches go on.
        """
        self._drop_abandoned()
        draws = self._sample()
        overlap = self.executor.overlaps and not draws.has_drafts
        if overlap:
            self._feed_placeholders(draws)
        else:
            self._commit(draws)
        plan = self.scheduler.schedule(self._requests)
        if self.drafter:
            self.drafter.draft(plan, self.batch_tokens)
        if plan:
            self._run(plan)
        if overlap:
            self._commit(draws)
        self._deliver()
        return plan

    def _drop_abandoned(self) -> None:
        for request in [each for each in self._requests.values() if each.branch.pruned or each.done.done()]:
            self._fail(request, PrunedError())
            del self._requests[request.branch]

    def _sample(self) -> _Draws:
        """Queues the sampling of each request's next token, and of one in the place of each of its drafts, if any."""
        requests, samplings, has_drafts = [], [], False
        states: list[State] = []
        keys: list[int] = []
        for request in self._requests.values():
            if (checker := request.checker) and request.observed == request.branch.size:
                sampling = checker.next_sampling() if checker.steering else checker.sampling
                if drafts := len(request.unconfirmed):
                    requests += [request] * drafts
                    states += request.unconfirmed
                    keys += map(checker.next_key, range(drafts))
                    samplings += [sampling] * drafts
                    has_drafts = True
                requests.append(request)
                states.append(request.state)
                keys.append(checker.next_key(drafts))
                samplings.append(sampling)
        read = self.executor.sample(states, keys, samplings) if requests else lambda: ((), (), ())
        return _Draws(requests, states, has_drafts, read)

    def _feed_placeholders(self, draws: _Draws) -> None:
        """Feeds each token early. Siblings with one state bet on the same token, so that they go on sharing a row."""
        firsts: dict[tuple[int, TreeUsage], int] = {}
        references = self.cache.pool.references
        for index, request in enumerate(draws.requests):
            if request.cached_state and request.cached_state.successors:
                continue  # the state cache may have its token, which then needs no row
            branch, state = request.branch, request.state
            alone = branch.length and references[branch.table[-1]] == 1
            branch.own.append(~(index if alone else firsts.setdefault((id(state), request.usage), index)))
            branch.size += 1
            request.unconfirmed = (state,)

    def _run(self, plan: Plan) -> None:
        """Queues the pass, and gives each request the state after its last row."""
        states = self.executor.forward(plan)
        scheduled = len(plan) - plan.drafts
        for request, state in zip(plan.requests[:scheduled], states, strict=False):
            request.state = state
        for request, state in zip(plan.requests[scheduled:], states[scheduled:], strict=True):
            request.unconfirmed += (request.state,)
            request.state = state
        for duplicate, first in plan.duplicates:
            duplicate.state = first.state

    def _commit(self, draws: _Draws) -> None:
        """Gives each sampled token to its request. It confirms the token that was fed early there, or replaces it."""
        tokens, logprobs, likeliest = draws.read()
        for request, alternatives in compress(zip(draws.requests, likeliest, strict=False), likeliest):
            assert request.checker is not None
            request.checker.likeliest = alternatives
        drafter, page_size, settled = self.drafter, self.cache.page_size, None
        self.sampled += len(tokens)
        for request, state, token, logprob in zip(draws.requests, draws.states, tokens, logprobs, strict=True):
            if request is settled:  # this one was sampled after a draft that has been rolled back
                self.sampled -= 1
                continue
            branch, checker, early = request.branch, request.checker, len(request.unconfirmed)
            assert checker is not None
            if checker.steering:
                token, logprob = checker.steer(token, logprob)
            if logprob == logprob:  # not NaN
                action = checker.accept(token, logprob)
            else:
                action = _END
                self._fail(request, InputError(_NAN))
            position = branch.size - early
            if drafter:
                drafter.learn(request, position, token)
            if request.cached_state:
                self.state_cache.advance(request, state, token)

            fed = branch.own[-early] if early else None
            if fed is not None and fed < 0:
                fed = branch.own[-early] = tokens[~fed]
            if fed == token and action is not _END:
                request.unconfirmed = request.unconfirmed[1:]
                if not (position + 1) % page_size:
                    self.cache.publish(branch, position + 1)
            else:
                self._roll_back(request)
                branch.push(token)
                settled = request
                if action is _END:  # no pass needs this token
                    request.observed, request.cached_state = branch.size, None
                elif request.cached_state:
                    self.state_cache.resume(request)
            if action is not _CONTINUE:
                self._roll_back(request)  # any drafts past its end
                request.checker, settled = None, request

    def _roll_back(self, request: Request) -> None:
        """Takes back the request's unconfirmed tokens, and counts their rows as discarded."""
        if not request.unconfirmed:
            return
        branch, usage = request.branch, request.usage
        size = branch.size - len(request.unconfirmed)
        wasted = max(0, branch.reached - size)
        if request.shares_rows:
            usage.cached -= wasted
        else:
            usage.computed -= wasted
            usage.discarded += wasted
        self.cache.truncate(branch, size)
        request.state, request.observed, request.unconfirmed = request.unconfirmed[0], size, ()

    def _deliver(self) -> None:
        """Starts to export the outputs of the requests that have ended, and delivers those that have arrived."""
        if ended := [
            each for each in self._requests.values() if not each.checker and each.observed == each.branch.size
        ]:
            arrival = self.executor.export([request.state for request in ended], [request.taps for request in ended])
            self._exports.append((ended, arrival))
            for request in ended:
                self.state_cache.store(request, request.state)
                del self._requests[request.branch]
        while self._exports and (outputs := self._exports[0][1]()) is not None:
            for request, output in zip(self._exports.popleft()[0], outputs, strict=True):
                if not request.done.done():
                    request.done.set_result(output)
                    self._woke = True

    def _abort(self, error: BaseException) -> None:
        """Fails every request with the error of a tick, and leaves the runtime ready for new ones."""
        self.failure = error
        self.cache.clear()  # reserved pages never got their KV
        with suppress(RuntimeError):  # the device may be lost
            self.executor.recover()
        if isinstance(error, KeyboardInterrupt | SystemExit):  # the only two that asyncio lets out of its loop
            raise error
        for requests in (self._requests.values(), *(ended for ended, _ in self._exports)):
            for request in requests:
                self._fail(request, error)
        self._exports.clear()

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
