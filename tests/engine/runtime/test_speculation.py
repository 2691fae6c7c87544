import numpy as np
import pytest

from branchwise.engine import MCTS, Adaptive, Beam, BestOfN, Engine, Greedy, InputError, ModelConfig, Sampling, Strategy
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear
from support.fakes import scripted_engine
from support.models import SMOL, tiny_engine

SOLUTIONS = [
    f"{first} pears and {second} pears.\n{first} pears in all.\nSo {first}" for first in "12" for second in "345"
]


def shape(result):
    return [(step.path, step.text, step.stop, step.pruned) for step in result.tree]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("pages", [4096, 20])
@pytest.mark.parametrize(
    "search", [Greedy(), BestOfN(3), Beam(1, 2), MCTS(parallel=1), Adaptive()], ids=lambda search: type(search).__name__
)
def test_drafts_save_passes_and_change_neither_the_tree_nor_its_cost(search, pages, overlaps):
    engines = [scripted_engine(SOLUTIONS, pages, drafts=drafts, max_tokens=44) for drafts in (0, 4)]
    plain, drafting = (engine.generator.runtime for engine in engines)
    plain.executor.overlaps = drafting.executor.overlaps = overlaps
    expected, found = (engine.solve("1 pears in all?", Strategy(search, budget=250)) for engine in engines)
    assert found.tree == expected.tree
    assert found.usage.generated_tokens == expected.usage.generated_tokens
    assert pages == 20 or found.usage.flops == expected.usage.flops
    assert found.usage.discarded_tokens > 0
    assert len(drafting.executor.batches) < len(plain.executor.batches)
    assert drafting.idle


def test_drafts_follow_a_token_that_the_host_has_not_read():
    engine = scripted_engine(["one two " * 8], drafts=4, max_step_tokens=96)
    executor, passes = engine.generator.runtime.executor, []
    executor.overlaps = True
    executor.forward = lambda plan, forward=executor.forward: passes.append(plan.tokens) or forward(plan)
    assert engine.solve("?", Strategy(Greedy())).response.split() == ["one", "two"] * 8
    assert any(tokens[0] < 0 and len(tokens) > 1 for tokens in passes)
    assert len(passes) < 64 / 2


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_head_scores_drafted_tokens_as_any_others_and_every_row_is_accounted_for(tiny, quantize):
    results, executors = [], []
    for speculate in (False, True):
        engine = tiny_engine(tiny, speculate=speculate, quantize=quantize)
        card = Card("head", "step", "\n", (), generator_fingerprint=engine.generator.fingerprint, layers=(1, 2))
        head = Head(card, Linear(np.random.default_rng(0).standard_normal(128, np.float32) / 8, 0.0))
        results.append(engine.solve("Why?", Strategy(Adaptive(margin=9), head, 300, sampling=Sampling(top_k=2))))
        executors.append(engine.generator.runtime.executor)
    expected, found = results
    assert shape(found) == shape(expected)
    assert [step.score for step in found.tree] == pytest.approx([step.score for step in expected.tree], abs=1e-5)
    assert executors[1].rows - found.usage.discarded_tokens == executors[0].rows
    assert executors[1].passes < executors[0].passes


def test_it_backs_off_where_drafts_fail(tiny):
    engine = tiny_engine(tiny, speculate=True)
    strategy = Strategy(Adaptive(margin=9), budget=600, sampling=Sampling(100, None))
    first, later = (engine.solve(question, strategy).usage.discarded_tokens for question in ("Why?", "How?"))
    assert later < 15 < first


def test_a_negative_count_is_refused():
    with pytest.raises(InputError, match=r"model\.speculate must be 0 or more"):
        ModelConfig(SMOL, speculate=-1)


@pytest.mark.model
def test_a_real_model_writes_the_same_solution_in_far_fewer_passes(smol):
    question, passes, results = "Ann has 3 bags of 4 pears and eats 5. How many pears are left?", [], []
    for engine in (Engine.load(ModelConfig(SMOL, speculate=False)), smol):
        before = (executor := engine.generator.runtime.executor).passes
        results.append(engine.solve(question, Strategy(Greedy())))
        passes.append(executor.passes - before)
    assert results[0].tree == results[1].tree
    assert passes[1] < 0.8 * passes[0]
