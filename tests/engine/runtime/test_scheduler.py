"""The cache and the scheduler under any order of forks, appends, prunes, evictions, fetches and cancellations."""

import asyncio
import sys
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from branchwise.engine import BestOfN, Greedy, Strategy
from branchwise.engine.errors import PrunedError
from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.offload import Offloader
from branchwise.engine.runtime.requests import NextAction, Sampling, StopChecker, TreeUsage
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.runtime.speculation import Drafter
from support.fakes import CheckingExecutor, SlowTier, scripted_engine

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=7)  # so few kinds that prefixes often agree
ANY = st.integers(0, 1000)


@dataclass
class Countdown(StopChecker):
    left: int
    sampling: Sampling = field(default_factory=Sampling)

    def next_key(self, ahead=0):
        return self.left - ahead

    def accept(self, token, logprob):
        self.left -= 1
        return NextAction.CONTINUE if self.left else NextAction.PAUSE


def fake_runtime(pages, page_size=4, rows=64, tier=None, drafts=0, fair=False):
    executor, cache = (
        CheckingExecutor(page_size, lambda state, key: (sum(state) + key) % 2),
        TreeCache(pages, page_size),
    )
    offloader = tier and Offloader(cache, SlowTier(executor), shared=tier == "bus")
    return Runtime(executor, cache, rows, offloader=offloader, drafter=drafts and Drafter(cache, drafts), fair=fair)


class Machine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(3, 8),
        page_size=st.sampled_from([4, 3, 1]),
        rows=st.sampled_from([64, 5, 1]),
        fair=st.booleans(),
        tier=st.sampled_from([None, "host", "bus"]),
        overlaps=st.booleans(),
        drafts=st.sampled_from([0, 3]),
        remembers=st.booleans(),
    )
    def start(self, pages, page_size, rows, fair, tier, overlaps, drafts, remembers):
        self.runtime, self.room = fake_runtime(pages, page_size, rows, tier, drafts, fair), pages * page_size
        self.runtime.executor.overlaps, self.remembers = overlaps, remembers
        self.tier = self.runtime.offloader.backend if tier else SlowTier(self.runtime.executor)
        self.cache, self.loop = self.runtime.cache, asyncio.new_event_loop()
        self.branches, self.requests, self.states, self.accounts = [], {}, {}, {}
        self.add([0, 1])
        self.settle()

    @rule(tokens=TOKENS)
    def add(self, tokens):
        branch, usage = self.cache.add(tokens[: self.room]), TreeUsage()
        if self.remembers:
            self.runtime.state_cache.remember(usage)
        self.submit(branch, usage, self.runtime.prefill)

    @rule(seed=ANY)
    def fork_many(self, seed):
        """Children of several parents, which compete for pages in one pass."""
        rng = Random(seed)
        for _ in range(8):
            self.fork_and_append(rng.randrange(1000), rng.choices([0, 1], k=rng.randint(1, 2)), rng.random() < 0.5, 1)
        self.settle()

    @rule(pick=ANY, tokens=TOKENS, sampled=st.booleans(), children=st.integers(1, 3))
    def fork_and_append(self, pick, tokens, sampled, children):
        parents = [branch for branch in self.states if not branch.pruned and len(branch.tokens) < self.room]
        if not parents:
            return
        parent = parents[pick % len(parents)]
        tokens, state = tokens[: self.room - len(parent.tokens)], self.states[parent]
        for _ in range(children):
            child, usage = self.cache.fork(parent), self.accounts[parent]
            if sampled:
                self.submit(child, usage, self.runtime.decode, state, Countdown(len(tokens)))
            else:
                self.cache.append(child, tokens)
                self.submit(child, usage, self.runtime.prefill)

    @precondition(lambda self: self.branches)
    @rule(pick=ANY, action=st.sampled_from(["prune", "evict", "evict"]))
    def free(self, pick, action):
        getattr(self.cache, action)(self.branches[pick % len(self.branches)])

    @precondition(lambda self: self.requests)
    @rule(pick=ANY)
    def cancel(self, pick):
        list(self.requests.values())[pick % len(self.requests)].cancel()

    @precondition(lambda self: self.tier.fetches)
    @rule(pick=ANY, most=st.sampled_from([None, None, 0, 1]))
    def arrive(self, pick, most):
        self.tier.arrive(list(self.tier.fetches)[pick % len(self.tier.fetches)], most)

    @rule()
    def settle(self):
        for _ in range(4):
            self.run(5)
            for number in list(self.tier.fetches):
                self.tier.arrive(number)

    @rule(turns=st.integers(1, 20))
    def run(self, turns):
        for _ in range(turns):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        for branch in [branch for branch, request in self.requests.items() if request.done()]:
            request = self.requests.pop(branch)
            if not (request.cancelled() or (branch.pruned and isinstance(request.exception(), PrunedError))):
                self.states[branch] = request.result().state
                assert self.states[branch] == tuple(branch.tokens)

    @invariant()
    def pages_hold_the_right_kv_and_are_all_accounted_for(self):
        for branch in self.branches:
            assert self.runtime.executor.read(branch.pages, branch.length) == tuple(branch.tokens[: branch.length])
        held = Counter(page for branch in self.branches for page in branch.pages)
        assert self.cache.pool.references.tolist() == [held[page] for page in range(self.cache.pool.size)]
        assert self.cache.used_pages == len(held)

    @invariant()
    def only_the_paths_that_hold_pages_count_as_unshared(self):
        ends = {branch for branch in self.branches if branch.pages}
        for branch in list(ends):
            while branch := branch.parent:
                ends.discard(branch)
        assert self.cache.unshared_pages == sum(len(branch.pages) for branch in ends)

    def submit(self, branch, usage, method, *arguments):
        self.branches.append(branch)
        self.accounts[branch] = usage
        self.requests[branch] = self.loop.create_task(method(branch, usage, *arguments))

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        for _ in range(len(self.requests) * self.room):
            if self.requests:
                self.settle()
        assert not self.requests, "stalled"
        self.run(20)
        for branch in self.branches:
            self.cache.prune(branch)
        assert self.cache.used_pages == 0
        assert not self.runtime.executor.staged
        self.loop.close()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=200, stateful_step_count=40)


