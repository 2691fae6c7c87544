"""Reads a transformers checkpoint, or a PEFT adapter and its base.

Only JSON, tokenizer files and safetensors are read: no pickle, and no code from the checkpoint.
"""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, has_file

from branchwise.engine.errors import InputError, first_line

log = logging.getLogger(__name__)

SCORE_HEADS = "score.", "v_head."  # where reward models keep theirs

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HUB_SECONDS = 30  # for which the hub's latest commit is taken to stay the same
_ROOT_FILES = "config.json", _ADAPTER_CONFIG
_INDEX = "model.safetensors.index.json"
_PICKLES = "pytorch_model.bin.index.json", "pytorch_model.bin"
_SAMPLE = "a b 1"


def read_config(name: str, whole: bool = False) -> Any:
    """Returns the language model's config, or the `whole` one, in which a multimodal model wraps that."""
    with loading(name):
        fields = json.loads((path := _require_file(base_of(name), "config.json")).read_bytes())
        if (kind := str(fields.get("model_type"))) not in transformers.CONFIG_MAPPING:
            raise refusal(name, kind, f"transformers {transformers.__version__} does not define it")
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        config.name_or_path = ""  # a model is the same in any folder
    if quantization := fields.get("quantization_config"):
        method = quantization.get("format") or quantization.get("quant_method")
        if method != "float-quantized" and quantization.get("quant_method") != "fp8":
            raise refusal(name, kind, f"it uses quantization other than FP8 ({method})")
        if quantization.get("transform_config"):
            raise refusal(name, kind, "it has a transform_config, which rotates its weights")
    return config if whole else config.get_text_config()


def refusal(name: str, kind: str, reason: str) -> InputError:
    return InputError(
        f"Branchwise cannot run {name}, a model of type {kind!r}, by itself: {reason}. "
        "Run it on a server, such as vLLM or llama.cpp, and set model.url."
    )


def read_adapter_config(name: str) -> dict[str, Any]:
    """Returns nothing unless `name` is a PEFT adapter."""
    with loading(name):
        return _read_json(name, _ADAPTER_CONFIG, optional=True)


def base_of(name: str) -> str:
    """Returns the checkpoint that has the config and the weights: an adapter's base, or else `name` itself."""
    adapter = read_adapter_config(name)
    if not adapter or (find_file(name, "config.json") and _has(name, "model.safetensors", _INDEX)):
        return name
    if not (base := adapter.get("base_model_name_or_path")) or not isinstance(base, str):
        raise InputError(f"The adapter {name} names no base model. Set base_model_name_or_path in {_ADAPTER_CONFIG}.")
    if read_adapter_config(base):
        raise InputError(f"The base of the adapter {name}, {base}, is an adapter too. Merge that one with PEFT first.")
    return base


def tokenizer_source(name: str) -> str:
    """Returns the checkpoint that has the tokenizer. An adapter may bring its own."""
    base = base_of(name)
    return name if base == name or _has(name, "tokenizer.json", "tokenizer.model", "vocab.json") else base


def head_dim(config: Any) -> int:
    """Returns the head dimension, which Qwen2's config leaves out."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def is_quantized(name: str) -> bool:
    return bool(getattr(read_config(name, whole=True), "quantization_config", None))


def context_length(name: str, config: Any, wanted: int | None, setting: str = "model.context") -> int:
    """Returns the longest path to allow."""
    longest, ropes = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    for rope in [ropes] if "rope_type" in ropes else filter(None, ropes.values()):  # or one for each type of layer
        original = rope.get("original_max_position_embeddings", longest)
        if rope["rope_type"] == "yarn":  # publishers say to add it to config.json, and leave the old length there
            longest = max(longest, int((rope.get("factor") or 1) * original))
        elif rope["rope_type"] == "longrope":  # past this it changes every angle, which would invalidate cached keys
            longest = original
    longest = min(longest, getattr(config, "attention_chunk_size", None) or longest)  # one chunk is plain attention
    if getattr(config, "attn_temperature_tuning", False):  # `Skeleton` leaves out this scale, which is 1 until here
        longest = min(longest, config.floor_scale - 1)
    if wanted and wanted > longest:
        log.warning("%s=%d is over the %d tokens that %s can take, so it is lowered.", setting, wanted, longest, name)
    return int(min(wanted or longest, longest))


def read_tokenizer(name: str, config: Any = None) -> Any:
    with loading(name := tokenizer_source(name)):
        try:
            options = {"config": config, "trust_remote_code": False, "mistral_format": False}
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=_revision(name), **options)
        except (ValueError, ImportError):
            if _has(name, "tokenizer.json") or not _has(name, "tokenizer.model"):
                raise
            raise InputError(
                f"{name} has a tokenizer.model and no tokenizer.json, and cannot be read as it is. "
                "Run `pip install sentencepiece protobuf`, or add the publisher's tokenizer.json."
            ) from None
        # transformers can choose a class that rebuilds the tokenizer wrongly, as for R1-Distill-Llama.
        if not _round_trips(tokenizer) and _has(name, "tokenizer.json"):
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, revision=_revision(name))
    if not tokenizer.encode(_SAMPLE, add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer into the same folder.")
    if not _round_trips(tokenizer):
        raise InputError(f"The tokenizer of {name} does not give back the text that it encodes. Save it again.")
    return tokenizer


def _round_trips(tokenizer: Any) -> bool:
    if not hasattr(tokenizer, "backend_tokenizer"):  # as with mistral-common, which cannot encode a control token
        return False
    tokens = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    return bool(tokenizer.decode(tokens, clean_up_tokenization_spaces=False).strip() == _SAMPLE)


def read_generation_config(name: str) -> dict[str, Any]:
    with loading(name):
        own, base = (_read_json(each, "generation_config.json", optional=True) for each in (name, base_of(name)))
    return own or base


def read_text_config(name: str) -> dict[str, Any]:
    """Returns the language model's fields of config.json, whatever the architecture."""
    with loading(name):
        fields = _read_json(base_of(name), "config.json", optional=True)
    return fields | (fields.get("text_config") or {})


