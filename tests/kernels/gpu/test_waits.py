"""Whole searches on the meta device, whose tensors have no values: any read that is not faked here raises."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from branchwise.engine import MCTS, Adaptive, Beam, BestOfN, Engine, KVConfig, ModelConfig, Sampling, Strategy
from branchwise.engine.runtime.download import Download
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.head import Head, Linear
from branchwise.kernels.gpu.checked import CheckedBackend
from support.models import PROMPT, save_tiny


class Transfers(TorchDispatchMode):
    """Counts operations, and the copies that would block, and makes up what comes back."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        with self:  # inference mode hands over composite operations whole
            if (result := operation.decompose(*arguments, **options)) is not NotImplemented:
                return result
        devices = {each.device.type for each in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(each)}
        self.counts["operations"] += not operation.is_view
        if len(devices | {options[name].type for name in ["device"] if options.get(name) and devices}) > 1:
            self.counts["waits"] += not options.get("non_blocking")
            if operation is torch.ops.aten._to_copy.default and (source := arguments[0]).is_meta:
                return -torch.rand(source.shape) if source.is_floating_point() else torch.randint(90, source.shape)
        return operation(*arguments, **options)


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Runs searches together, and returns each tick's counts."""
    meta, counts = torch.device("meta"), Counter()
    monkeypatch.setattr(ModelConfig, "placement", lambda self: (meta, torch.bfloat16))
    monkeypatch.setattr(CheckedBackend, "_choose", lambda self, name, kernel, *_: kernel)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: counts.update(["launches"]))
    monkeypatch.setattr(Download, "wait", lambda self, wait=Download.wait: counts.update(["waits"]) or wait(self))

    def search(searches, sampling, budget, remember=False, kv_dtype="auto", **family):
        folder = save_tiny(tmp_path, head_dim=64, **family)
        engine = Engine.load(
            ModelConfig(folder, batch_tokens=2048, speculate=False), PROMPT, KVConfig(8192, dtype=kv_dtype)
        )
        runtime, ticks = engine.generator.runtime, []
        card = Card("head", "step", "\n", (), generator_fingerprint=engine.generator.fingerprint, layers=(1,))
        head = Head(card, Linear(np.ones(64, np.float32), 0.0))

        def tick(run=runtime._tick):
            counts.clear()
            sampled, passed = runtime.sampled, run()
            ticks.append(counts + Counter(rows=runtime.sampled - sampled))
            return passed

        def attach(request, attach=runtime.state_cache.attach):
            runtime.state_cache.remember(request.usage)
            attach(request)

        async def together():
            strategies = [Strategy(search, head, budget, sampling=sampling) for search in searches]
            await asyncio.gather(*(engine.search(f"{index}?", each) for index, each in enumerate(strategies)))

        runtime._tick = tick
        if remember:
            runtime.state_cache.attach = attach
        torch.manual_seed(0)
        with Transfers(counts):
            asyncio.run(together())
        return ticks

    return search


@pytest.mark.parametrize(
    ("searches", "sampling", "least_rows"),
    [
        ([BestOfN(1)], Sampling(), 1),
        ([BestOfN(256)] * 2, Sampling(top_k=None, top_p=0.9), 512),
        ([Beam(), MCTS(), Adaptive()], Sampling(), 12),
    ],
    ids=["1 row", "512 rows", "trees"],
)
def test_a_tick_waits_for_the_device_once(search, searches, sampling, least_rows):
    ticks = search(searches, sampling, 12 * least_rows + 20)
    assert max(tick["rows"] for tick in ticks) >= least_rows
    assert [tick["waits"] for tick in ticks] == [int(tick["rows"] > 0) for tick in ticks]
    assert 0 < max(tick["launches"] for tick in ticks) <= 24  # of two layers and the sampler


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])  # one has fused layers, and one transformers' own
def test_experts_windows_sinks_and_an_fp8_cache_add_no_wait(search, family):
    ticks = search([BestOfN(2)], Sampling(), 10, kv_dtype="fp8", architecture=family, num_local_experts=4)
    assert [tick["waits"] for tick in ticks] == [int(tick["rows"] > 0) for tick in ticks]


@pytest.mark.parametrize("remember", [False, True], ids=["plain", "keeping every state"])
def test_launches_and_copies_are_the_same_at_8_and_512_rows(search, remember):
    """The operations are all of torch's but views, so they include each copy, on the device or to and from it."""
    few, many = (search([BestOfN(rows // 2)] * 2, Sampling(), 10 * rows, remember) for rows in (8, 512))
    assert [max(tick["rows"] for tick in ticks) for ticks in (few, many)] == [8, 512]
    (launches, operations), most = (
        [max(tick[kind] for tick in ticks) for kind in ("launches", "operations")] for ticks in (few, many)
    )
    print(f"8 rows: {launches} launches and {operations} operations. 512 rows: {most}")
    assert most[0] == launches
    assert most[1] <= operations if remember else most[1] == operations  # which states are cached differs by chance
