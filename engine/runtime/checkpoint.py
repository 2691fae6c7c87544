"""Reads a checkpoint with transformers, and refuses by name what the decoder does not implement."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from branchwise.engine.errors import InputError, first_line

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# The other kinds change every angle once the sequence grows, which would spoil the keys already cached.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_config(name: str) -> Any:
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise InputError(f"The model folder {name} does not exist. Give a folder or a Hugging Face id.")
    with _loading(name):
        fields, _ = transformers.PretrainedConfig.get_config_dict(name)
        kind = fields.get("model_type")
        if kind is None:
            raise InputError(f"{name} has no config.json with a model_type. Give a transformers checkpoint.")
        if kind not in ARCHITECTURES:
            raise InputError(
                f"{name} has the unsupported architecture {kind!r}. Choose a model of type {', '.join(ARCHITECTURES)}."
            )
        config = transformers.AutoConfig.for_model(kind).from_dict(fields)
    rope = config.rope_parameters
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope['rope_type']} RoPE scaling": rope["rope_type"] not in _ROPE_TYPES,
        "partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
        "soft-capping": fields.get("attn_logit_softcapping") or fields.get("final_logit_softcapping"),
        "quantized weights": fields.get("quantization_config"),
    }
    for feature, present in unsupported.items():
        if present:
            raise InputError(f"{name} uses {feature}, which Branchwise does not implement. Choose another model.")
    return config


def context_length(name: str, config: Any, wanted: int | None, setting: str = "model.context") -> int:
    """The longest path to allow. Within its window, sliding attention is plain attention."""
    context: int = min(wanted or config.max_position_embeddings, config.max_position_embeddings)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    if slides and window and window < context:
        raise InputError(
            f"{name} uses a sliding window of {window} tokens, which Branchwise does not implement. "
            f"Set {setting}={window} to stay inside the window."
        )
    return context


def read_tokenizer(name: str, config: Any) -> Any:
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a 1", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens, and its model {config.vocab_size}. "
            "Save the model with its own tokenizer."
        )
    return tokenizer


def read_model(name: str, config: Any, auto_class: Any) -> Any:
    """The model on the CPU, in the dtype that it was saved in. Only safetensors are read: no pickle, no remote code."""
    with _loading(name):
        model, report = auto_class.from_pretrained(
            name, config=config, dtype="auto", use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} has no weights for {', '.join(missing[:3])}. It is not a {type(model).__name__}.")
    return model


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers, the hub client and safetensors share no narrower class
        remedy = (
            "Check that the folder holds a whole checkpoint with safetensors weights."
            if Path(name).is_dir()
            else "Check the id, the network and HF_TOKEN, or give a local folder."
        )
        raise InputError(f"Cannot load the model {name}: {first_line(error)} {remedy}") from error
