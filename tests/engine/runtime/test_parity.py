"""The engine against stock transformers."""

import asyncio
from dataclasses import replace

import pytest
import torch
import transformers

from branchwise.engine import MCTS, Beam, BestOfN, Engine, Greedy, KVConfig, ModelConfig, Prompt, Strategy
from branchwise.engine.runtime.requests import TreeUsage
from branchwise.engine.search.runtime_policy import handle_of
from branchwise.kernels import reference
from support.models import PROMPT, SMOL, save_tiny, tiny_engine, tiny_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "llama3": {"rope_parameters": {**LLAMA3, "rope_theta": 5e5, "original_max_position_embeddings": 64}},
    "mistral": {"architecture": "mistral", "sliding_window": None},
    "qwen2": {"architecture": "qwen2"},
    "qwen2-yarn": {"architecture": "qwen2", "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}},
    "qwen3": {"architecture": "qwen3", "head_dim": 32},
    "smollm3": {"architecture": "smollm3", "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]},
}
INT8_TOLERANCE = 0.3  # on logits that spread by 0.8. A real model's KL is held to 0.01 in test_workloads.py


def assert_logits(engine, model, tokens, state, tolerance=1e-4):
    with torch.no_grad():
        expected = model(torch.tensor([list(tokens)])).logits[0, -1]
    found = engine.generator.runtime.executor.logits([state])[0].float()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


async def grow_and_compare(engine, model, tolerance=1e-4):
    async with engine.tree("What is 2 + 3?", Strategy(BestOfN(), budget=10_000)) as tree:
        level = [tree.root]
        for _ in range(3):
            families = await asyncio.gather(*(tree.expand(node, 2) for node in level))
            level = [child for children in families for child in children]
        nodes = [node for node in tree.root.walk() if not node.terminal]
        assert len(nodes) > 10
        for node in nodes:
            assert_logits(engine, model, handle_of(node).branch.tokens, handle_of(node).state, tolerance)
        return tree.policy.usage


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("smallest", [False, True], ids=["ample", "smallest"])
def test_every_nodes_logits_equal_transformers_on_its_flat_path(tmp_path, name, smallest):
    model, prompt = tiny_model(**MODELS[name]), replace(PROMPT, max_steps=4, max_tokens=22)
    engine = tiny_engine(folder := save_tiny(tmp_path, model), prompt=prompt, batch_tokens=13)
    if smallest:
        pages = engine.generator.runtime.cache.pages_for(len(engine.encode("What is 2 + 3?")) + prompt.max_tokens - 1)
        with pytest.raises(ValueError, match=f"kv.pages={pages}"):
            tiny_engine(folder, pages - 1, prompt=prompt).check(["What is 2 + 3?"], Strategy(BestOfN()))
        engine = tiny_engine(folder, pages, prompt=prompt, batch_tokens=13)
    usage = asyncio.run(grow_and_compare(engine, model))
    assert (usage.recomputed > 0) == smallest
    assert engine.generator.runtime.cache.used_pages == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_the_reference_backend_equals_transformers(tiny, monkeypatch, dtype, tolerance):
    monkeypatch.setattr("branchwise.engine.runtime.loader.select", lambda device, dtype: reference)
    engine = tiny_engine(tiny, prompt=replace(PROMPT, max_steps=4, max_tokens=22), dtype=dtype)
    asyncio.run(grow_and_compare(engine, tiny_model(), tolerance))


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "smollm3"])
def test_8_bit_weights_stay_near_transformers(tmp_path, name):
    model = tiny_model(**MODELS[name])
    engine = tiny_engine(
        save_tiny(tmp_path, model), prompt=replace(PROMPT, max_steps=4, max_tokens=22), quantize="int8"
    )
    assert engine.generator.weight_bits == 8
    asyncio.run(grow_and_compare(engine, model, INT8_TOLERANCE))
    with pytest.raises(ValueError, match="float32"):
        tiny_engine(str(tmp_path), quantize="int8", dtype="bfloat16")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_fused_layer_gives_the_same_bits_as_its_parts(tmp_path, monkeypatch, quantize):
    folder, strategy = save_tiny(tmp_path, **MODELS["qwen2"]), Strategy(Beam(2, 2))
    fused = tiny_engine(folder, quantize=quantize).solve("Why?", strategy)
    monkeypatch.setattr("branchwise.kernels.cpu.fuse", reference.fuse)
    assert tiny_engine(folder, quantize=quantize).solve("Why?", strategy).tree == fused.tree


