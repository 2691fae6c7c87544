"""A model as transformers defines it, on the meta device, and where its parts are. Importing this takes seconds."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from branchwise.engine.errors import UnsupportedModelError, first_line

_LAYER_NUMBER = re.compile("layer_(id|index|num)")


class Skeleton:
    """`model` is the causal language model, and `body` its text decoder: embeddings, `layers` and the last norm.

    The modules of `head` follow the body. A multimodal model's other encoders are in neither, and are never loaded.
    """

    def __init__(self, config: Any) -> None:
        classes = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
        mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        found = [auto for auto, mapping in zip(classes, mappings, strict=True) if type(config) in mapping]
        if not found or config.is_encoder_decoder:
            raise UnsupportedModelError("it is not a decoder of text")
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}
        try:
            with torch.device("meta"):
                self.model: Any = found[0].from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()
        except Exception as error:  # a model's constructor can raise anything
            raise UnsupportedModelError(f"transformers cannot build it ({first_line(error)})") from error
        self.model.to("meta")  # the context misses some constructors, and `fill` would never read their parameters
        self.names: dict[nn.Module, str] = {module: name for name, module in self.model.named_modules()}
        self.body: Any = _find_body(self.model)
        self.layers = find_layers(self.body)
        self.head = [part for part in self.model.children() if self.body not in part.modules()]
        self.experts: list[Any] = [module for module in self.layers.modules() if hasattr(module, "is_concatenated")]
        for module in self.layers.modules():
            if hasattr(module, "attn_temperature_tuning"):  # it counts a pass's rows. The context ends before it acts
                module.attn_temperature_tuning = False  # type: ignore[assignment]
        # Nearly all recurrent layers start with a convolution. The parity check finds the others.
        if any(isinstance(module, nn.Conv1d) for module in self.layers.modules()):
            raise UnsupportedModelError("it has recurrent layers, whose state cannot be shared in pages")

    def name(self, module: nn.Module, parameter: str = "weight") -> str:
        return f"{self.names[module]}.{parameter}"

    def linears(self, within: nn.Module) -> Iterator[Any]:
        """Yields the linear layers, but for those beside experts: a router's rounding would change its choice."""
        for parent in within.modules():
            children = list(parent.children())
            if not any(child in self.experts for child in children):
                yield from filter(is_linear, children)

    def routers(self, within: nn.Module) -> Iterator[Any]:
        """Yields the modules beside experts that hold a matrix."""
        for parent in within.modules():
            if any(child in self.experts for child in parent.children()):
                yield from (
                    each for each in parent.children() if getattr(getattr(each, "weight", None), "ndim", 0) == 2
                )

    def parameters(self, active: bool) -> int:
        """Counts the body's parameters and an untied head's. Of the experts, only those a token uses are `active`."""
        total = sum(parameter.numel() for parameter in self.body.parameters())
        if not getattr(self.model.config, "tie_word_embeddings", False):
            total += sum(parameter.numel() for parameter in self.model.get_output_embeddings().parameters())
        for module in self.experts if active else ():
            count, size = len(module.down_proj), sum(parameter.numel() for parameter in module.parameters())
            total -= size // count * (count - self.top_k)
        return int(total)

    def kinds(self) -> list[int]:
        """Returns the index of the first layer of each kind."""
        types = getattr(self.body.config, "layer_types", None)
        first: dict[str, int] = {}
        for index, layer in enumerate(self.layers):
            switches = [
                (name, value)
                for module in layer.modules()
                for name, value in vars(module).items()
                if isinstance(value, int | str | None) and not _LAYER_NUMBER.search(name)
            ]
            first.setdefault(repr((types and types[index], layer, switches)), index)
        return list(first.values())

    def keep(self, layers: Collection[int], outputs: int = 0) -> "Bypass":
        """Makes every other layer pass its input on, and drops its weights."""
        bypass = Bypass(outputs)
        self.layers[min(layers)].register_forward_hook(bypass.learn)
        for index, layer in enumerate(self.layers):
            if index not in layers:
                replace_forward(layer, bypass, torch.device("cpu"), torch.float32)
        return bypass

    def fill(self, within: nn.Module, read: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype) -> None:
        """Gives a value to each parameter and buffer that is still on the meta device."""
        exact = self.model._keep_in_fp32_modules_strict or ()
        for module in within.modules():
            self.compute_buffers(module, device)
            for key, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if empty.is_meta and key not in module._non_persistent_buffers_set:
                    value = read(name := self.name(module, key))
                    wanted = torch.float32 if any(part in name for part in exact) else dtype
                    value = value.to(device, wanted if value.is_floating_point() else value.dtype, copy=True)
                    setattr(module, key, nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value)
            if isinstance(module, nn.Embedding) and (module.padding_idx or 0) >= len(module.weight):
                module.padding_idx = None

    @torch.no_grad()
    def compute_buffers(self, module: nn.Module, device: torch.device) -> None:
        """Computes the buffers that no checkpoint stores, in fp32: in bf16 RoPE's angle at 1,000 is off by a radian."""
        buffers = module.named_buffers(recurse=False)
        empty = {key: each for key, each in buffers if each.is_meta and key in module._non_persistent_buffers_set}
        for key, buffer in empty.items():
            setattr(module, key, torch.zeros_like(buffer, device=device))
        if empty:  # `_init_weights` would draw the module's parameters too, so it gets a copy whose own are empty
            stand_in: Any = copy.copy(module)
            stand_in._parameters = {
                key: each if each is None else each.to("meta") for key, each in module._parameters.items()
            }
            self.body._init_weights(stand_in)

    @cached_property
    def top_k(self) -> int:
        config = self.body.config
        holders = *self.layers.modules(), config
        names = "top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
        stated = (vars(holder).get(name) for holder in holders for name in names)
        if not (count := next(filter(None, stated), None)):
            raise UnsupportedModelError("it does not say how many experts a token uses")
        return int(count)


@dataclass
class Bypass:
    """Stands in for a layer, and returns its input in the form that the family's layers return theirs."""

    outputs: int  # the length of that tuple, or 0 for a bare tensor

    def learn(self, _: nn.Module, __: Any, output: Any) -> None:
        self.outputs = 0 if isinstance(output, Tensor) else len(output)

    def __call__(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        return (hidden, *[None] * (self.outputs - 1)) if self.outputs else hidden


def _find_body(model: Any) -> nn.Module:
    """Returns the module that holds both the token embeddings and a list of layers."""
    embeddings = model.get_input_embeddings()
    for module in model.modules():
        children = list(module.children())
        if embeddings in children and any(isinstance(child, nn.ModuleList) and len(child) for child in children):
            return cast(nn.Module, module)
    raise UnsupportedModelError("it is not a plain stack of layers")


def find_layers(body: Any) -> nn.ModuleList:
    """Returns the list of modules that holds most of a decoder's parameters."""
    lists = [module for module in body.children() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def is_linear(module: nn.Module) -> bool:
    """Other subclasses of `nn.Linear`, such as routers, do more than multiply."""
    return isinstance(module, Conv1D) or (isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear"))


def replace_forward(module: nn.Module, forward: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> None:
    """The module's weights become one NaN, so that code which reads them in place of calling it fails the check."""
    module.forward = forward
    nan = torch.full((), torch.nan, device=device, dtype=dtype)
    for part in module.modules():
        for key, empty in list(part.named_parameters(recurse=False)):
            setattr(part, key, nn.Parameter(nan.expand(empty.shape), False))
        for key, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, key, nan.expand(buffer.shape))
