"""Real ranks against one process."""

import asyncio
import gc
import json
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from branchwise.engine import Beam, BestOfN, Engine, InputError, KVConfig, ModelConfig, Strategy
from branchwise.engine.errors import WorkerError
from branchwise.engine.kv.offload.transfers import Load
from branchwise.engine.runtime.batch import Batch
from branchwise.engine.runtime.tensor_parallel.wire import decode
from branchwise.engine.runtime.tensor_parallel.wire import encode as to_wire
from branchwise.engine.search.runtime_policy import handle_of
from branchwise.engine.verifiers.head import Tap, encode
from support.models import PROMPT, SMOL, save_tiny, tiny_engine

QUESTION = "Ann has 3 pears and buys 4 more. How many pears has she?"


async def grow(engine):
    """Each open node's tokens, logits and pooled features."""
    async with engine.tree(QUESTION, Strategy(BestOfN(), Tap((1, 2)), 10_000)) as tree:
        await asyncio.gather(*(tree.expand(node, 2) for node in await tree.expand(tree.root, 3)))
        nodes = [node for node in tree.root.walk() if node.parent and not node.terminal]
        logits = engine.generator.runtime.executor.logits([handle_of(node).state for node in nodes])
        return [node.tokens for node in nodes], logits, np.stack([encode(node) for node in nodes])


def assert_alike(sharded, whole, tolerance):
    (tokens, logits, features), expected = asyncio.run(grow(sharded)), asyncio.run(grow(whole))
    assert tokens == expected[0]
    assert len(tokens) > 3
    torch.testing.assert_close(logits, expected[1], atol=tolerance, rtol=0)
    np.testing.assert_allclose(features, expected[2], atol=tolerance, rtol=1e-4)
    ours, theirs = (engine.solve(QUESTION, Strategy(Beam(), budget=200, seed=3)) for engine in (sharded, whole))
    assert [(step.path, step.text, step.pruned) for step in ours.tree] == [
        (step.path, step.text, step.pruned) for step in theirs.tree
    ]
    # How much is drafted depends on the acceptance rate in an engine's earlier searches.
    assert replace(ours.usage, discarded_tokens=0) == replace(theirs.usage, discarded_tokens=0)


def test_a_plan_survives_the_wire():
    arrays = [[5, 6], [0, 0], [15, 16]], [1], [2], [[0], [1], [9]]
    batch = Batch(
        *(np.array(each, np.int32) for each in arrays), (2, 7), [(1, 3)], [Load(4, 1, [3]), Load(5, 0, [8, 2])]
    )
    np.testing.assert_equal(vars(decode(json.loads(json.dumps(to_wire(batch))))), vars(batch))


@pytest.mark.parametrize(("ranks", "message"), [(3, "more than the model's 2 KV heads"), (0, "must be above 0")])
def test_a_number_of_ranks_that_cannot_work_is_refused_before_any_starts(tiny, ranks, message):
    with pytest.raises(InputError, match=message):
        Engine.load(ModelConfig(tiny, devices="cpu"), PROMPT, tensor_parallel=ranks)


@pytest.mark.process
def test_ranks_equal_one_process_with_biases_and_eviction_and_a_killed_one_fails_the_search_at_once(tmp_path):
    shape = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    shape |= {"architecture": "smollm3", "no_rope_layers": [0, 1]}
    folder = save_tiny(tmp_path, attention_bias=True, mlp_bias=True, **shape)
    prompt = replace(PROMPT, max_steps=4)
    engine = Engine.load(ModelConfig(folder, devices="cpu"), prompt, KVConfig(8), tensor_parallel=2)
    assert_alike(engine, tiny_engine(folder, 8, prompt), 1e-4)
    executor = engine.generator.runtime.executor
    assert 0 < executor.reduce_seconds < executor.seconds

    async def kill_midway():
        searches = [asyncio.create_task(engine.search(q, Strategy(BestOfN(), budget=10**6))) for q in "ab"]
        await asyncio.sleep(0.2)
        executor.ranks[1].kill()
        return await asyncio.gather(*searches, return_exceptions=True)

    start = time.monotonic()
    errors = asyncio.run(kill_midway())
    assert time.monotonic() - start < 10
    assert [str(error).partition(".")[0] for error in errors] == ["Rank 1 ended with status -9"] * 2
    assert None not in [rank.poll() for rank in executor.ranks]
    with pytest.raises(WorkerError, match="Rank 1"):
        engine.solve("?", Strategy(BestOfN()))


@pytest.mark.process
@pytest.mark.model
def test_two_ranks_each_hold_their_part_of_a_real_model_and_give_its_logits_and_search(smol):
    engine = Engine.load(ModelConfig(SMOL, devices="cpu"), smol.prompt, KVConfig(256), tensor_parallel=2)
    executor, whole = engine.generator.runtime.executor, smol.generator.runtime.executor
    smol.generator.runtime.cache.clear()
    assert_alike(engine, smol, 1e-3)
    first, second = executor.shards
    assert engine.generator.kv_heads == (2, 1)
    assert first["page_bytes"] == 2 * second["page_bytes"] == whole.store.page_bytes * 2 // 3
    assert first["projection_bytes"] + second["projection_bytes"] == whole.decoder.projection_bytes
    ranks = executor.ranks
    del engine, executor
    gc.collect()
    assert None not in [rank.poll() for rank in ranks]


@pytest.mark.process
def test_a_rank_that_falls_back_to_the_reference_says_so(tiny, monkeypatch):
    monkeypatch.setattr("branchwise.engine.ipc.child.log", log := Mock())
    Engine.load(ModelConfig(tiny, dtype="bfloat16", devices="cpu"), PROMPT, KVConfig(8), tensor_parallel=2)
    said = {call.args[1] for call in log.warning.call_args_list if "slower PyTorch code" in call.args[2]}
    assert said == {"rank 0", "rank 1"}
