"""Real ranks against one process."""

import asyncio
import gc
import json
import signal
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
from branchwise.engine.runtime.ranks.layout import Layout
from branchwise.engine.runtime.ranks.micro_batches import split
from branchwise.engine.runtime.ranks.wire import decode
from branchwise.engine.runtime.ranks.wire import encode as to_wire
from branchwise.engine.runtime.requests import AdjustedSampling, Sampling
from branchwise.engine.search.runtime_policy import handle_of
from branchwise.engine.search.steps import Prefilled
from branchwise.engine.verifiers.head import Tap, encode
from support.models import PROMPT, SMOL, save_tiny, tiny_engine

QUESTION = "Ann has 3 pears and buys 4 more. How many pears has she?"


async def grow(engine, taps):
    """Each open node's tokens, logits and pooled features."""
    async with engine.tree(QUESTION, Strategy(BestOfN(), Tap(taps), 10_000)) as tree:
        await asyncio.gather(*(tree.expand(node, 4) for node in await tree.expand(tree.root, 3)))
        nodes = [node for node in tree.root.walk() if node.parent and not node.terminal]
        logits = engine.generator.runtime.executor.logits([handle_of(node).state for node in nodes])
        return [node.tokens for node in nodes], logits, np.stack([encode(node) for node in nodes])


def assert_alike(sharded, whole, tolerance, taps=(1, 2), same_cost=True):
    (tokens, logits, features), expected = asyncio.run(grow(sharded, taps)), asyncio.run(grow(whole, taps))
    assert tokens == expected[0]
    assert len(tokens) > 3
    torch.testing.assert_close(logits, expected[1], atol=tolerance, rtol=0)
    np.testing.assert_allclose(features, expected[2], atol=tolerance, rtol=1e-4)
    ours, theirs = (engine.solve(QUESTION, Strategy(Beam(), budget=200, seed=3)) for engine in (sharded, whole))
    assert [(step.path, step.text, step.pruned) for step in ours.tree] == [
        (step.path, step.text, step.pruned) for step in theirs.tree
    ]
    # How much is drafted depends on the acceptance rate in an engine's earlier searches.
    assert not same_cost or replace(ours.usage, discarded_tokens=0) == replace(theirs.usage, discarded_tokens=0)


def test_a_plan_survives_the_wire():
    arrays = [[5, 6], [0, 0], [15, 16]], [1], [2], [[0], [1], [9]]
    batch = Batch(
        *(np.array(each, np.int32) for each in arrays), (2, 7), [(1, 3)], [Load(4, 1, [3]), Load(5, 0, [8, 2])]
    )
    np.testing.assert_equal(vars(decode(json.loads(json.dumps(to_wire(batch))))), vars(batch))


def test_a_sampling_survives_the_wire_as_the_kind_that_a_rank_knows():
    arrays = {"seen": np.array([3, 9]), "offsets": np.array([0.5, 1], np.float32)}
    adjusted = AdjustedSampling(1.0, None, 0.9, allowed=b"\0\1", scale=1.2, top=3, **arrays)
    found, plain = decode(json.loads(json.dumps(to_wire([adjusted, Prefilled(0.5, text="The")]))))
    np.testing.assert_equal(vars(found), vars(adjusted))
    assert plain == Sampling(0.5)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ((3, 1), "tensor_parallel=3 is more than the model's 2 KV heads"),
        ((1, 3), "pipeline_parallel=3 is more than the model's 2 layers"),
        ((0, 1), "tensor_parallel must be above 0"),
        ((1, 0), "pipeline_parallel must be above 0"),
    ],
)
def test_a_number_of_ranks_that_cannot_work_is_refused_before_any_starts(tiny, layout, message):
    with pytest.raises(InputError, match=message):
        Engine.load(ModelConfig(tiny, devices="cpu"), PROMPT, None, *layout)


@pytest.mark.parametrize("head_share", [0, 0.02, 0.2, 0.9])
def test_every_layer_is_in_one_stage_and_no_stage_is_empty_or_much_above_even(head_share):
    for layers in range(1, 81):
        for stages in range(1, layers + 1):
            ranges = Layout(1, stages).layer_ranges(layers, head_share)
            assert [layer for each in ranges for layer in each] == list(range(layers))
            assert all(0 < len(each) < 1.12 * layers / stages + 1 for each in ranges)


def batch_of(chunks):
    """Each chunk is its tokens and its first position, and has a seat of its own."""
    rows = [(token, seat, start + n) for seat, (tokens, start) in enumerate(chunks) for n, token in enumerate(tokens)]
    sizes = np.array([len(tokens) for tokens, _ in chunks], np.int32)
    return Batch(
        np.array(rows, np.int32).T, sizes.cumsum() - 1, sizes, np.ones((3, 1), np.int32), (), [(1, 2)], []
    ), sizes


