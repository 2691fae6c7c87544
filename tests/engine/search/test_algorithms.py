import asyncio
import cProfile
import pstats
from itertools import product
from math import e

import pytest
from hypothesis import given
from hypothesis import strategies as st

from branchwise.engine import (
    DVTS,
    MCTS,
    Adaptive,
    Beam,
    BestFirst,
    BestOfN,
    EarlyStop,
    Greedy,
    InputError,
    ParticleFilter,
    Rebase,
    Stop,
)
from branchwise.engine.benchmark.workloads.bookkeeping import per_node
from branchwise.engine.concurrency import run_sync
from branchwise.engine.search import run
from support.arithmetic import math_strategy
from support.fakes import Rule, scripted_engine

GUIDED = [Beam(), MCTS(), DVTS(), Rebase(), ParticleFilter(), BestFirst()]
SEARCHES = [Greedy(), BestOfN(), EarlyStop(), Adaptive(), Adaptive(margin=2, wave=3), *GUIDED]
RAGGED = ["so 1", "a\nso 2", "a\nb\nso 3", "c\nd\ne\nf\ng\nso 4", "h" * 200]
# One way in 32 is right, and the verifier knows each step of it.
MAZE = ["\n".join([*turns, "so 7" if set(turns) == {"r"} else "so 0"]) for turns in product("lr", repeat=5)]
GUIDE = Rule(lambda node: 0.05 if "l" in node.response else 0.9)


@given(st.sampled_from(SEARCHES), st.integers(1, 300), st.integers(0, 9))
def test_the_budget_holds_and_reported_tokens_equal_sampled_ones(search, budget, seed):
    engine = scripted_engine(RAGGED)
    result = run_sync(run.search(tree := engine.tree("?", math_strategy(search, budget=budget, seed=seed))))
    runtime = engine.generator.runtime
    assert result.usage.generated_tokens == sum(step.tokens for step in result.tree)
    assert result.usage.generated_tokens + tree.budget.discarded == runtime.executor.sampled
    assert 0 < result.usage.generated_tokens <= budget
    assert runtime.cache.used_pages == 0


@given(st.sampled_from(SEARCHES), st.integers(1, 300), st.integers(1, 5))
def test_timing_does_not_decide_who_gets_the_last_tokens(search, budget, rows):
    strategy = math_strategy(search, budget=budget)
    slow = scripted_engine(RAGGED, pages=25, batch_tokens=rows)
    assert slow.solve("?", strategy).tree == scripted_engine(RAGGED).solve("?", strategy).tree


@given(st.sampled_from(SEARCHES), st.integers(8, 16), st.integers(0, 99))
def test_trees_that_compete_for_a_small_pool_are_those_of_an_ample_one(search, pages, seed):
    solutions = ["\n".join([*steps, "so 7"]) for steps in product(["a", "bb", "ccc"], repeat=3)]
    strategy = math_strategy(search, budget=100, seed=seed)

    async def trees(pages):
        engine = scripted_engine(solutions, pages, max_tokens=24, max_step_tokens=6)
        return [result.tree for result in await asyncio.gather(*(engine.search("?" * n, strategy) for n in (1, 2, 3)))]

    assert asyncio.run(trees(pages)) == asyncio.run(trees(4096))


def test_best_of_n_fills_the_budget_and_fewer_are_a_prefix_of_more():
    engine = scripted_engine(RAGGED)
    assert engine.solve("?", math_strategy(BestOfN(), budget=500)).usage.generated_tokens == 500
    few, many = (engine.solve("?", math_strategy(BestOfN(n), budget=9999)).tree for n in (4, 16))
    assert few == tuple(step for step in many if step.path[0] < 4)


@pytest.mark.parametrize("search", GUIDED, ids=repr)
def test_guided_search_finds_what_sampling_misses(search):
    def solved(search):
        engine = scripted_engine(MAZE, max_step_tokens=5, max_tokens=16)
        return sum(engine.solve("?", math_strategy(search, GUIDE, 110, seed=seed)).answer == "7" for seed in range(30))

    assert solved(search) >= solved(BestOfN()) + 5


