"""Checkpoints load as they come."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from branchwise.engine import InputError, VerifierConfig, load_verifier
from branchwise.engine.models.model import Model
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.offline import score_solutions
from support.forks import assert_matches, forked_logits
from support.models import save_tiny, tiny_engine, tiny_model

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "case", ["tied, with a head of its own", "tied, under lm_head alone", "a stale index", "Ministral"]
)
def test_an_odd_checkpoint_loads_as_in_transformers(tmp_path, case):
    save_tiny(tmp_path)
    if case == "Ministral":  # which calls itself a Mistral, all of whose layers would slide
        edit(
            tmp_path / "config.json",
            model_type="mistral",
            sliding_window=6,
            layer_types=["full_attention", "sliding_attention"],
        )
    edit(tmp_path / "config.json", tie_word_embeddings=case.startswith("tied"))
    tensors = load_file(weights := tmp_path / "model.safetensors")
    if "alone" in case:
        save_file({key: tensor.clone() for key, tensor in tensors.items() if key != EMBEDDINGS}, weights)
    if "index" in case:
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "gone.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_matches(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_block_wise_fp8_is_widened_by_each_blocks_scale(tmp_path):
    """The blocks do not divide the matrices, and the experts are stored one by one."""
    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=40)
    plain, fp8 = (tmp_path / name for name in ("plain", "fp8"))
    shutil.copytree(save_tiny(plain, model), fp8)
    stored, widened = load_file(fp8 / "model.safetensors"), load_file(fp8 / "model.safetensors")
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        rows, columns = stored[key].shape
        stored[f"{key}_scale_inv"] = scales = (1 + torch.rand(-(-rows // 24), -(-columns // 48))) / 400
        each = torch.kron(scales, torch.ones(24, 48))[:rows, :columns]
        stored[key] = (stored[key] / each).to(torch.float8_e4m3fn)
        widened[key] = stored[key].float() * each
    for tensors, folder in ((widened, plain), (stored, fp8)):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    edit(fp8 / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [24, 48]})
    assert_matches(fp8, transformers.AutoModelForCausalLM.from_pretrained(plain))
    edit(fp8 / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(InputError, match="scale_inv does not fit"):
        forked_logits(fp8)


@pytest.mark.parametrize(("rope", "context"), [({"rope_type": "dynamic"}, 1024), ({"rope_type": "longrope"}, 256)])
def test_the_context_ends_where_rope_would_change_its_angles(tmp_path, rope, context):
    long = {"original_max_position_embeddings": 256, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = rope | {"factor": 4.0, "rope_theta": 1e4} | (long if context == 256 else {})
    assert_matches(save_tiny(tmp_path, plain := tiny_model(rope_parameters=rope)), plain)
    assert tiny_engine(str(tmp_path)).generator.context == context


def save_adapter(base, folder, auto_class=transformers.AutoModelForCausalLM, **options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(auto_class.from_pretrained(base), peft.LoraConfig(r=4, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ({}, {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"v_proj": 20}}),
        ({}, {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "k_proj"]}),
        ({"architecture": "gpt2", "head_dim": ...}, {"target_modules": ["c_attn", "c_fc"], "bias": "all"}),
    ],
)
def test_an_adapter_gives_pefts_logits(tmp_path, base, options):
    adapted = save_adapter(save_tiny(tmp_path / "base", **base), tmp_path / "adapter", **options)
    assert_matches(tmp_path / "adapter", adapted, tolerance=2e-4)


def test_an_adapter_with_a_score_head_is_a_reward_model(tiny, tmp_path):
    adapted = save_adapter(tiny, tmp_path, transformers.AutoModelForTokenClassification, task_type="TOKEN_CLS")
    verifier = load_verifier(tmp_path, VerifierConfig(devices="cpu", dtype="float32"))
    (scored,) = score_solutions(verifier, None, [Labelled("Why?", ("So.",), (None,))])
    logits = adapted(torch.tensor([verifier.encode("Why?", ["So."])])).logits[0, -1]
    assert scored.step_scores == pytest.approx([logits.softmax(0)[1].item()], abs=1e-4)


def test_an_adapters_identity_covers_it_and_its_base(tmp_path):
    base, adapter = save_tiny(tmp_path / "base"), tmp_path / "adapter"
    save_adapter(base, adapter)
    models = [Model.open(base), Model.open(str(adapter))]
    assert tiny_engine(str(adapter)).generator.tokenizer.end_tokens == tiny_engine(base).generator.tokenizer.end_tokens
    edit(adapter / "adapter_config.json", lora_alpha=3)
    models.append(Model.open(str(adapter)))
    save_tiny(base, seed=1)
    models.append(Model.open(str(adapter)))
    assert len({model.identity for model in models}) == len({model.fingerprint for model in models}) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./nothing"}, "does not exist"),
        ({"num_hidden_layers": 1}, "changes model.layers.1"),
        ({"head_dim": 8}, "does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path, change, message):
    save_adapter(tiny, adapter := tmp_path / "adapter")
    if change.keys() & {"num_hidden_layers", "head_dim"}:
        change = {"base_model_name_or_path": save_tiny(tmp_path / "other", **change)}
    edit(adapter / "adapter_config.json", **change)
    with pytest.raises(InputError, match=message):
        tiny_engine(str(adapter))
