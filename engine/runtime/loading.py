"""Turns a checkpoint into a generator that is ready to run."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import torch
import transformers

from branchwise.engine.errors import InputError, require_positive
from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.store import KVConfig, KVStore
from branchwise.engine.runtime import checkpoint
from branchwise.engine.runtime.codec import Codec
from branchwise.engine.runtime.decoder import Decoder
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.runtime.runtime import Runtime

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class ModelConfig:
    """`dtype` is that of the arithmetic and the KV: by default float32 on a CPU and bfloat16 on a GPU."""

    name: str
    dtype: str = "auto"
    devices: str = "auto"
    context: int | None = None
    batch_tokens: int = 384

    def __post_init__(self) -> None:
        require_positive("model", context=self.context, batch_tokens=self.batch_tokens)
        if self.dtype not in ("auto", *_DTYPES):
            raise InputError(f"model.dtype must be auto, {', '.join(_DTYPES)}, not {self.dtype!r}.")

    def placement(self) -> tuple[torch.device, torch.dtype]:
        gpus = torch.cuda.device_count()
        choices = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
        if self.devices not in choices:
            raise InputError(f"model.devices={self.devices} is not on this machine. Choose from {', '.join(choices)}.")
        device = torch.device(("cuda" if gpus else "cpu") if self.devices == "auto" else self.devices)
        return device, _DTYPES.get(self.dtype, torch.bfloat16 if device.type == "cuda" else torch.float32)


def load_generator(model: ModelConfig, kv: KVConfig) -> Generator:
    device, dtype = model.placement()
    config = checkpoint.read_config(model.name)
    context = checkpoint.context_length(model.name, config, model.context)
    tokenizer = checkpoint.read_tokenizer(model.name, config)
    stock = checkpoint.read_model(model.name, config, transformers.AutoModelForCausalLM)
    decoder = Decoder(stock.model, device, dtype)
    ends = stock.generation_config.eos_token_id
    end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    return Generator(
        name=model.name,
        fingerprint=fingerprint(stock),
        runtime=build_runtime(decoder, stock.lm_head, kv, model.batch_tokens),
        codec=Codec(tokenizer, frozenset(end_tokens)),
        context=context,
        parameters=stock.num_parameters(),
        layers=decoder.kv_shape.layers,
        kv_heads=decoder.kv_shape.kv_heads,
    )


def build_runtime(decoder: Decoder, head: Any, kv: KVConfig, batch_tokens: int) -> Runtime:
    logits = decoder.fuse(head)  # before the pool is sized from the memory that is left
    pages = kv.pool_pages(decoder.kv_shape, decoder.device)
    store = KVStore(decoder.kv_shape, pages, kv.page_size, decoder.device)
    return Runtime(ModelExecutor(decoder, logits, store), TreeCache(pages, kv.page_size), batch_tokens)


def fingerprint(model: Any) -> str:
    """Tells checkpoints apart by a sample of each weight, whatever their name, folder or stored precision."""
    digest = blake2b(digest_size=8)
    for _, weight in sorted(model.named_parameters()):
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 1021)]
        digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()