def test_mcts_expands_the_best_child_first():
    expanded = {}
    watcher = Rule(lambda node: expanded.setdefault(node.parent.response) or GUIDE.rule(node))
    scripted_engine(MAZE, max_step_tokens=5).solve("?", math_strategy(MCTS(children=8, parallel=1), watcher))
    assert list(expanded)[:4] == ["", "r", "r\nr", "r\nr\nr"]


@pytest.mark.parametrize("search", GUIDED, ids=repr)
@pytest.mark.parametrize("steps", [3, 4])
def test_a_guided_search_keeps_enough_back_to_finish_a_long_solution(search, steps):
    engine = scripted_engine(
        [f"{letter * 39}\n" * steps + "so 1" for letter in "abcd"], max_step_tokens=64, max_tokens=192
    )
    assert engine.solve("?", math_strategy(search, budget=384)).answer == "1"


def grown(search, seed=0):
    """The nodes below each first step, where those that start with `a` score 0.9 and the others 0.5."""
    engine = scripted_engine([f"{a}{b}\n{c}\n{d}\nso 1" for a, b, c, d in product("ab", *["0123456789"] * 3)])
    tree = engine.solve(
        "?", math_strategy(search, Rule(lambda n: 0.9 if n.response[0] == "a" else 0.5), 9999, seed=seed)
    ).tree
    return [(top.text[0], sum(s.path[:-1] == top.path for s in tree)) for top in tree if len(top.path) == 1]


def test_each_subtree_of_dvts_follows_its_own_best_step_however_weak():
    tops = grown(DVTS(width=16, children=2, restart=False))
    subtrees = list(zip(tops[::2], tops[1::2], strict=True))
    followed = [[letter for letter, children in subtree if children] for subtree in subtrees]
    assert followed == [[min(subtree)[0]] for subtree in subtrees]
    assert ["b"] in followed


def test_rebase_gives_each_path_its_share_of_a_softmax_rounded_up_or_down():
    tops = grown(Rebase(width=40, temperature=0.1, restart=False))
    weights = [e**4 if letter == "a" else 1 for letter, _ in tops]
    assert sum(count for _, count in tops) == 40
    assert [count for _, count in tops] == pytest.approx([40 * weight / sum(weights) for weight in weights], abs=0.99)
    assert max(count for _, count in tops) > 1


def test_particles_are_drawn_by_a_softmax_of_the_scores():
    tops = grown(ParticleFilter(width=300, temperature=0.4, restart=False))
    strong, weak = ([count for letter, count in tops if letter == wanted] for wanted in "ab")
    assert sum(strong) + sum(weak) == 300
    assert sum(strong) / 300 == pytest.approx(e * len(strong) / (e * len(strong) + len(weak)), abs=0.07)


def test_rebase_keeps_every_path_whose_weight_is_nearly_the_best():
    tops = grown(Rebase(width=8, temperature=10, restart=False))
    assert ({letter for letter, _ in tops}, [count for _, count in tops]) == ({"a", "b"}, [1] * 8)


def test_a_beam_holds_pages_only_for_its_open_paths():
    engine, held = scripted_engine(MAZE, max_step_tokens=5), []
    cache = engine.generator.runtime.cache
    watcher = Rule(lambda node: held.append(len(cache.resident)) or 0.5)
    engine.solve("?", math_strategy(Beam(width=2, children=2, restart=False), watcher, 999))
    assert max(held) == 1 + 2 + 4  # the root, the beam and its children


def test_best_first_goes_back_when_the_best_step_leads_nowhere():
    scores = {"a": 0.9, "b": 0.6, "a\nx": 0.1, "b\ny": 0.8}
    expanded = {}
    watcher = Rule(lambda node: expanded.setdefault(node.parent.response) or scores.get(node.response, 0.9))
    engine = scripted_engine(["a\nx\nso 1", "b\ny\nso 2"], max_step_tokens=5, max_tokens=12)
    assert engine.solve("?", math_strategy(BestFirst(children=8), watcher, 200)).answer == "2"
    assert list(expanded)[:4] == ["", "a", "b", "b\ny"]


