import pytest
import torch
from safetensors.torch import load_file

from branchwise.engine import InputError, KVConfig, VerifierConfig, load_verifier
from branchwise.engine.verifiers.gate import agreement
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.engine.verifiers.quantization import quantize
from support.labels import learnable
from support.reward_models import save_trl, trl_scores

CONFIG = VerifierConfig(devices="cpu", kv=KVConfig(256))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    original = save_trl(folder / "original", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    return original, folder / "fp8", quantize(original, folder / "fp8")


def test_projections_are_e4m3_on_disk_and_in_memory_and_the_head_is_untouched(pair):
    original, fp8, sizes = pair
    before, after = load_file(f"{original}/model.safetensors"), load_file(fp8 / "model.safetensors")
    assert {key for key in after if after[key].dtype == torch.float8_e4m3fn} == {
        key for key in before if "_proj" in key
    }
    assert torch.equal(after["score.weight"], before["score.weight"])
    on_disk = sum(tensor.nbytes for key, tensor in after.items() if "_proj" in key)
    in_memory = load_verifier(fp8, CONFIG).runtime.executor.decoder.projection_bytes
    assert on_disk == in_memory == sizes["fp8_bytes"] <= 0.52 * sizes["bf16_bytes"]


def test_scores_follow_the_originals_and_transformers_loads_the_checkpoint(pair):
    rows = learnable(6)
    before, after = (
        [each.step_scores for each in score_solutions(load_verifier(folder, CONFIG), None, rows)] for folder in pair[:2]
    )
    found = agreement(before, after)
    assert found["spearman"] > 0.9  # random weights; a trained model does better
    assert 0 < found["mean_drift"] < 0.05
    assert trl_scores(pair[1], rows[0].question, rows[0].steps) == pytest.approx(after[0], abs=0.02)


def test_a_quantized_model_is_not_quantized_again(pair, tmp_path):
    with pytest.raises(InputError, match="quantized already"):
        quantize(str(pair[1]), tmp_path / "again")


def test_experts_are_quantized_and_their_router_is_not(tmp_path):
    original = save_trl(tmp_path / "original", architecture="mixtral", num_local_experts=2, num_experts_per_tok=2)
    quantize(original, tmp_path / "fp8")
    stored = load_file(tmp_path / "fp8/model.safetensors")
    rounded = {key for key, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn}
    assert rounded == {key for key in stored if key.endswith(".weight") and ("_proj" in key or "experts" in key)}
    before, after = (
        [each.step_scores for each in score_solutions(load_verifier(folder, CONFIG), None, learnable(6))]
        for folder in (original, tmp_path / "fp8")
    )
    assert 0 < agreement(before, after)["mean_drift"] < 0.05
