"""A checkpoint that has passed its check, from which decoders and heads are built."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from branchwise.engine.errors import InputError, UnsupportedModelError
from branchwise.engine.models import checkpoint
from branchwise.engine.models.cache import DiskCache, code_version
from branchwise.engine.models.decoder import Decoder, Stage
from branchwise.engine.models.fused import FusedDecoder, Fusion, fused_head
from branchwise.engine.models.identity import model_identity
from branchwise.engine.models.linear import Projections
from branchwise.engine.models.parameters import Parameters
from branchwise.kernels import reference


@dataclass(frozen=True)
class Model:
    name: str
    identity: str
    tensors: Parameters
    cache: DiskCache
    # The rest is worked out once for an identity, and remembered.
    fingerprint: str
    layers: int
    parameters: int  # that a token passes through, with an untied head's
    head_parameters: int  # the untied head's
    kv_heads: int  # the fewest of any layer
    outputs: int  # as `Bypass` has it
    fusion: Fusion | None

    @classmethod
    def open(cls, name: str) -> "Model":
        """Refuses a model that would compute anything but what transformers computes."""
        require_runnable(name)
        tensors, identity = Parameters(name), model_identity(name)
        cache = DiskCache(identity, code_version())
        with _refusing(name, tensors.config):
            *facts, fusion = cache.remember("check", lambda: _examine(tensors))
        return cls(name, identity, tensors, cache, *facts, fusion=fusion and Fusion.from_json(fusion))  # type: ignore[misc]

    @property
    def config(self) -> Any:
        return self.tensors.config.get_text_config()

    def decoder(self, source: Projections, layers: range | None = None) -> Decoder:
        layers = layers or range(self.layers)
        stage = Stage(layers, last=layers.stop == self.layers)
        if self.fusion and (self.fusion.splits or not source.shard):
            return FusedDecoder(self.fusion, source, stage)
        from branchwise.engine.models.modular import ModularDecoder  # which imports transformers' model code

        return ModularDecoder(source, stage, self.outputs)

    def head(self, source: Projections) -> Callable[[Tensor], Tensor]:
        """Returns the function from final hidden states to logits."""
        if self.fusion:
            return fused_head(self.fusion, source)
        from branchwise.engine.models.modular import ModularHead

        return ModularHead(source)

    def logits_of(self, tokens: Sequence[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        """Returns a head in fp32 for these tokens alone."""
        return self.head(Projections(self.tensors.narrowed(tokens), device, torch.float32, reference))

    def require_unchanged(self) -> None:
        if model_identity(self.name) != self.identity:
            raise InputError(f"The files of {self.name} changed while it was loading. Try again.")


def require_runnable(name: str) -> None:
    """Refuses what the config alone shows that we cannot run, before any weights are fetched."""

    def build() -> None:
        from branchwise.engine.models.skeleton import Skeleton

        Skeleton(config)

    config = checkpoint.read_config(name, whole=True)
    with _refusing(name, config):
        DiskCache("configs", code_version()).remember(config.to_json_string(use_diff=False), build)


def _examine(tensors: Parameters) -> tuple[Any, ...]:
    from branchwise.engine.models.parity import check

    skeleton, passed = tensors.reference, check(tensors)
    body = sum(parameter.numel() for parameter in skeleton.body.parameters())
    sizes = len(skeleton.layers), skeleton.parameters(active=True), skeleton.parameters(active=False) - body
    facts = tensors.weights.fingerprint(), *sizes, *passed
    tensors.weights.require_unchanged()
    return facts


@contextmanager
def _refusing(name: str, config: Any) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise checkpoint.refusal(name, config.model_type, str(error)) from error