def read_end_tokens(name: str, tokenizer: Any) -> frozenset[int]:
    ends = (read_text_config(name) | read_generation_config(name)).get("eos_token_id")
    return frozenset({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})


class Weights:
    """A checkpoint's stored tensors. Each is mapped for as long as it is used, so loading never holds a model twice."""

    def __init__(self, name: str) -> None:
        self.name, base = name, base_of(name)
        with loading(base):
            single = find_file(base, "model.safetensors")  # as in transformers, it overrules an index
            index = {} if single else _read_json(base, _INDEX, optional=True)
            if not (single or index) and _has(base, *_PICKLES):
                raise InputError(
                    f"{base} has only .bin weights, which are pickles, and Branchwise reads none. If you trust them, "
                    "convert them once: load the model in transformers, call save_pretrained(FOLDER) on it and on its "
                    "tokenizer, and give that folder."
                )
            shards = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
            self.paths = [_require_file(base, shard) for shard in shards]
        with loading(name):
            self.adapter = _require_file(name, _ADAPTER_WEIGHTS) if read_adapter_config(name) else None
            self._versions = self._current_versions()
            self._files = {key: path for path in self.paths for key in safe_open(path, "pt").keys()}  # noqa: SIM118

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._files))

    def get(self, key: str) -> Tensor:
        if key not in self:
            raise InputError(f"{self.name} has no tensor {key}. It is damaged, or another kind of model.")
        with loading(self.name):
            tensor: Tensor = safe_open(self._files[key], "pt").get_tensor(key)
        return tensor

    def fingerprint(self) -> str:
        """Hashes a sample of each weight, to identify a backbone whatever its name, folder or stored precision."""
        digest, keys = blake2b(digest_size=8), [key for key in self if key.startswith("model.")]
        for weight in (self.get(key).flatten() for key in keys or self):
            digest.update(weight[:: max(1, len(weight) // 1021)].bfloat16().float().numpy().tobytes())
        if self.adapter:
            digest.update(self.adapter.read_bytes())
            config = read_adapter_config(self.name)
            digest.update(
                json.dumps([config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]).encode()
            )
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        with loading(self.name):
            if self._current_versions() != self._versions:
                raise InputError(f"The files of {self.name} changed while it was loading. Try again.")

    def _current_versions(self) -> list[tuple[int, ...]]:
        return [file_version(path) for path in (*self.paths, self.adapter) if path]


def file_version(path: Path) -> tuple[int, ...]:
    """Returns numbers that change whenever the file does."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
    """Returns a checkpoint's file, if it has one, and downloads it if need be."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    found = cached_file(name, file, revision=_revision(name), _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _revision(name: str) -> str:
    """Pins a hub id's files to one commit, at which the hub's client answers from its cache with no request."""
    return "main" if Path(name).is_dir() else _latest_commit(name, time.monotonic() // _HUB_SECONDS)


@lru_cache(maxsize=64)
def _latest_commit(name: str, period: float) -> str:
    files = (cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in _ROOT_FILES)
    return next((Path(file).parent.name for file in files if file), "main")


def _require_file(name: str, file: str) -> Path:
    if (path := find_file(name, file)) is None:
        raise FileNotFoundError(f"it has no {file}")
    return path


def _has(name: str, *files: str) -> bool:
    """Says whether the checkpoint has any of the files, and downloads none."""
    return any(has_file(name, file, revision=_revision(name)) for file in files)


def _read_json(name: str, file: str, optional: bool = False) -> dict[str, Any]:
    path = find_file(name, file) if optional else _require_file(name, file)
    return dict(json.loads(path.read_bytes())) if path else {}
