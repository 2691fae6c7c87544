import asyncio
from types import SimpleNamespace
from weakref import WeakSet

import pytest
import torch

from branchwise.engine import Beam, Engine, InputError, KVConfig, ModelConfig, Strategy
from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.store import GIB, KVShape
from branchwise.engine.runtime import pools
from branchwise.engine.runtime.requests import PoolMemory
from branchwise.engine.runtime.runtime import Runtime
from support.models import PROMPT, save_tiny

GENERATOR_32B = 32.8e9, KVShape(64, 8, 128, torch.bfloat16)
PRM_1_5B = 1.54e9, KVShape(28, 2, 128, torch.bfloat16)


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(pools, "_runtimes", WeakSet())
    monkeypatch.setattr(pools, "_leaves_room", False)


class Gpu:
    """Counts the bytes of an 80 GB card, and refuses what does not fit."""

    def __init__(self):
        self.models = WeakSet()

    @property
    def free(self):
        return 79 * GIB - sum(model.weights + model.pages * model.page_bytes for model in self.models)

    def load(self, parameters, shape):
        with pools.resizing():
            pools.manage(runtime := Runtime(Model(self, 2 * parameters, shape), TreeCache(1)))
        return runtime


class Model(SimpleNamespace):
    __hash__, keep = object.__hash__, None

    def __init__(self, gpu, weights, shape):
        super().__init__(gpu=gpu, weights=weights, page_bytes=16 * shape.bytes_per_token, pages=0)
        gpu.models.add(self)
        self.resize(1)

    def resize(self, pages):
        self.pages = pages
        if self.gpu.free < 0:
            raise torch.OutOfMemoryError

    def memory(self):
        return [PoolMemory(0, self.gpu.free, self.page_bytes)]


@pytest.mark.parametrize(
    "models", [(PRM_1_5B, GENERATOR_32B), (GENERATOR_32B, PRM_1_5B)], ids=["PRM first", "PRM last"]
)
def test_a_small_reward_model_and_a_32b_generator_share_80_gb(models):
    gpu = Gpu()
    runtimes = [gpu.load(*model) for model in models]
    assert [each.cache.pool.size for each in runtimes] == [each.executor.pages for each in runtimes] == [2429] * 2
    left = 79 * GIB - sum(each.executor.weights for each in runtimes)
    assert 4 * GIB < gpu.free < left / 3


def test_a_model_that_is_dropped_or_does_not_fit_leaves_its_memory_to_the_others():
    gpu = Gpu()
    prm = gpu.load(*PRM_1_5B)
    alone, generator = prm.cache.pool.size, gpu.load(*GENERATOR_32B)
    shared, generator.cycle = prm.cache.pool.size, generator
    with pytest.raises(torch.OutOfMemoryError):
        gpu.load(*GENERATOR_32B)
    assert prm.cache.pool.size == shared < alone
    del generator
    assert gpu.load(*GENERATOR_32B).cache.pool.size == shared


def test_a_process_that_serves_leaves_half_to_others():
    pools.leave_room()
    runtime = (gpu := Gpu()).load(*PRM_1_5B)
    assert gpu.free == pytest.approx((79 * GIB - runtime.executor.weights) / 2, rel=1e-3)


def test_a_search_goes_on_while_another_model_loads_and_takes_part_of_its_pool(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(KVConfig, "is_automatic", lambda self, device: self.pages is None)  # as on a GPU
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (2 * 640 * 8192, 0))
    engine, fixed = (Engine.load(ModelConfig(tiny), PROMPT, KVConfig(pages)) for pages in (None, 50))
    runtime, larger = engine.generator.runtime, save_tiny(tmp_path, num_hidden_layers=6)
    with pytest.raises(InputError):
        Engine.load(ModelConfig(str(tmp_path / "missing")))
    assert runtime.cache.pool.size == 640

    async def interrupted():
        search = asyncio.create_task(engine.search("Why?", Strategy(Beam())))
        while runtime.executor.passes < 4:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return Engine.load(ModelConfig(larger), PROMPT), await search

    other, result = asyncio.run(interrupted())
    runtimes = [each.generator.runtime for each in (engine, other, fixed)]
    assert [each.executor.store.keys.shape[1] for each in runtimes] == [160, 160, 50]
    assert result.usage.recomputed_tokens
    assert [step.text for step in result.tree] == [step.text for step in fixed.solve("Why?", Strategy(Beam())).tree]


def test_an_fp8_cache_doubles_the_pages_and_survives_copies_and_the_host_tier(tiny):
    def load(**kv):
        return Engine.load(ModelConfig(tiny), PROMPT, KVConfig(**kv))

    half, fp8 = (load(memory_gb=2**-10, dtype=dtype) for dtype in ("float16", "fp8"))
    assert fp8.generator.runtime.cache.pool.size == 2 * half.generator.runtime.cache.pool.size
    small, strategy = load(pages=16, page_size=4, host_gb=1, dtype="fp8"), Strategy(Beam(), budget=300)
    assert small.solve("Why?", strategy).responses == fp8.solve("Why?", strategy).responses
    assert small.generator.runtime.offloader.restored