@pytest.mark.parametrize(
    ("quantize", "dtype", "expected"),
    [
        (None, "auto", "float32"),
        ("int8", "auto", "float16"),
        ("int8", "float32", "float32"),
        (None, "float16", "float16"),
    ],
)
def test_pages_are_16_bit_with_8_bit_weights_unless_set(tiny, quantize, dtype, expected):
    prompt = replace(PROMPT, max_steps=4, max_tokens=22)
    engine = Engine.load(ModelConfig(tiny, devices="cpu", quantize=quantize), prompt, KVConfig(64, dtype=dtype))
    assert engine.generator.runtime.executor.store.keys.dtype == getattr(torch, expected)
    asyncio.run(grow_and_compare(engine, tiny_model(), INT8_TOLERANCE if quantize else 0.005))


@pytest.mark.parametrize(
    ("dtype", "pages", "tolerance"), [("auto", torch.float16, 0.1), ("float32", torch.float32, 1e-4)]
)
def test_a_bf16_checkpoint_has_16_bit_pages_and_products_unless_float32_is_set(tmp_path, dtype, pages, tolerance):
    folder, strategy = save_tiny(tmp_path, tiny_model().bfloat16()), Strategy(Beam(), budget=160)
    engine = tiny_engine(folder, prompt=replace(PROMPT, max_steps=4, max_tokens=22), dtype=dtype)
    assert engine.generator.runtime.executor.store.keys.dtype == pages
    asyncio.run(grow_and_compare(engine, tiny_model(), tolerance))
    chunked, whole = (tiny_engine(folder, dtype=dtype, batch_tokens=rows).solve("Why?", strategy) for rows in (3, 384))
    assert chunked.tree == whole.tree


@pytest.mark.parametrize("dtype", ["int4", "bfloat16"])
def test_a_kv_dtype_that_cannot_be_used_is_refused_with_the_choices(tiny, dtype):
    with pytest.raises(ValueError, match=r"kv\.dtype.*auto, float32, float16"):
        Engine.load(ModelConfig(tiny, devices="cpu"), PROMPT, KVConfig(64, dtype=dtype))


def test_small_pages_grow_the_same_tree(tiny):
    def tree(page_size):
        engine = Engine.load(ModelConfig(tiny, devices="cpu"), PROMPT, KVConfig(512, page_size=page_size))
        return engine.solve("What is 2 + 3?", Strategy(Beam(), budget=160)).tree

    assert tree(4) == tree(16) == tree(32)


def test_pruning_a_sibling_that_shared_a_partial_page_harms_nothing(tiny):
    engine = tiny_engine(tiny)
    runtime, cache, usage = engine.generator.runtime, engine.generator.runtime.cache, TreeUsage()

    async def scenario():
        await runtime.prefill(root := cache.add(range(10)), usage)
        kept, dropped = cache.fork(root), cache.fork(root)
        cache.append(kept, [20, 21, 22])
        cache.append(dropped, [30, 31, 32])
        await asyncio.gather(runtime.prefill(kept, usage), runtime.prefill(dropped, usage))
        cache.prune(dropped)
        cache.append(kept, [23])
        return kept.tokens, (await runtime.prefill(kept, usage)).state

    assert_logits(engine, tiny_model(), *asyncio.run(scenario()))


@pytest.mark.parametrize("search", [BestOfN(), Beam(), MCTS()], ids=repr)
def test_the_tree_is_the_same_cold_warm_batched_and_on_a_quarter_of_the_pool(tiny, search):
    strategy, questions = Strategy(search, budget=160), [f"{number} and one more?" for number in range(6)]

    async def together(engine):
        return await asyncio.gather(*(engine.search(question, strategy) for question in questions))

    engine = tiny_engine(tiny)
    cold, warm = (engine.solve(questions[0], strategy) for _ in range(2))
    ample = asyncio.run(together(engine))
    tight = asyncio.run(together(tiny_engine(tiny, engine.generator.runtime.cache.peak_pages // 4)))
    assert cold.tree == warm.tree == ample[0].tree != engine.solve(questions[0], replace(strategy, seed=1)).tree
    assert warm.usage.cached_tokens - cold.usage.cached_tokens == 32  # the prompt's two full pages
    assert [(result.answer, result.tree) for result in tight] == [(result.answer, result.tree) for result in ample]
    assert sum(result.usage.recomputed_tokens for result in tight) > 0


@pytest.mark.model
def test_greedy_text_of_a_real_model_equals_generate(smol_fp32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    engine = Engine(smol_fp32.generator, replace(Prompt.preset("small"), final_step=None, cue=False))
    for question in ("Ann has 3 bags with 4 pears in each. How many pears has she?", "What is 17 plus 25?"):
        inputs = tokenizer.apply_chat_template(
            engine.prompt.messages(question), add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
        result = engine.solve(question, Strategy(Greedy(), budget=60))
        assert result.response == tokenizer.decode(output, skip_special_tokens=True).strip()
        assert result.usage.generated_tokens == len(output)
