"""Checks that a model computes on our pages what it computes in transformers, on one small forked sequence.

The check runs in fp32 on the CPU, whatever the model will run in, so rounding cannot hide a fault. To stay cheap, it
takes the first layer of each kind and the start of the vocabulary.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from branchwise.engine.errors import InputError, UnsupportedModelError, first_line
from branchwise.engine.kv.store import KVStore
from branchwise.engine.models.decoder import Decoder, Stage
from branchwise.engine.models.fused import FusedDecoder, Fusion, describe, fused_head
from branchwise.engine.models.linear import Projections
from branchwise.engine.models.modular import ModularDecoder, ModularHead
from branchwise.engine.models.parameters import Parameters
from branchwise.kernels import reference
from branchwise.kernels.plan import AttentionPlan, Segment

_CPU = torch.device("cpu")
_VOCABULARY = 256
_PREFIX, _BRANCH = 8, 4  # tokens. The page size is `_BRANCH`
_WINDOW = 5  # in place of any sliding window, so that the sequence outgrows it
_TOLERANCE = 2e-4  # of the largest logit. fp32's own error is about 1e-6


class Passed(NamedTuple):
    kv_heads: int  # the fewest of any layer
    outputs: int  # as `Bypass` has it
    fusion: Fusion | None


class _Sample(Parameters):
    """A model's parameters, with a short vocabulary and a random head: a reward model stores none."""

    def __init__(self, whole: Parameters) -> None:
        tokens = range(min(_VOCABULARY, whole.config.get_text_config().vocab_size))
        vars(self).update(vars(whole.narrowed(tokens)), config=copy.deepcopy(whole.config))
        if getattr(text := self.config.get_text_config(), "sliding_window", None):
            text.sliding_window = _WINDOW

    def get(self, name: str) -> Tensor:
        skeleton = self.reference
        if name.startswith(f"{skeleton.names[skeleton.body]}."):
            return super().get(name)
        first, *others = self._shapes[name].shape
        shape = (
            min(first, _VOCABULARY) if first == len(skeleton.model.get_output_embeddings().weight) else first,
            *others,
        )
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).div_(shape[-1] ** 0.5)

    def fp8(self, name: str) -> None:
        return None


@torch.inference_mode()
def check(parameters: Parameters) -> Passed:
    """Raises `UnsupportedModelError` unless the model passes. It is fused only if it passes in that form."""
    stage, sample = Stage(parameters.reference.kinds(), last=True), _Sample(parameters)
    source = Projections(sample, _CPU, torch.float32, reference)
    vocabulary = min(_VOCABULARY, sample.config.get_text_config().vocab_size)
    tokens = torch.randint(vocabulary, (2, _PREFIX + _BRANCH), generator=torch.Generator().manual_seed(0))
    tokens[1, :_PREFIX] = tokens[0, :_PREFIX]
    try:
        plain = sample.skeleton()
        bypass = plain.keep(stage.layers)
        for module in (plain.body, *plain.head):
            plain.fill(module, sample.get, _CPU, torch.float32)
        expected = plain.model(input_ids=tokens, use_cache=False).logits[:, _PREFIX:]
        outputs = bypass.outputs
        plain.model.to("meta")
        if not expected.isfinite().all():
            raise InputError(f"{parameters.name} computes NaN in transformers too. Its checkpoint is damaged.")
        fusion = describe(parameters.skeleton()) if _fuses(source, stage, tokens, expected) else None
        if fusion and fusion.splits:  # it never runs unfused
            return Passed(sample.config.get_text_config().num_key_value_heads, outputs, fusion)
        if _agrees(decoder := ModularDecoder(source, stage, outputs), ModularHead(source), tokens, expected):
            return Passed(decoder.fewest_kv_heads, outputs, fusion)
    except (InputError, UnsupportedModelError, MemoryError):
        raise
    except Exception as error:  # a model's own code can raise anything
        raise UnsupportedModelError(f"its forward pass fails here ({first_line(error)})") from error
    raise UnsupportedModelError("on forked branches, its logits differ from those of its plain forward pass")


def _fuses(source: Projections, stage: Stage, tokens: Tensor, expected: Tensor) -> bool:
    try:
        fusion = describe(source.parameters.skeleton())
    except AttributeError:  # this version of transformers names the layer's parts otherwise
        return False
    return bool(fusion and _agrees(FusedDecoder(fusion, source, stage), fused_head(fusion, source), tokens, expected))


def _agrees(decoder: Decoder, head: Callable[[Tensor], Tensor], tokens: Tensor, expected: Tensor) -> bool:
    """Reads the prefix in one pass, and then both branches in another."""
    store = KVStore(decoder.kv_shape, pages=4, page_size=_BRANCH)
    decoder.forward(tokens[0, :_PREFIX], AttentionPlan.of([Segment([0, 1], 0, _PREFIX)], _CPU), store)
    plan = AttentionPlan.of([Segment([0, 1, page], _PREFIX, _BRANCH) for page in (2, 3)], _CPU)
    hidden, _ = decoder.forward(tokens[:, _PREFIX:].flatten(), plan, store)
    return bool((head(hidden) - expected.flatten(0, 1)).abs().max() <= _TOLERANCE * expected.abs().max())