@pytest.mark.parametrize(("first_wave", "first_part"), [(16, 16), (13, 13), (20, 16), (3, 16)])
def test_a_micro_batch_waits_for_later_tokens_only_if_it_would_be_much_too_small(first_wave, first_part):
    waves = np.random.default_rng(0).permutation(np.arange(32) >= first_wave).astype(np.int32)
    (first, ours), (_, later) = split(*batch_of([([~draw], 9) for draw in range(32)]), waves, 2)
    assert (len(first), waves[first].sum()) == (first_part, max(0, first_part - first_wave))
    assert (ours.copies, ours.changes.size, later.copies, later.changes.size) == ([(1, 2)], 3, [], 0)


def test_a_chunk_runs_no_later_than_those_that_may_read_its_pages():
    batch, sizes = batch_of([([~0], 32), ([7] * 16, 16), ([5] * 16, 0)])
    parts = split(batch, sizes, np.zeros(1, np.int32), 2)
    assert [(chunks.tolist(), part.rows[0].tolist(), part.last_rows.tolist()) for chunks, part in parts] == [
        ([2], [5] * 16, [15]),
        ([0, 1], [~0, *[7] * 16], [0, 16]),
    ]


@pytest.mark.process
def test_two_stages_of_two_ranks_equal_one_process_with_offloading_and_a_hung_rank_fails_the_search(tmp_path, bus):
    folder = save_tiny(tmp_path / "model", architecture="gemma2", sliding_window=24)
    model, prompt = ModelConfig(folder, devices="cpu"), replace(PROMPT, max_steps=4)
    engine, whole = (
        Engine.load(model, prompt, KVConfig(8, host_gb=1, bus=bus.url), 2, 2),
        tiny_engine(folder, 512, prompt),
    )
    runtime = engine.generator.runtime
    assert_alike(engine, whole, 1e-4, same_cost=False)
    assert runtime.offloader.restored > 0

    runtime.clear()
    parts = {":".join(key.decode().split(":")[5:7]) for key in bus.client.scan_iter()}
    assert parts == {"0/2:0-1", "1/2:0-1", "0/2:1-2", "1/2:1-2"}
    restored = runtime.offloader.restored
    engine.solve(QUESTION, Strategy(BestOfN(1), budget=8))
    assert runtime.offloader.restored > restored

    runtime.executor.ranks[1].send_signal(signal.SIGSTOP)
    runtime.executor._group._children[1]._channel._patience = 1
    with pytest.raises(WorkerError, match="Rank 1 ended with status -9"):
        engine.solve("?", Strategy(BestOfN()))
    assert None not in [rank.poll() for rank in runtime.executor.ranks]


@pytest.mark.process
@pytest.mark.model
def test_two_stages_each_hold_half_of_a_real_model_and_grow_its_tree_in_micro_batches(smol):
    engine = Engine.load(ModelConfig(SMOL, devices="cpu"), smol.prompt, KVConfig(256), pipeline_parallel=2)
    executor, whole = engine.generator.runtime.executor, smol.generator.runtime.executor
    smol.generator.runtime.cache.clear()
    assert_alike(engine, smol, 1e-3, taps=(10, 17, 18, 30))
    assert executor._last_pass > executor.passes
    for name, total in ("projection_bytes", whole.decoder.projection_bytes), ("page_bytes", whole.store.page_bytes):
        assert [30 * stage[name] for stage in executor.shards] == [17 * total, 13 * total]
    executor.close()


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
def test_two_ranks_each_hold_their_part_of_a_real_model_and_give_its_logits_and_search(smol_fp32):
    engine = Engine.load(
        ModelConfig(SMOL, devices="cpu", dtype="float32"), smol_fp32.prompt, KVConfig(256), tensor_parallel=2
    )
    executor, whole = engine.generator.runtime.executor, smol_fp32.generator.runtime.executor
    smol_fp32.generator.runtime.cache.clear()
    assert_alike(engine, smol_fp32, 1e-3)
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
    engine = Engine.load(ModelConfig(tiny, dtype="bfloat16", devices="cpu"), PROMPT, KVConfig(8), tensor_parallel=2)
    said = {call.args[1] for call in log.warning.call_args_list if "slower PyTorch code" in call.args[2]}
    assert said == {"rank 0", "rank 1"}
    with pytest.raises(TypeError, match="not JSON serializable"):  # a call that fails with no death must not hang
        engine.generator.runtime.executor.resize(np.int64(8))
