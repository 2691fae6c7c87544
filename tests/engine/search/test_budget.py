"""Optimistic admission fills passes and discards little, and no result shows that it took place."""

import asyncio
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from branchwise.engine import MCTS, Beam, BestOfN, Cue, Engine, Math, Prompt, Strategy
from branchwise.engine.generators.local import LocalGenerator
from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.requests import Executor
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.forecast import History
from branchwise.engine.search.run import conclude
from support.fakes import END, Rule, scripted_engine

SOLUTIONS = ["\n".join([*steps, "so 7"]) for depth in (0, 1, 4) for steps in product(["a", "b" * 13], repeat=depth)]
SMALL = Prompt(max_steps=1000, cue=False)


class Rambler(Executor):
    """Writes `opening` and then paragraphs of random letters, up to one of `lengths`. A state is a position."""

    def __init__(self, lengths, opening):
        self.lengths, self.opening, self.rows = lengths, opening, []

    def forward(self, plan):
        self.rows.append(len(plan))
        return [end - 2 for end in plan.ends]  # the prompt has two tokens

    def sample(self, states, keys, samplings):
        return lambda: ([self.choose(*each) for each in zip(states, keys, strict=True)], [-0.5] * len(keys), ())

    def choose(self, position, key):
        if position < len(self.opening):
            return self.opening[position]
        if position in self.lengths and (key >> 16) % sum(length >= position for length in self.lengths) == 0:
            return END
        return ord("\n") if position % 20 > 17 else ord("a") + key % 26


def rambling_engine(lengths, prompt, opening=b"", pages=4096):
    runtime = Runtime(executor := Rambler(lengths, opening), TreeCache(pages))
    return Engine(
        LocalGenerator(replace(scripted_engine([], context=2**15).generator.model, runtime=runtime)), prompt
    ), executor.rows


def bold_engine(solutions=SOLUTIONS, **options):
    """Its history says that rollouts are tiny, so it admits far more than the budget covers."""
    engine = scripted_engine(solutions, max_step_tokens=10, **options)
    engine.history = History(length=1, rollouts=64, credit=0.5)
    return engine


def without_discarded(result):
    return replace(result, usage=replace(result.usage, discarded_tokens=0))


class Asking(Math):
    def cue(self, response):
        return Cue()


async def one_by_one(tree):
    while tree.remaining:
        await tree.rollout(tree.root)


def test_best_of_eight_thoughts_run_together():
    engine, rows = rambling_engine(range(900, 1100), Prompt.preset("thinking"), b"<think>")
    result = engine.solve("?", Strategy(BestOfN(8), budget=16384, task=Math()))
    assert sum(rows) / len(rows) >= 6
    assert (len(result.responses), result.usage.discarded_tokens) == (8, 0)


@pytest.mark.parametrize(("n", "budget"), [(8, 1536), (16, 1280), (None, 2048), (None, 384)])
def test_room_for_long_solutions_costs_little_when_they_are_short(n, budget):
    def cost(max_tokens):
        """In rows. On a CPU, a pass costs about as much as six of them."""
        engine, rows = rambling_engine(range(30, 90), replace(SMALL, max_tokens=max_tokens))
        for seed in range(3):
            engine.solve("?", Strategy(BestOfN(n), budget=budget, seed=seed, task=Math()))
        return sum(rows) + 6 * len(rows)

    assert cost(6000) <= 1.3 * cost(192)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lengths", [range(100, 200), range(10, 600), [round(8 * 1.2**n) for n in range(28)]])
def test_a_search_that_uses_up_its_budget_discards_a_tenth_of_it_at_most(lengths, seed):
    engine, rows = rambling_engine(lengths, replace(SMALL, max_tokens=6000))
    usage = engine.solve("?", Strategy(BestOfN(), budget=4096, seed=seed, task=Math())).usage
    assert usage.generated_tokens == 4096
    assert 0 < usage.discarded_tokens <= 409
    assert sum(rows) > 1.3 * len(rows)


@pytest.mark.parametrize(("n", "lengths"), [(None, [*range(40, 58, 2), 9999]), (8, range(300, 500))])
def test_a_run_of_misleading_problems_discards_a_tenth_at_most(n, lengths):
    """In the first, one rollout in ten never ends. In the second, eight look like fitting, and three do."""
    engine, _ = rambling_engine(lengths, replace(SMALL, max_tokens=600))
    strategies = [Strategy(BestOfN(n), budget=1200, seed=seed, task=Math()) for seed in range(20)]
    assert sum(engine.solve("?", each).usage.discarded_tokens for each in strategies) <= 0.1 * 20 * 1200


