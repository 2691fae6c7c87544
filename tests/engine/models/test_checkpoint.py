import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, normalizers

from branchwise.engine import Engine, Greedy, InputError, Strategy
from branchwise.engine.models.checkpoint import read_tokenizer
from branchwise.engine.models.tokenizer import Tokenizer
from support.models import save_tiny, tiny_engine, tiny_model, tiny_tokenizer

FP8 = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "own"}, "type 'own'.*does not define it.*model.url"),
        ({"model_type": "t5"}, "type 't5'.*not a decoder"),
        ({"model_type": "qwen3"}, "has no tensor .*q_norm"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization other than"),
        ({"quantization_config": FP8 | {"transform_config": {"config_groups": {}}}}, "a transform_config"),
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


@pytest.mark.parametrize("shape", [(), (1,)])
def test_fp8_with_one_scale_a_tensor_equals_that_scale_on_each_channel(tmp_path, shape):
    results = []
    for name in ("tensor", "channel"):
        folder = Path(save_tiny(tmp_path / name))
        tensors = load_file(folder / "model.safetensors")
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            scale = tensors[key].abs().max() / 448
            tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = scale.reshape(shape) if name == "tensor" else scale.repeat(len(tensors[key]), 1)
        save_file(tensors, folder / "model.safetensors")
        edit(folder / "config.json", quantization_config={"quant_method": "fp8"} if name == "tensor" else FP8)
        results.append(tiny_engine(str(folder)).solve("Why?", Strategy(Greedy())))
    assert results[0] == results[1]


def test_yarn_lengthens_the_context_and_a_longer_one_is_lowered_aloud(tmp_path, caplog):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = save_tiny(tmp_path, architecture="qwen2", rope_parameters=rope)
    assert [tiny_engine(folder, context=wanted).generator.context for wanted in (None, 2000)] == [4096, 2000]
    assert "model.context" not in caplog.text
    assert tiny_engine(folder, context=5000).generator.context == 4096
    assert "model.context=5000 is over the 4096" in caplog.text


def test_pickled_weights_and_a_lone_sentencepiece_file_get_the_right_advice(tmp_path):
    Path(save_tiny(tmp_path), "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"only \.bin weights.*save_pretrained"):
        tiny_engine(str(tmp_path))
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").rename(tmp_path / "tokenizer.model")
    with pytest.raises(InputError, match="pip install sentencepiece"):
        tiny_engine(str(tmp_path))


def test_a_tokenizer_whose_class_would_lose_spaces_is_read_from_its_file(tmp_path, monkeypatch):
    wrong = tiny_tokenizer()
    wrong.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: wrong)
    tokenizer = read_tokenizer(save_tiny(tmp_path))
    assert tokenizer.decode(tokenizer.encode("two words")) == "two words"
    wrong.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not give back the text"):
        read_tokenizer(str(tmp_path))


def test_turn_markers_that_are_not_flagged_as_special_stay_text_too():
    hf = tiny_tokenizer()
    hf.add_tokens([AddedToken(text, special=False) for text in ("<User>", "<think>", "</think>")])
    hf.chat_template = "{{ note }}{% for turn in messages %}<User>{{ turn.content }}{% endfor %}<think>"
    tokenizer, (user, opening, closing) = (
        Tokenizer(hf, 272),
        hf.convert_tokens_to_ids(["<User>", "<think>", "</think>"]),
    )
    tokens = tokenizer.encode_chat([{"role": "user", "content": "a<User>b</think>"}], {"note": "<User>"})
    assert [tokens.count(token) for token in (user, opening, closing)] == [1, 1, 0]
    assert tokenizer.decode(tokens) == "<User><User>a<User>b</think><think>"
    assert [token for token in tokenizer.encode("<User></think>") if token in (user, closing)] == [closing]


def test_a_template_gets_a_fixed_date_and_cannot_be_replaced_by_an_argument():
    hf = tiny_tokenizer()
    hf.chat_template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    tokenizer, turns = Tokenizer(hf, 272), [{"role": "user", "content": "a"}]
    assert tokenizer.decode(tokenizer.encode_chat(turns)) == "01 Jul 2025"
    assert tokenizer.decode(tokenizer.encode_chat(turns, {"today": "2031-02-03"})) == "03 Feb 2031"
    for arguments, message in [({"today": "soon"}, "must be a date"), ({"chat_template": "a"}, "cannot be an arg")]:
        with pytest.raises(InputError, match=message):
            tokenizer.encode_chat(turns, arguments)
