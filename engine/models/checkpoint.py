"""Reads a transformers checkpoint, and rejects any feature that the decoder does not implement, naming it.

Only JSON, tokenizer files and safetensors are read: no pickle, and no code from the checkpoint.
"""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, has_file

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.models.architectures import ARCHITECTURES

log = logging.getLogger(__name__)

# The other types change every angle as the sequence grows, which would invalidate the cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_PICKLES = "pytorch_model.bin.index.json", "pytorch_model.bin"
_SAMPLE = "a b 1"


def read_config(name: str) -> Any:
    with loading(name):
        fields = _read_json(name, "config.json")
        kind = fields.get("model_type")
        if kind not in ARCHITECTURES:
            raise InputError(
                f"{name} has the unsupported architecture {kind!r}. Choose a model of type {', '.join(ARCHITECTURES)}, "
                "or run it on a server and set model.url."
            )
        config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    rope, quantization = config.rope_parameters, fields.get("quantization_config") or {}
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"{rope['rope_type']} RoPE scaling": rope["rope_type"] not in _ROPE_TYPES,
        "partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
        "soft-capping": fields.get("attn_logit_softcapping") or fields.get("final_logit_softcapping"),
        **(_quantization_features(quantization) if quantization else {}),
    }
    for feature, present in unsupported.items():
        if present:
            raise InputError(f"{name} uses {feature}, which Branchwise does not implement. Choose another model.")
    return config


def _quantization_features(config: dict[str, Any]) -> dict[str, Any]:
    """The kernels take FP8 weights with a scale for each output channel, or one for the whole tensor."""
    groups = (config.get("config_groups") or {}).values()
    strategies = {(group.get("weights") or {}).get("strategy") for group in groups}
    is_fp8 = config.get("format") == "float-quantized" or config.get("quant_method") == "fp8"
    return {
        f"quantization other than FP8 ({config.get('format') or config.get('quant_method')})": not is_fp8,
        "block-wise FP8": config.get("weight_block_size") or strategies - {"channel", "tensor", None},
        "a transform_config, which rotates its weights": config.get("transform_config"),
    }


def head_dim(config: Any) -> int:
    """Returns the head dimension, which Qwen2's config leaves out."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def is_quantized(name: str) -> bool:
    return bool(getattr(read_config(name), "quantization_config", None))


def context_length(name: str, config: Any, wanted: int | None, setting: str = "model.context") -> int:
    """Returns the longest path to allow. Within its window, sliding-window attention is plain attention."""
    longest, rope = config.max_position_embeddings, config.rope_parameters
    if rope["rope_type"] == "yarn":  # publishers say to add it to config.json, and leave the old length there
        longest = max(longest, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", longest)))
    if wanted and wanted > longest:
        log.warning("%s=%d is over the %d tokens that %s can take, so it is lowered.", setting, wanted, longest, name)
    context: int = min(wanted or longest, longest)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    if slides and window and window < context:
        raise InputError(
            f"{name} uses a sliding window of {window} tokens, which Branchwise does not implement. "
            f"Set {setting}={window} to stay inside the window."
        )
    return context


def read_tokenizer(name: str, config: Any = None) -> Any:
    with loading(name):
        try:
            options = {"config": config, "trust_remote_code": False, "mistral_format": False}
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        except (ValueError, ImportError):
            if _has(name, "tokenizer.json") or not _has(name, "tokenizer.model"):
                raise
            raise InputError(
                f"{name} has a tokenizer.model and no tokenizer.json, and cannot be read as it is. "
                "Run `pip install sentencepiece protobuf`, or add the publisher's tokenizer.json."
            ) from None
        # transformers can choose a class that rebuilds the tokenizer wrongly, as for R1-Distill-Llama.
        if not _round_trips(tokenizer) and _has(name, "tokenizer.json"):
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    if not tokenizer.encode(_SAMPLE, add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    if not _round_trips(tokenizer):
        raise InputError(f"The tokenizer of {name} does not give back the text that it encodes. Save it again.")
    return tokenizer


def _round_trips(tokenizer: Any) -> bool:
    if not hasattr(tokenizer, "backend_tokenizer"):  # as with mistral-common, which cannot encode a control token
        return False
    return bool(tokenizer.decode(tokenizer.encode(_SAMPLE, add_special_tokens=False)).strip() == _SAMPLE)


def read_generation_config(name: str) -> dict[str, Any]:
    with loading(name):
        return _read_json(name, "generation_config.json", optional=True)


def read_text_config(name: str) -> dict[str, Any]:
    """Returns the language model's fields of config.json, whatever the architecture."""
    with loading(name):
        fields = _read_json(name, "config.json", optional=True)
    return fields | (fields.get("text_config") or {})


