"""What keeps a GPU fed changes no result: tokens read a tick late, drafts, and tables that persist."""

import asyncio
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from branchwise.engine import MCTS, Adaptive, Beam, BestOfN, InputError, Sampling, Strategy
from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.batch import BatchBuilder
from branchwise.engine.runtime.requests import Plan
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear
from support.models import save_tiny, tiny_engine, tiny_model, tiny_tokenizer


def solve(folder, search, overlaps, speculate):
    engine = tiny_engine(folder, speculate=speculate)
    executor, generator = engine.generator.runtime.executor, engine.generator
    executor.overlaps = overlaps
    card = Card("head", "step", "\n", (), generator_fingerprint=generator.fingerprint, layers=(1, 2))
    head = Head(card, Linear(np.random.default_rng(0).standard_normal(128, np.float32) / 8, 0.0))
    result = engine.solve("What is 2 + 3?", Strategy(search, head, budget=300, sampling=Sampling(top_k=3)))
    assert generator.runtime.idle
    return result, executor


@pytest.mark.parametrize("search", [BestOfN(), Beam(), MCTS(), Adaptive()], ids=lambda search: type(search).__name__)
@pytest.mark.parametrize(("overlaps", "speculate"), [(True, False), (False, True), (True, True)])
def test_the_tree_and_its_cost_are_the_same_and_every_row_is_accounted_for(tiny, search, overlaps, speculate):
    (expected, plain), (found, executor) = solve(tiny, search, False, False), solve(tiny, search, overlaps, speculate)
    for ours, theirs in zip(found.tree, expected.tree, strict=True):
        assert replace(ours, score=None) == replace(theirs, score=None)
        assert ours.score == pytest.approx(theirs.score, abs=1e-5)
    usage = found.usage
    assert usage.generated_tokens == expected.usage.generated_tokens
    assert usage.flops == pytest.approx(expected.usage.flops, rel=0.05)
    useful = usage.flops * (plain.rows - expected.usage.discarded_tokens) // expected.usage.flops
    assert useful + usage.discarded_tokens + usage.recomputed_tokens == executor.rows


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_that_overflows_fails_alone_and_does_not_spoil_the_pool(tmp_path, dtype, overlaps):
    model = tiny_model()
    model.model.embed_tokens.weight.data[tiny_tokenizer().encode("~")] = torch.inf
    engine = tiny_engine(save_tiny(tmp_path, model), pages=12, dtype=dtype)
    engine.generator.runtime.executor.overlaps = overlaps
    strategy = Strategy(BestOfN(2), budget=12)
    expected = engine.solve("Why?", strategy).responses

    async def together():
        searches = engine.search("~" * 100, strategy), engine.search("Why?", strategy)
        return await asyncio.gather(*searches, return_exceptions=True)

    engine.generator.runtime.clear()
    error, beside = asyncio.run(together())
    assert isinstance(error, InputError)
    assert "NaN" in str(error)
    with pytest.raises(InputError, match="NaN"):
        engine.solve("~" * 140, strategy)  # every page now holds NaN
    assert beside.responses == engine.solve("Why?", strategy).responses == expected


def test_the_changes_keep_each_table_right_and_a_long_path_costs_one_a_page():
    rng, cache, builder, tables = Random(0), TreeCache(2**15, 4), BatchBuilder(), np.full((16, 1024), -1)

    def run(branches):
        plan = Plan()
        for branch in branches:
            cache.append(branch, [rng.randrange(100)])
            write = cache.reserve(branch, branch.pending)
            plan.add(SimpleNamespace(branch=branch, taps=()), write.start, branch.size, 1)
        batch = builder.build(plan)
        tables[batch.changes[0], batch.changes[1]] = batch.changes[2]
        for branch, (token, seat, position) in zip(branches, batch.rows.T[batch.last_rows], strict=True):
            assert (token, position) == (branch.tokens[-1], branch.size - 1)
            assert [page for page in tables[seat] if page >= 0] == branch.pages
        return batch.changes.shape[1]

    leaves = [cache.add(range(999))]
    assert run(leaves) == 250
    assert sum(run(leaves) for _ in range(40)) == 10
    for _ in range(150):
        parent = leaves.pop(rng.randrange(len(leaves)))
        leaves += [cache.fork(parent) for _ in range(2 if len(leaves) < 8 else 1)]
        if rng.random() < 0.1:
            cache.evict(rng.choice(leaves))
        run(rng.sample(leaves, rng.randint(1, len(leaves))))