def test_sampling_stops_once_the_vote_is_settled_and_not_before():
    agreed = scripted_engine(["so 1"]).solve("?", math_strategy(EarlyStop(), None, 500))
    assert agreed.solutions == 4  # 1 - 1/2^5 is the first over 0.95
    split = scripted_engine([f"so {n}" for n in range(10)]).solve("?", math_strategy(EarlyStop(), None, 100))
    assert split.usage.generated_tokens == 100


@pytest.mark.parametrize("name", ["best_of_n", "beam", "mcts"])
def test_the_calls_for_each_node_do_not_grow_with_the_tree(name):
    def calls(nodes):
        with cProfile.Profile() as profile:
            size, _ = per_node(scripted_engine(["so 1"]), name, nodes)
        return pstats.Stats(profile).total_calls / size

    assert calls(5000) < 1.25 * calls(500)


def test_mcts_ends_when_every_child_is_terminal():
    result = scripted_engine(["so 1", "so 2"]).solve("?", math_strategy(MCTS(children=3), budget=100_000))
    assert (result.solutions, result.usage.generated_tokens) == (3, 15)


def test_only_finished_solutions_vote_each_once():
    async def one_level(tree):
        await tree.expand(tree.root, 4)

    for seed in range(8):
        result = scripted_engine(["so 1", "9\nso 9", "9\nso 9"]).solve("?", math_strategy(one_level, None, seed=seed))
        finished = sum(step.stop.finished for step in result.tree)
        assert (result.solutions, result.answer) == (finished, "1" if finished else None)


@pytest.mark.parametrize("search", SEARCHES, ids=repr)
def test_an_answer_at_the_depth_limit_is_returned_and_a_later_one_is_unfinished(search):
    reached, missed = (scripted_engine(["a\nb\nso 3"], max_steps=n).solve("?", math_strategy(search)) for n in (3, 2))
    assert (reached.answer, reached.finished) == ("3", True)
    assert (missed.answer, missed.finished, missed.response, missed.stop) == (None, False, "a\nb", Stop.DEPTH_LIMIT)


def test_a_finished_long_path_beats_an_unfinished_short_one_under_product_scoring():
    async def both(tree):
        await tree.expand(tree.root, 1)
        await tree.rollout(tree.root)

    result = scripted_engine(["1\n2\n3\n4\nso 5"]).solve("?", math_strategy(both, Rule(lambda node: 0.5, "product")))
    assert (result.answer, result.score) == ("5", 0.5**5)


def test_a_step_is_scored_while_its_siblings_decode():
    engine, sampled_when_scored = scripted_engine(["a\nso 1", "b" * 20 + "\nso 1"]), []
    executor = engine.generator.runtime.executor

    async def one_level(tree):
        await tree.expand(tree.root, 6)

    engine.solve("?", math_strategy(one_level, Rule(lambda node: sampled_when_scored.append(executor.sampled) or 0.5)))
    assert sampled_when_scored[0] < executor.sampled / 2


def test_problems_share_batches_and_a_cancelled_one_frees_its_pages():
    engine, strategy = scripted_engine(["x" * 90]), math_strategy(Greedy())

    async def scenario():
        doomed, other = (asyncio.create_task(engine.search(question, strategy)) for question in "?!")
        for _ in range(40):
            await asyncio.sleep(0)
        doomed.cancel()
        return await other

    assert asyncio.run(scenario()).response == "x" * 90
    runtime = engine.generator.runtime
    assert (max(runtime.executor.batches), runtime.cache.used_pages) == (2, 0)
    assert runtime.executor.sampled < 120


def test_a_guided_search_without_a_verifier_is_refused():
    with pytest.raises(InputError, match="verifier=confidence"):
        math_strategy(Beam(), None)
