"""The architectures that the decoder runs. Each is a Llama, but for what its layers' specs say.

To add one, map its `model_type` to a function of its config and a layer's index.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LayerSpec:
    head_norms: bool = False  # an RMS norm on each query and key head
    rope: bool = True


ARCHITECTURES: dict[str, Callable[[Any, int], LayerSpec]] = {
    "llama": lambda config, index: LayerSpec(),
    "mistral": lambda config, index: LayerSpec(),
    "qwen2": lambda config, index: LayerSpec(),
    "qwen3": lambda config, index: LayerSpec(head_norms=True),
    "smollm3": lambda config, index: LayerSpec(rope=bool(config.no_rope_layers[index])),  # 1 there means RoPE
}


def layer_specs(config: Any) -> list[LayerSpec]:
    return [ARCHITECTURES[config.model_type](config, index) for index in range(config.num_hidden_layers)]
