"""Tiny random models of many families either match transformers on forked branches, or are refused."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from threading import Barrier

import pytest
import torch
import transformers

from branchwise.engine import Beam, InputError, Strategy
from branchwise.engine.models.linear import Shard
from branchwise.engine.models.model import Model
from support.forks import TOKENS, assert_matches, forked_logits, forked_states, settings
from support.models import PROMPT, randomized, save_tiny, tiny_engine, tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
NO_GROUPS = {"head_dim": ..., "num_key_value_heads": ...}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "global_head_dim": 32,
    "layer_types": 2 * ALTERNATING["layer_types"],
    "vocab_size_per_layer_input": 272,
    "hidden_size_per_layer_input": 8,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
FUSED = {
    "olmo2": {},
    "granitemoe": EXPERTS | MULTIPLIERS,
    "phi3": {"sliding_window": 6},
    "mixtral": EXPERTS | {"sliding_window": 6},
    "qwen3_moe": SMALL_EXPERTS | {"mlp_only_layers": [1]},
}
OTHERS = {
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "head_dim": 96},
    "gemma3_text": ALTERNATING,
    "gpt_oss": EXPERTS | ALTERNATING,
    "gemma4_text": GEMMA_4,
    "diffllama": {},
    "gpt2": NO_GROUPS,
    "deepseek_v3": LATENT | ROUTED | NO_GROUPS | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    "qwen2_moe": SMALL_EXPERTS | ALTERNATING | {"shared_expert_intermediate_size": 32, "use_sliding_window": True},
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def save(name):
        model = tiny_model(name, **(FUSED | OTHERS)[name])
        model.set_attn_implementation("eager")  # the default one has no soft cap
        return save_tiny(tmp_path_factory.mktemp(name), model), model

    return save


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_forked_branches_match_transformers(family, name):
    folder, plain = family(name)
    assert_matches(folder, plain)
    assert bool(Model.open(folder).fusion) == (name in FUSED)


def test_a_multimodal_model_runs_its_language_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_model("gemma3_text", **ALTERNATING).config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    plain = randomized(transformers.Gemma3ForConditionalGeneration(config))
    assert_matches(save_tiny(tmp_path, plain), plain)
    assert tiny_engine(str(tmp_path)).generator.context == 1024


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent layers"),
        ("minimax", EXPERTS, "its logits differ"),  # its linear attention has no convolution to give it away
        ("bloom", NO_GROUPS, "does not go through"),
    ],
)
def test_a_model_that_pages_cannot_serve_is_refused_with_the_way_through_a_server(tmp_path, name, options, reason):
    with pytest.raises(InputError, match=f"type '{name}'.*{reason}.*model.url"):
        tiny_engine(save_tiny(tmp_path, architecture=name, **options))


def test_a_layer_that_fails_the_check_when_fused_runs_unfused(tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.engine.models.fused._FAMILIES", ["helium"])  # whose RoPE pairs other dimensions
    assert_matches(save_tiny(tmp_path, plain := tiny_model("helium")), plain)
    assert Model.open(str(tmp_path)).fusion is None


@pytest.mark.parametrize("name", ["olmo2", "granitemoe", "gpt_oss", "gpt2"])
def test_8_bit_weights_stay_near(family, name):
    folder, _ = family(name)
    exact, rounded = forked_logits(folder), forked_logits(folder, quantize="int8")
    assert 0 < (rounded - exact).abs().median() < 0.1 * exact.std()  # a near-tie of experts can move a whole row
    assert settings(folder, quantize="int8").decoder(Model.open(folder)).weight_bits == 8


@pytest.mark.parametrize("name", ["granitemoe", "gemma2"])
def test_drafts_and_small_batches_leave_the_tree_alone(family, name):
    prompt, (folder, _) = replace(PROMPT, max_steps=2), family(name)
    first, second = (
        tiny_engine(folder, prompt=prompt, dtype="float32", **options).solve("ab ab ab", Strategy(Beam(2, 2))).tree
        for options in ({"speculate": False}, {"speculate": True, "batch_tokens": 7})
    )
    assert first == second


@pytest.mark.parametrize("name", ["olmo2", "granitemoe", "gemma3_text"])
def test_stages_give_the_whole_models_states_and_taps(family, name):
    folder, plain = family(name)
    source, model = Model.open(folder), settings(folder)
    stages = [model.decoder(source, layers=range(index, index + 1)) for index in range(2)]
    assert [stage.kv_shape.layers for stage in stages] == [1, 1]
    staged = forked_states(*stages, taps=(1, 2))
    torch.testing.assert_close(staged, forked_states(model.decoder(source), taps=(1, 2)), atol=0, rtol=0)
    after_first = plain(TOKENS, output_hidden_states=True).hidden_states[1][:, 32:].flatten(0, 1)
    torch.testing.assert_close(staged[1][0], after_first, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["olmo2", "granitemoe", "phi3", "gpt_oss", "deepseek_v3"])
def test_two_shards_each_hold_half_and_give_the_whole_models_states(family, name):
    folder, _ = family(name)
    source, model, barrier, parts = Model.open(folder), settings(folder), Barrier(2, timeout=120), {}

    def reduce(rank, tensor):
        parts[rank] = tensor.clone()
        barrier.wait()
        tensor.copy_(parts[0] + parts[1])
        barrier.wait()

    def run(rank):
        decoder = model.decoder(source, Shard(rank, 2, partial(reduce, rank)))
        return decoder.kv_shape.kv_heads, forked_states(decoder)[0]

    whole = model.decoder(source)
    with ThreadPoolExecutor(2) as threads:
        for kv_heads, states in threads.map(run, range(2)):
            assert 2 * kv_heads == whole.kv_shape.kv_heads
            torch.testing.assert_close(states, forked_states(whole)[0], atol=1e-4, rtol=0)


def test_layers_that_share_keys_cannot_be_in_different_stages(family):
    folder, _ = family("gemma4_text")
    with pytest.raises(InputError, match="pipeline_parallel"):
        settings(folder).decoder(Model.open(folder), layers=range(2, 4))


def test_a_scale_that_counts_rows_ends_the_context_and_does_not_act_on_a_batch(tmp_path):
    plain = tiny_model("llama4_text", **EXPERTS, intermediate_size_mlp=96, floor_scale=14, no_rope_layers=[0, 1])
    folder = save_tiny(tmp_path, plain)
    assert tiny_engine(folder).generator.context == 13
    for layer in plain.model.layers:
        layer.self_attn.attn_temperature_tuning = False
    assert_matches(folder, plain)


@torch.inference_mode()
def test_a_routers_scores_do_not_depend_on_the_batch(tmp_path):
    folder = save_tiny(tmp_path, architecture="gpt_oss", **EXPERTS, hidden_size=1024)
    router, rows = settings(folder).decoder(Model.open(folder))._body.layers[0].mlp.router, torch.randn(9, 1024)
    assert torch.equal(router(rows)[0], torch.cat([router(row)[0] for row in rows.split(1)]))


def test_a_decoder_is_freed_without_waiting_for_the_garbage_collector(family):
    folder, _ = family("gpt_oss")
    decoder = settings(folder).decoder(Model.open(folder))
    modules = [weakref.ref(module) for module in decoder._body.modules()]
    del decoder
    assert not any(module() for module in modules)


def test_flops_count_only_the_experts_that_a_token_uses(family):
    folder, plain = family("mixtral")
    unused = 2 * (4 - 2) * 3 * 64 * 96  # layers, experts, matrices and their size
    assert Model.open(folder).parameters == plain.num_parameters() - unused
