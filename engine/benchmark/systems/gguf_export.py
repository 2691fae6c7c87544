"""Writes a checkpoint in llama.cpp's format, so that both systems run the very same model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch

from branchwise.engine.errors import InputError
from branchwise.engine.models import checkpoint


def export(name: str, path: Path, bits: int, add_tokenizer: Callable[[Any], None] | None = None) -> None:
    """Writes matrices in 32, 16 or 8 `bits`. The benchmark feeds token ids, and so adds no tokenizer."""
    config, weights = checkpoint.read_config(name), checkpoint.Weights(name)
    plain = config.model_type in ("llama", "mistral") and config.rope_parameters["rope_type"] == "default"
    if not plain or checkpoint.is_quantized(name) or config.hidden_size % 32 or config.intermediate_size % 32:
        raise InputError(
            f"llama.cpp cannot take part: {name} is not an unquantized Llama with plain RoPE and widths divisible by "
            "32, which is all that the benchmark converts. Set bench.gguf to a GGUF file of it."
        )
    head_dim = checkpoint.head_dim(config)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    add_tokenizer(writer) if add_tokenizer else writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    sixteen = "BF16" if torch.cpu.get_capabilities().get("avx512_bf16") else "F16"  # whichever is faster
    narrow = gguf.GGMLQuantizationType[{32: "F32", 16: sixteen, 8: "Q8_0"}[bits]]
    for key in weights:
        if theirs := names.get_name(key, try_suffixes=(".weight", ".bias")):
            tensor = weights.get(key).float()
            if ".q_proj." in key or ".k_proj." in key:  # llama.cpp's RoPE pairs neighbours; transformers' pairs halves
                tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            kind = narrow if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(theirs, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
