"""Writes a reward model with FP8 projections, in the compressed-tensors layout that transformers and vLLM load."""

import re
import uuid
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write
from branchwise.engine.models import checkpoint
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.formats import FORMATS
from branchwise.kernels.fp8 import quantize_rows

_PROJECTION = re.compile(r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj\.weight")
_HEADS = ["lm_head", *(name for form in FORMATS.values() for name in form.head)]
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_LAYOUT = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": _HEADS,
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**_E4M3, "strategy": "channel", "dynamic": False},
            "input_activations": {**_E4M3, "strategy": "token", "dynamic": True},
        }
    },
}


def check_quantizable(source: str) -> None:
    card = Card.find(Path(source))
    if card and card.kind == "head":
        raise InputError("A head is never quantized: it is a few kilobytes. Choose verifier=prm or verifier=orm.")
    if checkpoint.is_quantized(source):
        raise InputError(f"{source} is quantized already. Give the original.")


def quantize(source: str, target: Path, card_id: str | None = None) -> dict[str, int]:
    """Returns the projections' bytes in FP8, scales included, and what they take in bf16. The head is left alone."""
    check_quantizable(source)
    card, config, weights = Card.find(Path(source)), checkpoint.read_config(source), checkpoint.Weights(source)
    tensors, sizes = {}, {"fp8_bytes": 0, "bf16_bytes": 0}
    for key in weights:
        tensors[key] = original = weights.get(key)
        if _PROJECTION.fullmatch(key):
            tensors[key], tensors[f"{key}_scale"] = quantize_rows(original.float())
            sizes["fp8_bytes"] += tensors[key].nbytes + tensors[f"{key}_scale"].nbytes
            sizes["bf16_bytes"] += 2 * original.numel()
    with atomic_write(target) as scratch:
        checkpoint.read_tokenizer(source, config).save_pretrained(scratch)
        config.quantization_config = _LAYOUT
        config.save_pretrained(scratch)
        save_file(tensors, scratch / "model.safetensors", metadata={"format": "pt"})
        if card:
            replace(card, parent=card.id, id=card_id or uuid.uuid4().hex).save(scratch)
    return sizes
