"""A model's parameters, read one at a time under the names that transformers gives them.

A checkpoint may store them otherwise: under older names, an expert at a time, in FP8, tied, or with an adapter beside.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.models import checkpoint
from branchwise.engine.models.adapter import Adapter
from branchwise.kernels.fp8 import E4M3

if TYPE_CHECKING:
    from branchwise.engine.models.skeleton import Skeleton

_Sources = list[tuple[str, str | None]]  # stored keys, each with the pattern of the converter that takes it, if any


class Parameters:
    """It imports transformers' model code, which takes seconds, only when a parameter is first asked for."""

    def __init__(self, name: str) -> None:
        self.name, self.config = name, checkpoint.read_config(name, whole=True)
        self.weights = checkpoint.Weights(name)
        self.adapter: Adapter | None = None
        self._tokens: list[int] | None = None
        if self.weights.adapter:
            with checkpoint.loading(name):
                self.adapter = Adapter(name, checkpoint.read_adapter_config(name), self.weights.adapter)

    def skeleton(self) -> "Skeleton":
        """Builds a new one, for passes to change."""
        from branchwise.engine.models.skeleton import Skeleton

        return Skeleton(self.config)

    @cached_property
    def reference(self) -> "Skeleton":
        """A skeleton that stays as transformers built it."""
        return self.skeleton()

    def narrowed(self, tokens: Sequence[int]) -> Self:
        """Returns a copy whose vocabulary is only these tokens."""
        narrow = copy.copy(self)
        narrow._tokens = list(tokens)
        return narrow

    def __contains__(self, name: str) -> bool:
        """Says whether the model has such a parameter, be it stored or not."""
        return name in self._shapes

    def get(self, name: str) -> Tensor:
        """Returns a parameter in the precision that it is stored in, but for FP8, which is widened."""
        tensor = self._convert(name) if name in self._sources else None
        if self.adapter and name in self._adapted:
            tensor = self.adapter.apply(self._adapted[name], tensor)
        if tensor is None:
            raise InputError(f"{self.name} has no tensor {name}. It is damaged, or another kind of model.")
        tensor, model = self._checked(name, tensor), self.reference.model
        tables = (self.reference.names[each] for each in (model.get_input_embeddings(), model.get_output_embeddings()))
        return tensor[self._tokens] if self._tokens and name.rpartition(".")[0] in tables else tensor

    def extra(self, key: str) -> Tensor | None:
        """Returns a tensor that is no part of the language model, such as a reward model's head."""
        stored = self.weights.get(key) if key in self.weights else None
        return self.adapter.apply(key, stored) if self.adapter else stored

    def keys(self, name: str) -> list[str]:
        """Returns the stored keys that make up a parameter."""
        return [key for key, _ in self._sources.get(name, ())]

    def is_fp8(self, name: str) -> bool:
        return any(self._scale_key(key) for key in self.keys(name))

    def fp8(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Returns a matrix and a scale for each of its rows, if it is stored in FP8 in a form that the kernels take."""
        (key, pattern), *_ = self._sources.get(name) or [("", None)]
        if pattern or self._tokens or name in self._adapted or not (scale_key := self._scale_key(key)):
            return None
        weight, scale = self.weights.get(key), self.weights.get(scale_key)
        if weight.dtype != E4M3 or weight.ndim != 2 or not (scale.numel() == 1 or scale.shape == (len(weight), 1)):
            return None
        return self._checked(name, weight), scale.reshape(-1, 1).expand(len(weight), 1)

    @cached_property
    def _shapes(self) -> dict[str, Tensor]:
        return dict(self.reference.model.state_dict())

    @cached_property
    def _transforms(self) -> list[Any]:
        from transformers.conversion_mapping import get_model_conversion_mapping

        return get_model_conversion_mapping(self.reference.model)

    @cached_property
    def _sources(self) -> dict[str, _Sources]:
        from transformers.core_model_loading import dot_natural_key

        sources: dict[str, _Sources] = defaultdict(list)
        scales = {self._scale_key(key) for key in self.weights}
        for key in sorted(set(self.weights) - scales, key=dot_natural_key):
            name, pattern = self._rename(key)
            targets = self._converter(pattern).target_patterns if pattern else [name]
            for target in targets:  # a converter that splits a tensor names only its first part
                sources[name.replace(targets[0], target)].append((key, pattern))
        for pair in self.reference.model.all_tied_weights_keys.items():
            for missing, stored in (pair, pair[::-1]):  # if both are stored, each keeps its own, as in transformers
                if stored in sources:
                    sources.setdefault(missing, sources[stored])
        return dict(sources)

    @cached_property
    def _adapted(self) -> dict[str, str]:
        """The adapter's name for each parameter that it changes."""
        names = {self._rename(target): target for target in (self.adapter.targets if self.adapter else ())}
        for (name, pattern), target in names.items():
            if pattern or (name not in self and not target.startswith(checkpoint.SCORE_HEADS)):
                raise InputError(
                    f"The adapter {self.name} changes {target}, which is no parameter of its base model as "
                    "transformers builds it. Check its base_model_name_or_path, or merge it with PEFT first."
                )
        return {name: target for (name, _), target in names.items()}

    def _rename(self, key: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import WeightConverter, rename_source_key

        converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        renamings = [each for each in self._transforms if not isinstance(each, WeightConverter)]
        name, pattern = rename_source_key(
            key, renamings, converters, self.reference.model.base_model_prefix, self._shapes
        )
        return (key, None) if name not in self and key in self else (name, pattern)

    def _converter(self, pattern: str) -> Any:
        return next(
            each for each in self._transforms if hasattr(each, "operations") and pattern in each.source_patterns
        )

    def _convert(self, name: str) -> Tensor:
        (key, pattern), *_ = sources = self._sources[name]
        if pattern is None:
            return self._widened(key)
        converter, (first, _), model = copy.deepcopy(self._converter(pattern)), self._rename(key), self.reference.model
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, partial(self._widened, key))
        with checkpoint.loading(self.name):
            tensor = converter.convert(first, model=model, config=model.config)[name]
        return torch.as_tensor(tensor[0] if isinstance(tensor, list) else tensor)

    def _scale_key(self, key: str) -> str | None:
        return next(
            (key + end for end in ("_scale", "_scale_inv") if self._quantization and key + end in self.weights), None
        )

    @cached_property
    def _quantization(self) -> dict[str, Any]:
        return getattr(self.config, "quantization_config", None) or {}

    def _widened(self, key: str) -> Tensor:
        """Reads a tensor, times its FP8 scales: one for the whole, for each row, or for each block."""
        tensor = self.weights.get(key)
        if tensor.itemsize > 1 or tensor.dtype == torch.bool:
            return tensor
        if not (tensor.is_floating_point() and (scale_key := self._scale_key(key))):
            raise InputError(
                f"{self.name} has {tensor.dtype} weights with no FP8 scales, which Branchwise cannot read."
            )
        scale = torch.atleast_2d(self.weights.get(scale_key).float())
        groups = (self._quantization.get("config_groups") or {}).values()
        stated = [self._quantization.get("weight_block_size")]
        stated += [(group.get("weights") or {}).get("block_structure") for group in groups]
        for dim, block in zip((-2, -1), next(filter(None, stated), (None, None)), strict=True):
            size, count = tensor.shape[dim], scale.shape[dim]
            if 1 < count != size:
                block = block or max(1, size // count)
                if count != -(-size // block):
                    raise InputError(f"{self.name} does not match its config.json: {scale_key} does not fit {key}.")
                scale = scale.repeat_interleave(block, dim).narrow(dim, 0, size)
        return tensor.float().mul_(scale)

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        """Checks the shape and the type, since the kernels do not."""
        if (found := tuple(tensor.shape)) != (shape := tuple(self._shapes[name].shape)):
            raise InputError(f"{self.name} does not match its config.json: {name} has shape {found}, not {shape}.")
        if self._shapes[name].is_floating_point() and not tensor.is_floating_point():
            raise InputError(f"{self.name} has {tensor.dtype} weights, which Branchwise does not implement.")
        return tensor


def read_body(name: str, dtype: torch.dtype, attention: str = "eager") -> Any:
    """Returns transformers' own text decoder with its weights, on the CPU, to be trained."""
    parameters = Parameters(name)
    skeleton = parameters.skeleton()
    skeleton.fill(skeleton.body, parameters.get, torch.device("cpu"), dtype)
    skeleton.body.config._attn_implementation = attention
    return skeleton.body.requires_grad_()