@pytest.fixture(autouse=True)
def turns_in_place_of_time(monkeypatch):
    monkeypatch.setattr("branchwise.engine.runtime.runtime._IDLE_SECONDS", 0)
    monkeypatch.setattr("branchwise.engine.runtime.scheduler._TURN_TOKENS", 6)


def test_other_jobs_run_while_one_waits_for_its_pages_and_it_then_computes_only_what_is_new():
    runtime = fake_runtime(8, tier="host")
    cache, tier, usage = runtime.cache, runtime.offloader.backend, TreeUsage()

    async def backtrack():
        await runtime.prefill(parent := cache.add(range(10)), usage)
        await runtime.prefill(cache.add([7] * 32), TreeUsage())  # takes the whole pool
        cache.append(child := cache.fork(parent), [10])
        waiting = asyncio.create_task(runtime.prefill(child, usage))
        await runtime.prefill(cache.add([8] * 6), TreeUsage())
        assert not waiting.done()
        tier.arrive(*tier.fetches)
        return (await waiting).state

    assert asyncio.run(backtrack()) == tuple(range(11))
    assert (usage.computed, usage.recomputed, runtime.offloader.restored) == (11, 0, 10)


def test_prompts_that_arrive_together_fetch_what_they_share_once():
    runtime = fake_runtime(64, tier="bus")
    cache, tier, accounts = runtime.cache, runtime.offloader.backend, [TreeUsage() for _ in range(4)]

    async def fetching(*reads):
        together, asked = asyncio.gather(*reads), []
        while not together.done():
            await asyncio.sleep(0)
            for number, (keys, _) in list(tier.fetches.items()):
                asked.append(len(keys))
                tier.arrive(number)
        return asked

    asyncio.run(fetching(runtime.prefill(cache.add(range(17)), TreeUsage())))
    cache.clear()
    reads = [runtime.prefill(cache.add([*range(16), *[n] * 5]), usage) for n, usage in enumerate(accounts)]
    assert asyncio.run(fetching(*reads)) == [5, 1, 1, 1]
    assert [(usage.cached, usage.computed) for usage in accounts] == [(16, 5)] * 4


