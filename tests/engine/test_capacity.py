from dataclasses import replace
from string import ascii_letters

import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from branchwise.engine import DVTS, Beam, InputError, Strategy
from branchwise.engine.capacity import PlanConfig, capacity, search_pages
from branchwise.engine.models.checkpoint import read_config
from branchwise.engine.runtime.ranks.layout import Layout
from branchwise.flows.cli import main
from support.fakes import scripted_engine

LLAMA_70B = transformers.LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
)


def peak_of(search, plan):
    """On the real cache, with a model whose steps all differ and have the planned length."""
    total = plan.depth * plan.step_tokens
    engine = scripted_engine([], max_step_tokens=plan.step_tokens, max_tokens=total, max_steps=99)
    engine.generator.runtime.executor.choose = lambda state, key: ord(ascii_letters[key % 52])
    engine.solve("?" * (plan.prompt_tokens - 1), Strategy(search(plan.paths, plan.children, False), budget=10**6))
    cache = engine.generator.runtime.cache
    return cache.peak_pages, cache.unshared_at_peak


@given(
    st.sampled_from([Beam, DVTS]), *(st.integers(low, high) for low, high in [(2, 20), (1, 3), (1, 3), (1, 4), (2, 9)])
)
@example(Beam, 2, 1, 3, 2, 3)
def test_no_search_of_the_planned_shape_holds_more_pages(search, prompt, paths, children, depth, step):
    plan = PlanConfig(prompt_tokens=prompt, paths=paths, children=children, depth=depth, step_tokens=step)
    (peak, unshared), planned = peak_of(search, plan), search_pages(plan, 4)
    assert peak <= planned[0]
    assert unshared <= planned[1]


def test_independent_paths_hold_just_the_planned_pages():
    plan = PlanConfig(prompt_tokens=40, paths=3, children=2, depth=4, step_tokens=10)
    assert peak_of(DVTS, plan) == search_pages(plan, 4) == (49, 120)


def test_llama_70b_has_its_known_size_and_needs_more_than_one_gpu():
    whole, quarter = (capacity(LLAMA_70B, PlanConfig(), torch.bfloat16, Layout(ranks)) for ranks in (1, 4))
    assert (whole.kv_bytes_per_token, quarter.kv_bytes_per_token, whole.pool_pages) == (327_680, 81_920, 0)
    assert whole.weight_bytes == pytest.approx(2 * 70.554e9, rel=1e-4)
    assert capacity(LLAMA_70B, PlanConfig(fp8=True), torch.bfloat16).weight_bytes == pytest.approx(72.65e9, rel=1e-3)
    assert capacity(LLAMA_70B, PlanConfig(), torch.bfloat16, Layout(3)).kv_heads == 3


def test_the_fullest_stage_and_an_fp8_cache_set_the_pages():
    plain, fp8 = (
        capacity(LLAMA_70B, PlanConfig(), torch.bfloat16, Layout(2, 2), kv_dtype=dtype)
        for dtype in (None, torch.float8_e4m3fn)
    )
    assert plain.kv_bytes_per_token == 327_680 * 41 // 80 // 2
    assert plain.weight_bytes == pytest.approx(2 * (1.0507e9 + 41 * 0.8556e9 / 2), rel=1e-3)
    assert fp8.pool_pages // 2 == plain.pool_pages


def test_mixtral_holds_all_its_experts():
    whole, half = (capacity(transformers.MixtralConfig(), PlanConfig(), torch.bfloat16, Layout(n)) for n in (1, 2))
    assert whole.weight_bytes == pytest.approx(2 * 46.703e9, rel=1e-4)
    assert half.weight_bytes == pytest.approx(whole.weight_bytes / 2, rel=0.01)


def test_layers_that_differ_count_as_the_widest():
    config = transformers.AutoConfig.for_model("gemma4_text", num_hidden_layers=6, head_dim=64, global_head_dim=128)
    assert capacity(config, PlanConfig(), torch.bfloat16).kv_bytes_per_token == 2 * 6 * 4 * 128 * 2


@pytest.mark.model
def test_the_planned_bytes_are_those_of_a_loaded_model(smol):
    config, executor = read_config(smol.generator.name), smol.generator.runtime.executor
    assert capacity(config, PlanConfig(), torch.float16).kv_bytes_per_token * 16 == executor.store.page_bytes
    held = executor.decoder.projection_bytes + 2 * executor.head.nbytes  # it keeps these weights in 16 bits
    assert capacity(config, PlanConfig(), torch.bfloat16).weight_bytes == pytest.approx(held, rel=0.01)


def test_the_command_needs_only_a_config(tmp_path, capsys):
    LLAMA_70B.save_pretrained(tmp_path)
    main(["plan", f"model.name={tmp_path}"])
    assert "Raise tensor_parallel" in capsys.readouterr().out
    main(["plan", f"model.name={tmp_path}", "pipeline_parallel=2", "kv.dtype=fp8"])
    assert f"{327_680 * 41 // 80 // 2:,}" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="8 KV heads"):
        main(["plan", f"model.name={tmp_path}", "tensor_parallel=9"])
    with pytest.raises(InputError, match=r"plan\.reserve_gb"):
        replace(PlanConfig(), memory_gb=3)
