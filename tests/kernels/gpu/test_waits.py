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
    """Counts the copies that would block, and makes up what comes back."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        with self:  # inference mode hands over composite operations whole
            if (result := operation.decompose(*arguments, **options)) is not NotImplemented:
                return result
        devices = {each.device.type for each in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(each)}
        if len(devices | {options[name].type for name in ["device"] if options.get(name) and devices}) > 1:
            self.counts["waits"] += not options.get("non_blocking")
            if operation is torch.ops.aten._to_copy.default and (source := arguments[0]).is_meta:
                return -torch.rand(source.shape) if source.is_floating_point() else torch.randint(90, source.shape)
        return operation(*arguments, **options)


@pytest.mark.parametrize(
    ("searches", "sampling", "least_rows"),
    [
        ([BestOfN(1)], Sampling(), 1),
        ([BestOfN(256)] * 2, Sampling(top_k=None, top_p=0.9), 512),
        ([Beam(), MCTS(), Adaptive()], Sampling(), 12),
    ],
    ids=["1 row", "512 rows", "trees"],
)
def test_a_tick_waits_for_the_device_once(tmp_path, monkeypatch, searches, sampling, least_rows):
    meta, counts, ticks = torch.device("meta"), Counter(), []
    monkeypatch.setattr(ModelConfig, "placement", lambda self: (meta, torch.bfloat16))
    monkeypatch.setattr(CheckedBackend, "_choose", lambda self, name, kernel, *_: kernel)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: counts.update(["launches"]))
    monkeypatch.setattr(Download, "wait", lambda self, wait=Download.wait: counts.update(["waits"]) or wait(self))
    folder = save_tiny(tmp_path, head_dim=64)
    engine = Engine.load(ModelConfig(folder, batch_tokens=2048, speculate=False), PROMPT, KVConfig(8192))
    runtime = engine.generator.runtime
    card = Card("head", "step", "\n", (), generator_fingerprint=engine.generator.fingerprint, layers=(1,))
    head = Head(card, Linear(np.ones(64, np.float32), 0.0))

    def tick(run=runtime._tick):
        counts.clear()
        sampled, passed = runtime.sampled, run()
        ticks.append((runtime.sampled - sampled, counts["waits"], counts["launches"]))
        return passed

    async def together():
        strategies = [Strategy(search, head, 12 * least_rows + 20, sampling=sampling) for search in searches]
        await asyncio.gather(*(engine.search(f"{index}?", each) for index, each in enumerate(strategies)))

    runtime._tick = tick
    with Transfers(counts):
        asyncio.run(together())
    rows, waits, launches = zip(*ticks, strict=True)
    assert max(rows) >= least_rows
    assert list(waits) == [int(count > 0) for count in rows]
    assert 0 < max(launches) <= 24  # of two layers and the sampler, whatever the rows