def test_a_failed_pass_fails_its_jobs_and_leaves_no_page_that_was_never_computed():
    runtime = fake_runtime(8)
    forward, runtime.executor.forward = runtime.executor.forward, lambda plan: 1 / 0
    with pytest.raises(ZeroDivisionError):
        asyncio.run(runtime.prefill(runtime.cache.add(range(10)), TreeUsage()))
    runtime.executor.forward = forward
    assert asyncio.run(runtime.prefill(runtime.cache.add(range(10)), TreeUsage())).state == tuple(range(10))


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("rows", [64, 1])
def test_siblings_share_a_row_for_as_long_as_they_draw_the_same_tokens(rows, overlaps):
    scripts = [[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 1]]
    runtime, usage = Runtime(CheckingExecutor(4, lambda state, key: key), TreeCache(16, 4), rows), TreeUsage()
    runtime.executor.overlaps = overlaps

    class Script(Countdown):
        def next_key(self, ahead=0):
            return self.tokens[-self.left]

    async def write(root, state, tokens):
        (checker := Script(len(tokens))).tokens = tokens
        return (await runtime.decode(runtime.cache.fork(root), usage, state, checker)).state

    async def grow():
        state = (await runtime.prefill(root := runtime.cache.add([5]), usage)).state
        return await asyncio.gather(*(write(root, state, tokens) for tokens in scripts))

    assert asyncio.run(grow()) == [(5, *tokens) for tokens in scripts]
    distinct = len({tuple(tokens[:end]) for tokens in scripts for end in range(7)})
    assert (usage.computed, sum(runtime.executor.batches), usage.cached) == (distinct, distinct, 25 - distinct)


def test_a_parked_tree_adds_no_work_to_an_active_one():
    async def lines_run(parked):
        runtime, usage, lines = fake_runtime(4000), TreeUsage(), 0
        await runtime.prefill(idle := runtime.cache.add([9] * 6), usage)
        for number in range(parked):
            runtime.cache.append(child := runtime.cache.fork(idle), [number] * 3)
            await runtime.prefill(child, usage)
        state = (await runtime.prefill(root := runtime.cache.add([1] * 6), usage)).state

        def count(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            return count if "engine" in frame.f_globals["__name__"].split(".") else None

        before = sys.gettrace()
        sys.settrace(count)
        await runtime.decode(runtime.cache.fork(root), usage, state, Countdown(30))
        sys.settrace(before)
        return lines

    assert 0 < asyncio.run(lines_run(parked=1000)) <= asyncio.run(lines_run(parked=0)) * 1.01


@pytest.mark.parametrize(("pages", "rows"), [(16, 64), (4096, 2)], ids=["short of pages", "short of rows"])
def test_in_turns_a_huge_search_does_not_starve_a_small_one_and_no_tree_changes(pages, rows, monkeypatch):
    monkeypatch.setattr("branchwise.engine.runtime.scheduler._TURN_TOKENS", 64)
    solutions = [f"{first} and {second}, it says.\nSo {first}" for first in range(10) for second in range(10)]

    async def race(fair):
        engine = scripted_engine(solutions, pages, batch_tokens=rows, fair=fair, max_tokens=32)
        huge = asyncio.create_task(engine.search("Huge?", Strategy(BestOfN(), budget=8000)))
        await asyncio.sleep(0)
        small = await engine.search("Small, but with a long text?", Strategy(Greedy()))
        return engine.generator.runtime.sampled, small.tree, (await huge).tree

    (waited, *trees), (waited_in_turns, *trees_in_turns) = asyncio.run(race(False)), asyncio.run(race(True))
    assert waited_in_turns < 2000 < 6000 < waited
    assert trees_in_turns == trees
