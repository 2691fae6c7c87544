"""Real tensors in real tiers. Whatever becomes of a tier, the tree stays the same."""

import asyncio
import logging
import re
import signal
import sys
from dataclasses import replace

import pytest
import torch

from branchwise.engine import MCTS, Engine, Greedy, InputError, KVConfig, ModelConfig, Prompt, Strategy
from branchwise.engine.credentials import redact, split_credentials
from branchwise.engine.kv.offload import transfers
from branchwise.engine.kv.offload.host import HostStore
from branchwise.engine.kv.store import KVShape, KVStore
from support.bus import PASSWORD
from support.models import SMOL, save_tiny, tiny_model
from support.waiting import free_port

PROMPT = Prompt(max_step_tokens=12, max_steps=6, max_tokens=72)
QUESTION = "Ann has 3 pears and buys 4 more. How many pears has she?"
SEARCH = Strategy(MCTS(exploration=3), budget=3000)


@pytest.fixture(autouse=True)
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("branchwise"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture(scope="module")
def roomy(tiny):
    """The search with no eviction, and an eighth of the pages that it held."""
    engine = load(tiny)
    return engine.solve(QUESTION, SEARCH), engine.generator.runtime.cache.peak_pages // 8


def load(folder, pages=4096, ranks=1, model=None, **kv):
    return Engine.load(ModelConfig(folder, devices="cpu", **model or {}), PROMPT, KVConfig(pages, **kv), ranks)


def cached(engine):
    """The prompt's tokens that a search does not compute. Its pages are on the bus when this returns."""
    usage = engine.solve(QUESTION, Strategy(Greedy(), budget=1)).usage
    engine.generator.runtime.clear()
    return usage.cached_tokens


@pytest.mark.parametrize("tiers", [["host_gb"], ["bus"], ["host_gb", "bus"]], ids="+".join)
def test_on_an_eighth_of_its_pages_mcts_grows_the_same_tree_and_recomputes_a_tenth(tiny, roomy, bus, tiers, warnings):
    (expected, pages), options = roomy, {"host_gb": 1, "bus": bus.url}
    bare = load(tiny, pages).solve(QUESTION, SEARCH)
    found = load(tiny, pages, **{name: options[name] for name in tiers}).solve(QUESTION, SEARCH)

    assert found.tree == bare.tree == expected.tree
    assert bare.usage.recomputed_tokens > 1000
    assert found.usage.recomputed_tokens <= bare.usage.recomputed_tokens / 10
    assert not warnings()


def test_a_full_host_tier_stays_in_its_limit_and_falls_back_to_recomputing(tiny, roomy):
    expected, pages = roomy
    found = load(tiny, pages, host_gb=3 * 8192 / 2**30).solve(QUESTION, SEARCH)
    assert (found.tree, found.usage.recomputed_tokens > 0) == (expected.tree, True)

    store = HostStore(limit=6)
    store.put({b"a": b"12", b"b": b"34", b"c": b"56"})
    assert store.holds(b"a")
    store.put({b"d": b"78"})
    assert (store.used, store.get([b"a", b"c", b"b", b"d"])) == (6, [b"12", b"56"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_page_comes_back_as_it_was_when_it_left(dtype, monkeypatch):
    store = KVStore(KVShape(3, 2, 8, dtype), pages=6, page_size=4)
    monkeypatch.setattr("branchwise.engine.kv.store._TRANSFER_BYTES", 2 * store.page_bytes)
    keys, values = (part.normal_().clone() for part in (store.keys, store.values))
    contents = store.export([4, 0, 5])
    store.keys.zero_(), store.values.zero_()
    store.land(store.stage(contents()), [1, 3, 2])
    assert torch.equal(store.keys[:, [1, 3, 2]], keys[:, [4, 0, 5]])
    assert torch.equal(store.values[:, [1, 3, 2]], values[:, [4, 0, 5]])


def test_the_bus_serves_a_replica_and_no_model_that_differs_in_any_way(tiny, bus, tmp_path):
    assert cached(load(tiny, bus=bus.url)) == 0
    assert cached(load(save_tiny(tmp_path / "copy"), bus=bus.url)) == 64
    edited = tiny_model()
    edited.model.embed_tokens.weight.data[5, 1] += 1
    others = [
        load(save_tiny(tmp_path / "edited", edited), bus=bus.url),
        load(save_tiny(tmp_path / "eps", rms_norm_eps=0.1), bus=bus.url),
        load(tiny, bus=bus.url, model={"quantize": "int8"}),
        *(load(tiny, bus=bus.url, model={"dtype": dtype}) for dtype in ("float16", "bfloat16")),
        load(tiny, bus=bus.url, page_size=8),
    ]
    assert [cached(other) for other in others] == [0] * 6
    assert all(0 < bus.client.ttl(key) <= 86400 for key in bus.client.scan_iter())


@pytest.mark.parametrize("damage", ["a bit", "cut short", "another page"])
def test_a_damaged_page_is_computed_again_and_replaced(tiny, roomy, bus, damage, warnings):
    cached(load(tiny, bus=bus.url))
    key, other, *_ = bus.client.keys()
    whole = bus.client.get(key)
    flipped = whole[:99] + bytes([whole[99] ^ 64]) + whole[100:]
    bus.client.set(key, {"a bit": flipped, "cut short": whole[:-4], "another page": bus.client.get(other)}[damage])
    engine = load(tiny, bus=bus.url)

    assert engine.solve(QUESTION, SEARCH).tree == roomy[0].tree
    engine.generator.runtime.clear()
    assert ["damaged" in warning for warning in warnings()] == [True]
    assert bus.client.get(key) == whole


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_bus_that_is_lost_midway_changes_no_answer(tiny, roomy, bus, blow, warnings):
    expected, pages = roomy
    engine = load(tiny, pages, bus=bus.url)

    async def strike():
        search = asyncio.create_task(engine.search(QUESTION, SEARCH))
        while not engine.generator.runtime.offloader.restored:  # noqa: ASYNC110
            await asyncio.sleep(0)
        bus.process.send_signal(blow)
        return await search

    found = asyncio.run(strike())
    assert (found.tree, found.usage.recomputed_tokens > 0) == (expected.tree, True)
    (warning,) = warnings()
    assert f"redis://127.0.0.1:{bus.port}" in warning


def test_a_read_that_fails_while_a_write_is_warning_is_the_same_outage():
    class Lost(HostStore):
        def get(self, keys):
            raise TimeoutError

        put = get

    def warn(message):
        warned.append(message)
        if len(warned) == 1:
            assert tiers.fetch(0, [b"other"]).result() == 0

    warned, pool = [], KVStore(KVShape(1, 1, 8, torch.float32), pages=1, page_size=4)
    tiers = transfers.Transfers(pool, [Lost(limit=2**20)], warn)
    tiers.save({b"page": 0}, share=True)
    tiers.clear()
    assert ["cannot be written" in message for message in warned] == [True]


def test_a_full_bus_is_still_read_and_is_written_again_once_it_has_room(tiny, bus, warnings, monkeypatch):
    monkeypatch.setattr(transfers, "PAUSE_SECONDS", 0)
    engine = load(tiny, bus=bus.url)
    cached(engine)
    bus.client.config_set("maxmemory", 1)
    engine.solve("Another question, which fills a page or two?", Strategy(Greedy()))
    engine.generator.runtime.clear()
    assert "maxmemory" in warnings()[0]
    assert (cached(engine), bus.client.dbsize()) == (64, 4)
    bus.client.config_set("maxmemory", 0)
    engine.solve("Another question, which fills a page or two?", Strategy(Greedy()))
    engine.generator.runtime.clear()
    assert bus.client.dbsize() > 4


@pytest.mark.parametrize("fault", ["nobody listens", "wrong password", "no extra"])
def test_a_bus_that_cannot_be_used_is_one_warning_with_no_credentials(tiny, roomy, bus, fault, warnings, monkeypatch):
    urls = {
        "nobody listens": bus.url.replace(str(bus.port), str(free_port())),
        "wrong password": bus.url.replace("@x", ""),
    }
    if fault == "no extra":
        monkeypatch.setitem(sys.modules, "redis", None)
    assert load(tiny, roomy[1], bus=urls.get(fault, bus.url)).solve(QUESTION, SEARCH).tree == roomy[0].tree
    (warning,) = warnings()
    assert "kv.bus" in warning
    assert {"nobody listens": "refused", "wrong password": "password", "no extra": "branchwise[bus]"}[fault] in warning
    assert PASSWORD[:4] not in warning


@pytest.mark.parametrize(
    ("url", "bare", "credentials"),
    [
        ("redis://h:1/2", "redis://h:1/2", ""),
        ("rediss://me:a%20b@h", "rediss://h", "me:a%20b"),
        ("redis://:a/b@c#?@h:1", "redis://h:1", ":a/b@c#?"),
        ("unix:///r.sock?db=1&password=a%20b", "unix:///r.sock?db=1", ":a%20b"),
        ("unix://me@/r.sock?password=x@y", "unix:///r.sock", "me:x%40y"),
        ("unix:///home/me@corp/r.sock", "unix:///home/me@corp/r.sock", ""),
    ],
)
def test_credentials_come_out_of_a_url_however_they_are_typed(url, bare, credentials):
    assert split_credentials(url) == (bare, credentials)
    assert not re.search(r"a%20b|a/b|x@y", redact(f"Cannot reach {url}."))
    assert credentials or redact(url) == url
    assert url not in repr(KVConfig(bus=url))


def test_an_address_that_is_no_bus_is_refused():
    with pytest.raises(InputError, match=r"kv\.bus must be like"):
        KVConfig(bus="localhost:6379")


@pytest.mark.process
def test_ranks_keep_their_own_shards_in_the_tiers_and_their_warnings_reach_the_driver(tiny, roomy, bus, warnings):
    expected, pages = roomy
    cached(load(tiny, bus=bus.url))
    engine = load(tiny, pages, ranks=2, host_gb=1, bus=bus.url)
    assert (cached(engine), cached(engine), bus.client.dbsize()) == (0, 64, 3 * 4)
    found = engine.solve(QUESTION, SEARCH)
    assert [step.text for step in found.tree] == [step.text for step in expected.tree]
    assert found.usage.recomputed_tokens < engine.generator.runtime.offloader.restored / 10
    bus.process.kill()
    engine.generator.runtime.clear()
    assert cached(engine) == 0
    assert "kv.bus" in warnings()[0]


@pytest.mark.model
def test_a_real_model_answers_from_the_bus_as_it_does_alone(smol, bus):
    strategy, kv = replace(SEARCH, budget=64), KVConfig(64, bus=bus.url)
    engine = Engine.load(SMOL, smol.prompt, kv)
    first = engine.solve(QUESTION, strategy)
    engine.generator.runtime.clear()
    second = engine.solve(QUESTION, strategy)
    assert second.tree == first.tree
    assert second.usage.cached_tokens - first.usage.cached_tokens == first.usage.prompt_tokens // 16 * 16
