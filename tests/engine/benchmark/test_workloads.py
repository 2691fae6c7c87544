"""That each workload measures what it says. No test here depends on how long anything takes."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from branchwise.engine import (
    Greedy,
    InputError,
    KVConfig,
    ModelConfig,
    Sampling,
    Strategy,
    VerifierConfig,
    load_verifier,
)
from branchwise.engine.benchmark.config import BenchConfig, Measurement, best_settings
from branchwise.engine.benchmark.roofline import Machine
from branchwise.engine.benchmark.systems.branchwise import Branchwise
from branchwise.engine.benchmark.systems.hf import HuggingFace
from branchwise.engine.benchmark.systems.peers import open_peers
from branchwise.engine.benchmark.workloads.beam_searches import Searches, untrained_reward_model
from branchwise.engine.benchmark.workloads.bookkeeping import measure_bookkeeping
from branchwise.engine.benchmark.workloads.decode import measure_decoding
from branchwise.engine.benchmark.workloads.features import measure_features
from branchwise.engine.benchmark.workloads.host import measure_host
from branchwise.engine.benchmark.workloads.memory import distinct_tokens, measure_memory
from branchwise.engine.benchmark.workloads.rounding import measure_rounding
from branchwise.engine.benchmark.workloads.search import measure_searching
from branchwise.engine.benchmark.workloads.solve import measure_solving
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.generators import load_generator
from branchwise.engine.kv import TreeCache
from branchwise.engine.models.checkpoint import read_config
from branchwise.engine.search.runtime_policy import handle_of
from support.models import SMOL, tiny_engine, tiny_model

SMALL = BenchConfig(("transformers",), repeats=2, branches=(1, 3), new_tokens=4, width=4, children=2, depth=3)
QUESTIONS = ["What is 2 + 3?", "And 4 + 5?", "Why?"]
IK_TABLE = """
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   128 |      4 |    3 |    140 |    0.250 |   512.00 |    0.100 |   120.00 |    0.350 |   400.00 |
"""


@pytest.fixture(scope="module")
def searches(tiny):
    with untrained_reward_model(tiny) as folder:
        verifier = load_verifier(folder, VerifierConfig(devices="cpu", kv=KVConfig(512)))
    return Searches(tiny_engine(tiny), verifier, QUESTIONS, Sampling(), SMALL)


def test_decoding_gives_a_row_for_each_system_and_count_of_branches(tiny):
    rows = measure_decoding(tiny_engine(tiny).generator, ModelConfig(tiny, devices="cpu"), Sampling(), SMALL, 32)
    assert [(row.system, row.branches, row.weight_bits, row.figures["kv_tokens"]) for row in rows] == [
        ("branchwise", 1, 16, 48),
        ("transformers", 1, 32, 35),
        ("branchwise", 3, 16, 80),
        ("transformers", 3, 32, 105),
    ]


def test_decoding_computes_branches_apart_even_if_they_agree(tiny):
    generator = tiny_engine(tiny).generator
    ours = Branchwise(generator, Sampling(temperature=0))
    ours.prefill([1, 2, 3])
    ours.decode(5, 4)
    assert generator.runtime.executor.rows == 3 + 5 * 4


def test_the_limit_is_the_slower_of_reading_and_multiplying(tiny):
    generator, config = tiny_engine(tiny).generator, read_config(tiny)
    parameters = generator.parameters - 272 * 64  # its input embeddings are only looked up
    read = 2 * parameters + 512 * (100 + 8 * 5)  # 512 bytes of KV a token
    assert Machine(read, 1e30, 1e30).limit(generator, config, 8, 100, 10) == pytest.approx(8)
    flops = 2 * parameters + 4 * 2 * 64 * 105
    assert Machine(1e30, flops, flops).limit(generator, config, 8, 100, 10) == pytest.approx(1)


def test_a_peer_is_reported_at_its_best_setting():
    rows = [
        Measurement("peer", count, 16, {"seconds": s}, case)
        for count, s, case in [(1, 2, "a"), (1, 1, "b"), (2, 3, "a"), (2, 4, "b")]
    ]
    assert [row.case for row in best_settings(rows, lambda figures: figures["seconds"])] == ["b", "a"]


def test_transformers_is_given_each_depth_of_our_trees_once(tiny, searches, monkeypatch):
    calls, generate, model = [], HuggingFace._generate, ModelConfig(tiny, devices="cpu")

    def spy(self, ids, mask, tokens, **cache):
        calls.append(([row[kept > 0].tolist() for row, kept in zip(ids, mask, strict=True)], tokens))
        generate(self, ids, mask, tokens, **cache)

    monkeypatch.setattr(HuggingFace, "_generate", spy)
    together, alone, theirs = (row.figures for row in measure_searching(searches, model, model))
    levels = [level for tree in searches.run() for level in tree.levels]
    assert list(map(len, levels)) == [4] * 9
    assert calls[1:] == [  # after the one that warms up
        ([list(handle_of(node.parent).branch.tokens) for node in level], max(len(node.tokens) for node in level))
        for level in levels
    ]
    assert theirs["computed_tokens"] > alone["computed_tokens"] >= together["computed_tokens"] > 0
    assert theirs["scored_tokens"] > 2 * together["scored_tokens"] > 0


def test_tokens_that_branches_have_in_common_count_once():
    cache = TreeCache(16, 4)
    for tokens in ([1, 2, 3, 4, 5], [1, 2, 9], [1, 2], [7]):
        cache.reserve(branch := cache.add(tokens), branch.pending)
    cache.append(branch, [8])  # which has no KV yet
    assert distinct_tokens(cache) == 7


def test_memory_is_weighed_at_the_peak_of_each_cache(searches):
    runtimes = searches.engine.generator.runtime, searches.verifier.runtime
    for row, runtime in zip(measure_memory(searches), runtimes, strict=True):
        assert row.figures["peak_pages"] == runtime.cache.peak_pages
        assert 1 < row.figures["slots_per_token"] < 2.5
        assert 1 < row.figures["saving"] <= 4 * len(QUESTIONS)


def test_bookkeeping_is_timed_on_trees_of_the_sizes_asked_for(tiny):
    share, *rows = measure_bookkeeping(tiny_engine(tiny), QUESTIONS, Sampling(), replace(SMALL, nodes=(100, 300)))
    assert 0 < share.figures["share"] < 1 < share.figures["mean_rows"] <= 3
    assert [row.figures["nodes"] for row in rows] == pytest.approx([100, 300] * 3, rel=0.1)


def test_the_host_is_timed_at_each_size_and_filled_rows_save_passes(tiny):
    sizes = {"host_rows": (1, 4), "host_contexts": (10, 30), "host_steps": (5, 10), "host_budget": 512}
    rows = measure_host(tiny_engine(tiny).generator, replace(SMALL, **sizes))
    assert [(row.case, row.branches) for row in rows[:6]] == [
        *((f"tick at {context} tokens", count) for count in (1, 4) for context in (10, 30)),
        *((f"verifier at step {step}", 1) for step in (5, 10)),
    ]
    passes = {row.case: row.figures for row in rows[6:]}
    assert passes["beam"]["mean_rows"] > 1
    assert passes["beam"]["discarded_share"] < 0.1


def test_solving_is_timed_with_and_without_speculation(tiny):
    engine = tiny_engine(tiny, speculate=False)
    rows = measure_solving(engine, Strategy(Greedy(), sampling=Sampling(top_k=2)), QUESTIONS, SMALL)
    assert [row.case for row in rows] == ["greedy", "adaptive", "random prompts"]
    assert rows[1].figures["fewer_passes"] > 1
    assert engine.generator.runtime.drafter is None


def test_a_missing_peer_is_an_error_only_if_it_was_asked_for(tiny, monkeypatch):
    monkeypatch.setattr("branchwise.engine.benchmark.systems.peers.find_spec", lambda name: None)
    monkeypatch.setattr("branchwise.engine.benchmark.systems.peers.log", log := Mock())
    model = ModelConfig(tiny, devices="cpu")
    with open_peers(model, Sampling(), BenchConfig(), 1, 10) as peers:
        assert [peer.name for peer in peers] == ["transformers"]
    assert "make bench" in str(log.warning.call_args)
    with (
        pytest.raises(InputError, match="make bench"),
        open_peers(model, Sampling(), BenchConfig(("llama.cpp",)), 1, 10),
    ):
        pass


@pytest.mark.bench
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.02), ("int8", 0.15)])
def test_llama_cpp_runs_the_same_model_along_the_same_paths(tiny, searches, quantize, tolerance):
    model = ModelConfig(tiny, devices="cpu", quantize=quantize)
    with open_peers(model, Sampling(), BenchConfig(("llama.cpp",)), 8, 500) as peers:
        assert len(peers) == 2
        for tree in searches.run():
            last = max(reversed(tree.levels[-1]), key=lambda node: len(node.tokens))
            expected = tiny_model()(torch.tensor([handle_of(last).branch.tokens[:-1]])).logits[0, -1]
            for peer in peers:
                peer.regrow(tree.levels)
                torch.testing.assert_close(torch.from_numpy(peer.logits()), expected, atol=tolerance, rtol=0)


def test_ik_llama_cpp_is_given_our_export_and_its_table_is_read(tiny, tmp_path):
    (program := tmp_path / "bench").write_text(f'#!/bin/sh\nhead -c 4 "$2" > "$0.magic"\necho "{IK_TABLE}"\n')
    program.chmod(0o700)
    config = replace(SMALL, peers=(), ik_llama_cpp=str(program), branches=(3,), repeats=1)
    model = ModelConfig(tiny, devices="cpu", quantize="int8")
    _, theirs = measure_decoding(tiny_engine(tiny).generator, model, Sampling(), config, 128)
    assert (theirs.system, theirs.weight_bits, (tmp_path / "bench.magic").read_text()) == ("ik_llama.cpp", 8, "GGUF")
    figures = [theirs.figures[name] for name in ("kv_tokens", "prefill_seconds", "tokens_per_second")]
    assert figures == pytest.approx([140, 0.25, 120])
    with pytest.raises(InputError, match="must be the program llama-batched-bench"):
        measure_decoding(tiny_engine(tiny).generator, model, Sampling(), replace(config, ik_llama_cpp="/"), 32)


@pytest.mark.process
def test_features_are_timed_in_this_checkout_and_in_the_baseline(tmp_path):
    (flows := tmp_path / "src/branchwise/flows").mkdir(parents=True)
    (flows.parent / "__init__.py").touch()
    (flows / "__main__.py").write_text("held = b'x' * 2**28")
    rows = measure_features("", BenchConfig(features=("help",), baseline=str(tmp_path)))
    assert [row.case for row in rows] == ["help, small, cold", "help, small", "help, large"]
    assert all(row.figures["baseline_peak_mib"] > 256 > row.figures["peak_mib"] for row in rows)
    (flows / "__main__.py").write_text("raise SystemExit('It broke.')")
    with pytest.raises(InputError, match="It broke"):
        measure_features("", BenchConfig(features=("help",), baseline=str(tmp_path)))


@pytest.mark.model
@pytest.mark.parametrize(("quantize", "bits", "least", "most"), [("int8", 8, 1e-5, 0.01), (None, 16, 1e-9, 0.002)])
def test_8_bits_and_the_default_stay_close_to_fp32_on_a_real_model(smol_fp32, quantize, bits, least, most):
    rounded = load_generator(ModelConfig(SMOL, devices="cpu", quantize=quantize), KVConfig(256))
    [row] = measure_rounding(smol_fp32, rounded, [problem.question for problem in DataConfig().load("test", 3)])
    assert (row.weight_bits, row.figures["tokens"] > 60) == (bits, True)
    assert least < row.figures["kl"] < most
