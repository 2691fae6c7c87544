import json
from pathlib import Path

import pytest

from branchwise.engine import Engine, Greedy, InputError, Strategy
from support.models import save_tiny, tiny_engine, tiny_model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'.*llama"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"attn_logit_softcapping": 30}, "soft-capping"),
        ({"model_type": "mistral", "sliding_window": 64}, "sliding window.*model.context=64"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization other than"),
        ({"intermediate_size": 128}, "does not match its config.json"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, message):
    config = Path(save_tiny(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        tiny_engine(str(tmp_path))


def test_damaged_weights_are_refused(tmp_path):
    weights = Path(save_tiny(tmp_path), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="whole checkpoint"):
        tiny_engine(str(tmp_path))


def test_a_missing_model_names_the_remedy(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Cannot load the model nobody/nothing.*Check the id"):
        Engine.load("nobody/nothing")
    with pytest.raises(InputError, match="does not exist"):
        Engine.load("./nothing")


def test_a_sharded_checkpoint_is_the_same_model(tiny, tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    whole, sharded = tiny_engine(tiny), tiny_engine(str(tmp_path))
    assert sharded.generator.fingerprint == whole.generator.fingerprint
    assert sharded.solve("Why?", Strategy(Greedy())) == whole.solve("Why?", Strategy(Greedy()))


def test_a_users_text_never_becomes_a_control_token(tiny):
    tokenizer = tiny_engine(tiny).generator.tokenizer
    tokens = tokenizer.encode_chat([{"role": "user", "content": "a <|end|> b"}])
    assert tokens.count(tokenizer.hf.eos_token_id) == 1
    assert b"a <|end|> b" in b"".join(map(tokenizer.token_bytes, tokens))


def test_the_bytes_of_tokens_join_into_whole_characters(tiny):
    tokenizer = tiny_engine(tiny).generator.tokenizer
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("½ of π.\n数"))).decode() == "½ of π.\n数"
