import asyncio
from types import SimpleNamespace

import pytest

from branchwise.engine import Greedy, Strategy
from branchwise.engine.runtime.pacing import Pacer
from support.fakes import scripted_engine


@pytest.mark.parametrize("paced", [False, True])
def test_a_short_search_beside_a_long_prefill_pays_for_few_of_its_passes(paced):
    """Time is counted in rows, with eight more for each pass."""
    engine = scripted_engine(["a" * 20], batch_tokens=64, max_step_tokens=32)
    runtime, now = engine.generator.runtime, 0

    def forward(chunks, forward=runtime.executor.forward):
        nonlocal now
        now += 8 + sum(len(chunk.tokens) for chunk in chunks)
        return forward(chunks)

    async def short():
        started = now
        await engine.search("?", Strategy(Greedy()))
        return now - started

    async def beside():
        long = asyncio.create_task(engine.search("x" * 1800, Strategy(Greedy())))
        while not now:  # noqa: ASYNC110
            await asyncio.sleep(0)
        taken, runtime.pacer = await short(), None  # this clock stands still while the runtime waits
        return taken, await long

    runtime.executor.forward, runtime.quantum, runtime.pacer = forward, 64, Pacer(lambda: now) if paced else None
    alone, now = asyncio.run(short()), 0
    taken, result = asyncio.run(beside())
    assert (taken <= 3 * alone + 72, result.finished) == (paced, True)


@pytest.mark.parametrize(("length", "largest"), [(300, 16), (1800, 64)])
def test_passes_are_small_for_a_while_after_a_short_request_even_at_the_end_of_the_prompt(length, largest):
    engine = scripted_engine(["a"], batch_tokens=64)
    runtime, sizes = engine.generator.runtime, []

    def forward(chunks, forward=runtime.executor.forward):
        sizes.append(sum(len(chunk.tokens) for chunk in chunks))
        return forward(chunks)

    runtime.pacer = Pacer(lambda: 0)
    asyncio.run(engine.search("?", Strategy(Greedy())))
    runtime.executor.forward = forward
    asyncio.run(engine.search("x" * length, Strategy(Greedy())))
    assert (max(sizes[:32]), max(sizes)) == (16, largest)


def request(pending):
    return SimpleNamespace(branch=SimpleNamespace(pending=pending), paced=False)


def cache(has_room=True):
    return SimpleNamespace(fits=lambda branch, tokens: has_room)


def test_a_long_prefill_rests_while_a_short_search_may_come_back_and_then_runs_freely():
    now, long, short = 0, request(1000), request(1)
    pacer = Pacer(lambda: now)
    assert pacer.admit(cache(), [long, short], 64) == ([long, short], 16 + 1)
    now = 10
    assert pacer.ran_long_pass() == 10
    now = 19  # the short search is at its verifier
    assert pacer.admit(cache(), [long], 64)[0] == []
    now = 20
    assert pacer.admit(cache(), [long], 64) == ([long], 16)
    now = 30
    pacer.ran_long_pass()
    assert pacer.admit(cache(), [long], 64) == ([long], 16)
    assert pacer.admit(cache(), [long, short], 64) == ([short], 64)


def test_a_long_prefill_that_lacks_pages_keeps_its_claim_during_a_rest():
    now, requests = 0, [request(1000), request(1)]
    pacer = Pacer(lambda: now)
    pacer.admit(cache(), requests, 64)
    now = 10
    pacer.ran_long_pass()
    assert pacer.admit(cache(has_room=False), requests, 64) == (requests, 64)
