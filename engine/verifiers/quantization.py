"""Writes a reward model with FP8 projections, in the compressed-tensors layout that transformers and vLLM load."""

import uuid
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import nn

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write
from branchwise.engine.models import checkpoint
from branchwise.engine.models.model import Model
from branchwise.engine.verifiers.card import Card
from branchwise.engine.verifiers.formats import FORMATS
from branchwise.kernels.fp8 import quantize_rows

_HEADS = ["lm_head", *(name for form in FORMATS.values() for name in form.head)]
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_LAYOUT = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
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
    if checkpoint.read_adapter_config(source):
        raise InputError(f"{source} is an adapter. Merge it with PEFT's merge_and_unload, and quantize the result.")


def quantize(source: str, target: Path, card_id: str | None = None) -> dict[str, int]:
    """Returns the projections' bytes in FP8, scales included, and what they take in bf16. The head is left alone."""
    check_quantizable(source)
    card, parameters = Card.find(Path(source)), Model.open(source).tensors
    config, weights, skeleton = parameters.config, parameters.weights, parameters.reference
    linears = {module for module in skeleton.names if isinstance(module, nn.Linear)}
    rounded = linears.intersection(skeleton.linears(skeleton.layers))
    names = [skeleton.name(module) for module in rounded]
    names += [skeleton.name(module, key) for module in skeleton.experts for key, _ in module.named_parameters()]
    keys = {key for name in names for key in parameters.keys(name) if key.endswith(".weight")}
    ignored = dict.fromkeys([*_HEADS, *sorted(skeleton.names[module] for module in linears - rounded)])
    tensors, sizes = {}, {"fp8_bytes": 0, "bf16_bytes": 0}
    for key in weights:
        tensors[key] = original = weights.get(key)
        if key in keys and original.ndim == 2:  # the layout has no form for experts that are stored stacked
            tensors[key], tensors[f"{key}_scale"] = quantize_rows(original.float())
            sizes["fp8_bytes"] += tensors[key].nbytes + tensors[f"{key}_scale"].nbytes
            sizes["bf16_bytes"] += 2 * original.numel()
    if not sizes["fp8_bytes"]:
        raise InputError(f"{source} has no linear layers that the FP8 layout can hold. Set verifier.quantize=int8.")
    with atomic_write(target) as scratch:
        checkpoint.read_tokenizer(source, config).save_pretrained(scratch)
        config.quantization_config = _LAYOUT | {"ignore": list(ignored)}
        config.save_pretrained(scratch)
        save_file(tensors, scratch / "model.safetensors", metadata={"format": "pt"})
        if card:
            replace(card, parent=card.id, id=card_id or uuid.uuid4().hex).save(scratch)
    return sizes