def read_end_tokens(name: str, tokenizer: Any) -> frozenset[int]:
    ends = (read_text_config(name) | read_generation_config(name)).get("eos_token_id")
    return frozenset({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})


class Weights:
    """A checkpoint's tensors, read one at a time, so that loading never holds two copies of a model."""

    def __init__(self, name: str) -> None:
        self.name = name
        with loading(name):
            index = _read_json(name, "model.safetensors.index.json", optional=True)
            single = index or find_file(name, "model.safetensors")
            if not single and _has(name, *_PICKLES):
                raise InputError(
                    f"{name} has only .bin weights, which are pickles, and Branchwise reads none. If you trust them, "
                    "convert them once: load the model in transformers, call save_pretrained(FOLDER) on it and on its "
                    "tokenizer, and give that folder."
                )
            shards = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
            self.paths = [Path(str(cached_file(name, shard))) for shard in shards]
            files = [safe_open(path, "pt") for path in self.paths]
        self._files = {key: file for file in files for key in file.keys()}  # noqa: SIM118

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._files))

    def shape(self, key: str) -> tuple[int, ...]:
        if key not in self:
            raise InputError(f"{self.name} has no tensor {key}. It is damaged, or another kind of model.")
        return tuple(self._files[key].get_slice(key).get_shape())

    def get(self, key: str, *shape: int) -> Tensor:
        """Reads a tensor, and checks any `shape` given, since the kernels do not."""
        if (found := self.shape(key)) != shape and shape:
            raise InputError(f"{self.name} does not match its config.json: {key} has shape {found}, not {shape}.")
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor

    def parameters(self, *prefixes: str) -> int:
        keys = [key for key in self if key.startswith(prefixes) and key.endswith((".weight", ".bias"))]
        return sum(math.prod(self.shape(key)) for key in keys)

    def fingerprint(self) -> str:
        """Hashes a sample of each weight, to identify a backbone whatever its name, folder or stored precision."""
        digest = blake2b(digest_size=8)
        for weight in (self.get(key).flatten() for key in self if key.startswith("model.")):
            digest.update(weight[:: max(1, len(weight) // 1021)].bfloat16().float().numpy().tobytes())
        return digest.hexdigest()


def read_model(name: str, auto_class: Any, **options: Any) -> Any:
    """Loads the stock transformers model, for training and as a benchmark peer."""
    with loading(name):
        return auto_class.from_pretrained(name, use_safetensors=True, trust_remote_code=False, **options)


@contextmanager
def loading(name: str) -> Iterator[None]:
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise InputError(f"The model folder {name} does not exist. Give a folder or a Hugging Face id.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers, the hub client and safetensors share no narrower class
        remedy = (
            "Check that the folder holds a whole checkpoint, with safetensors weights."
            if Path(name).is_dir()
            else "Check the id, the network and HF_TOKEN, or give a local folder."
        )
        raise InputError(f"Cannot load the model {name}: {first_line(error).rstrip('.')}. {remedy}") from error


def find_file(name: str, file: str) -> Path | None:
    """Downloads it if need be."""
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def _has(name: str, *files: str) -> bool:
    """Says whether the checkpoint has any of the files, and downloads none."""
    return any(has_file(name, file) for file in files)


def _read_json(name: str, file: str, optional: bool = False) -> dict[str, Any]:
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=not optional)
    if path is None and not optional:
        raise FileNotFoundError(f"it has no {file}")
    return dict(json.loads(Path(path).read_bytes())) if path else {}
