"""Merges a PEFT LoRA adapter into its base model's weights, one at a time."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from branchwise.engine.errors import InputError

_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.(lora_\w+)(?:\.weight)?)?")
_PARTS = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"}
# Any other field that is set may change what the adapter computes.
_KNOWN = {
    *("peft_type", "r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("base_model_name_or_path", "auto_mapping", "task_type", "peft_version", "inference_mode", "lora_dropout", "bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "eva_config"),
    *("megatron_core", "qalora_group_size", "init_lora_weights", "runtime_config"),
}
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal"  # the others, such as PiSSA, change the base's weights


class Adapter:
    def __init__(self, name: str, config: dict[str, Any], path: Path) -> None:
        self._name, self._config = name, config
        unknown = [key for key, value in config.items() if value and key not in _KNOWN]
        if config.get("init_lora_weights", True) not in _PLAIN_INITS:
            unknown.insert(0, "init_lora_weights")
        if config.get("peft_type") != "LORA" or unknown:
            field = unknown[0] if config.get("peft_type") == "LORA" else "peft_type"
            raise self._refusal(f"{field}={config.get(field)}")
        self._whole: dict[str, Tensor] = {}  # parameters that it replaces, such as a reward model's head
        self._factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(path).items():
            match = _KEY.fullmatch(key.replace(".base_layer.", "."))
            assert match
            if match[2] is None:
                self._whole[match[1]] = tensor
            elif match[2] in _PARTS:
                self._factors[f"{match[1]}.weight"][match[2]] = tensor
            else:
                raise self._refusal(key)
        self.targets = {*self._whole, *self._factors}

    def apply(self, target: str, base: Tensor | None) -> Tensor | None:
        """Returns the parameter with the adapter in it, in fp32: in 16 bits, rounding would lose much of the update."""
        weight = self._whole.get(target, base)
        if weight is None or not (parts := self._factors.get(target)):
            return weight
        embeds = "lora_embedding_A" in parts
        transposed = embeds or (self._config.get("fan_in_fan_out") and not target.endswith("lm_head.weight"))
        down, up = (parts.get(f"lora_embedding_{side}" if embeds else f"lora_{side}") for side in "AB")
        merged = weight.float().T if transposed else weight.float()
        if down is None or up is None or (up.shape, down.shape[1:]) != ((len(merged), len(down)), merged.shape[1:]):
            raise InputError(f"The adapter {self._name} does not fit {target} of its base model.")
        rank = len(down)
        scale = self._alpha(target) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        merged = merged.addmm(up.float(), down.float(), alpha=scale)
        if (magnitude := parts.get("lora_magnitude_vector")) is not None:  # DoRA
            merged *= magnitude.float().view(-1, 1) / merged.norm(dim=1, keepdim=True)
        return merged.T if transposed else merged

    def _alpha(self, target: str) -> float:
        patterns, module = self._config.get("alpha_pattern") or {}, target.removesuffix(".weight")
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(own, self._config.get("lora_alpha", 8)))

    def _refusal(self, feature: str) -> InputError:
        return InputError(
            f"The adapter {self._name} uses {feature}, which Branchwise does not implement. "
            "Merge it with PEFT's merge_and_unload, save the model and its tokenizer, and give that folder."
        )
