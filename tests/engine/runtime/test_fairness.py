import asyncio

import pytest

from branchwise.engine import Greedy, Strategy
from support.fakes import scripted_engine


def pass_sizes(engine):
    executor, sizes = engine.generator.runtime.executor, []

    def forward(plan, forward=executor.forward):
        sizes.append(len(plan.tokens))
        return forward(plan)

    executor.forward = forward
    return sizes


@pytest.mark.parametrize("fair", [False, True])
def test_a_short_search_beside_a_long_prefill_pays_for_few_of_its_rows(fair):
    """Time is counted in rows, with eight more for each pass."""
    engine = scripted_engine(["a" * 20], batch_tokens=96, fair=fair, max_step_tokens=32)
    sizes = pass_sizes(engine)

    async def short():
        first = len(sizes)
        await engine.search("?", Strategy(Greedy()))
        return sum(8 + size for size in sizes[first:])

    async def beside():
        long = asyncio.create_task(engine.search("x" * 1800, Strategy(Greedy())))
        while not sizes:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return await short(), await long

    alone = asyncio.run(short())
    sizes.clear()
    taken, result = asyncio.run(beside())
    assert (taken <= 2 * alone, result.finished) == (fair, True)


@pytest.mark.parametrize(("length", "largest"), [(90, 91), (300, 24)])
def test_only_a_prefill_longer_than_a_pass_is_cut_small_and_then_to_its_end(length, largest):
    sizes = pass_sizes(engine := scripted_engine(["a"], batch_tokens=96, fair=True))
    engine.solve("x" * length, Strategy(Greedy()))
    assert max(sizes) == largest


def test_passes_stay_small_for_a_while_after_a_short_search_since_it_may_come_back():
    engine = scripted_engine(["a"], batch_tokens=96, fair=True)
    engine.solve("?", Strategy(Greedy()))
    sizes = pass_sizes(engine)
    engine.solve("x" * 300, Strategy(Greedy()))
    assert (max(sizes[:24]), max(sizes)) == (2, 24)