def test_rollouts_do_not_push_each_other_out_of_a_small_pool():
    engine, _ = rambling_engine(range(400, 600), replace(SMALL, max_tokens=1200, max_step_tokens=128), pages=100)
    usage = engine.solve("?", Strategy(BestOfN(8), budget=4400, task=Math())).usage
    assert usage.recomputed_tokens < 0.1 * usage.generated_tokens  # a third, if all eight run


@pytest.mark.parametrize("search", [Beam(), MCTS()], ids=repr)
def test_no_step_is_guessed_for_a_guided_search(search):
    engine, _ = rambling_engine(range(30, 90), SMALL)
    assert engine.solve("?", Strategy(search, budget=2000, task=Math())).usage.discarded_tokens <= 64


@given(st.integers(1, 400), st.integers(0, 99), st.booleans(), st.booleans(), st.sampled_from([30, 500]))
def test_the_tree_and_the_verifiers_view_are_those_of_one_rollout_after_another(budget, seed, cue, overlaps, room):
    def solve(search):
        engine, seen = bold_engine(cue=cue, max_tokens=room), []
        engine.generator.runtime.executor.overlaps = overlaps
        verifier = Rule(lambda node: seen.append((node.path, node.text)) or 1 / len(node.response))
        result = engine.solve("?", Strategy(search, verifier, budget, seed=seed, task=Asking()))
        assert engine.generator.runtime.idle
        return replace(result, usage=result.usage.generated_tokens), sorted(seen)

    assert solve(BestOfN()) == solve(one_by_one)


@pytest.mark.parametrize("budget", range(150, 170))
def test_a_result_does_not_depend_on_earlier_searches_and_every_row_is_accounted_for(budget):
    strategy = Strategy(BestOfN(), budget=budget, task=Math())
    bold, timid = bold_engine(), scripted_engine(SOLUTIONS, max_step_tokens=10)
    timid.history.credit = -1
    found, expected = bold.solve("?", strategy), timid.solve("?", strategy)
    assert without_discarded(found) == without_discarded(expected)
    assert found.usage.discarded_tokens > expected.usage.discarded_tokens
    rows = sum(bold.generator.runtime.executor.batches) + 1  # the prompt's two tokens are one chunk
    assert found.usage.flops // 2000 + found.usage.discarded_tokens == rows


@pytest.mark.parametrize("turns", range(20, 400, 38))
def test_a_halted_search_has_only_steps_of_the_whole_one_and_keeps_to_its_budget(turns):
    engine, strategy = bold_engine(), Strategy(BestOfN(), budget=200, task=Math())

    async def halted():
        async with engine.tree("?", strategy) as tree:
            searching = asyncio.create_task(strategy.search(tree))
            for _ in range(turns):
                await asyncio.sleep(0)
            searching.cancel()
            await tree.halt()
            return await conclude(tree)

    part = asyncio.run(halted())
    assert engine.generator.runtime.idle
    assert set(part.tree) <= set(engine.solve("?", strategy).tree)
    assert sum(step.tokens for step in part.tree) <= part.usage.generated_tokens <= 200


def test_a_rollout_that_is_pruned_while_it_waits_spends_nothing():
    engine = bold_engine(["a\n" + "b\n" * 9 + "so 1"])

    async def search(tree):
        (step,) = await tree.expand(tree.root, 1)
        rollouts = asyncio.gather(tree.rollout(tree.root), tree.rollout(step))
        for _ in range(12):
            await asyncio.sleep(0)
        tree.prune(step)
        assert (await rollouts)[1] is None

    usage = engine.solve("?", Strategy(search, budget=90, task=Math())).usage
    assert (usage.generated_tokens, usage.discarded_tokens > 0) == (2 + 25, True)


def test_an_error_counts_only_in_a_step_that_the_budget_covers():
    def solve(budget):
        engine = bold_engine(["a\n" * 9 + "so 1"])
        tree = engine.tree("?", Strategy(BestOfN(2), budget=budget, task=Math()))
        write, failed = tree.policy.step, []

        async def step(parent, index, *arguments):
            if index == 1:
                failed.append(index)
                raise OSError
            return await write(parent, index, *arguments)

        async def search():
            async with tree:
                await tree.strategy.search(tree)

        tree.policy.step = step
        asyncio.run(search())
        return failed

    assert solve(23)
    with pytest.raises(OSError):  # noqa: PT011
        solve(24)
