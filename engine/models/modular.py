"""Runs any decoder through transformers' own modules, with our linear layers, experts and attention swapped in.

With a shard, a rank computes its share of each matrix's outputs and of the heads, and the ranks join them at once.
That takes more all-reduces than the fused layers' two, and needs to know nothing of how a family connects its matrices.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from branchwise.engine.errors import InputError, UnsupportedModelError
from branchwise.engine.kv.store import KVShape, KVStore
from branchwise.engine.models.attention import PagedAttention
from branchwise.engine.models.decoder import Decoder, Stage
from branchwise.engine.models.linear import Cut, Matrix, Projections
from branchwise.engine.models.skeleton import Skeleton, is_linear, replace_forward
from branchwise.kernels.backend import Linear
from branchwise.kernels.plan import AttentionPlan


class ModularDecoder(Decoder):
    def __init__(self, source: Projections, stage: Stage, outputs: int) -> None:
        """`outputs` is as `Bypass` has it."""
        super().__init__(source, stage)
        skeleton = source.parameters.skeleton()
        self._body, self._hooks = skeleton.body, _StreamHooks(whole=stage.last and stage.layers[0] == 0)
        skeleton.keep(stage.layers, outputs)
        skeleton.layers[stage.layers[0]].register_forward_pre_hook(self._hooks.enter)
        for index in stage.layers:
            layer = skeleton.layers[index]
            layer.register_forward_hook(partial(self._hooks.leave, index + 1))
            for module in skeleton.linears(layer):
                _swap_linear(skeleton, module, source)
            for module in filter(skeleton.experts.__contains__, layer.modules()):
                _swap_experts(skeleton, module, source)
        _swap_embeddings(skeleton, source)
        skeleton.fill(self._body, source.parameters.get, self.device, self.dtype)
        if (self.device.type, self.dtype) == ("cpu", torch.float32):
            for module in (router for index in stage.layers for router in skeleton.routers(skeleton.layers[index])):
                _steady_router(module, source)
        self._attention = PagedAttention(self._body, self.backend, source.shard)
        zero = torch.zeros(1, dtype=torch.int64, device=self.device)
        try:
            self.width, self.stream_width = self._run(zero, zero).shape[1], self._body.config.hidden_size
        except KeyError as error:
            if self._hooks.whole:
                raise
            raise InputError("This model's layers share keys and values. Set pipeline_parallel to 1.") from error
        if not (calls := self._attention.calls):
            raise UnsupportedModelError("its attention does not go through transformers' AttentionInterface")
        self.heads, kv_heads, head_dim = map(max, zip(*calls, strict=True))
        self.fewest_kv_heads = min(call.kv_heads for call in calls)
        self.kv_shape = KVShape(len(calls), kv_heads, head_dim, self.dtype)

    def forward(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        store: KVStore,
        taps: Sequence[int] = (),
        stream: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        end = self.stage.layers[-1] + 1
        self._hooks.stream, self._hooks.tapped = stream, dict.fromkeys([*taps, end])
        self._attention.start(plan, store)
        try:
            hidden = self._run(tokens.long(), plan.positions.clamp_min(0).long())
        finally:
            self._attention.finish()
        found = {number: each for number, each in self._hooks.tapped.items() if each is not None}
        return hidden if self.stage.last else found[end], [found[number] for number in taps if number in found]

    @torch.inference_mode()
    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # With no mask, transformers would search the positions for packed sequences, and wait for the device.
        mask = torch.ones_like(tokens, dtype=torch.bool)[None]
        output = self._body(input_ids=tokens[None], position_ids=positions[None], attention_mask=mask, use_cache=False)
        hidden: Tensor = output[0][0]
        return hidden


@dataclass
class _StreamHooks:
    """Puts the residual stream into a stage's first layer, and copies it after the layers that `tapped` names."""

    whole: bool  # the stage is the only one
    stream: Tensor | None = None
    tapped: dict[int, Tensor | None] = field(default_factory=dict)

    def enter(self, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return None if self.stream is None else (self.stream[None], *arguments[1:])

    def leave(self, number: int, _: nn.Module, __: Any, output: Any) -> None:
        hidden, *others = (output,) if isinstance(output, Tensor) else output
        if not self.whole and (hidden.ndim != 3 or any(other is not None for other in others)):
            raise InputError("This model's layers pass on more than one hidden state. Set pipeline_parallel to 1.")
        if number in self.tapped:
            self.tapped[number] = hidden.flatten(0, -3)[0].clone()


class ModularHead:
    """The causal model's own steps from the final hidden states to logits, such as a scale or a soft cap."""

    def __init__(self, source: Projections) -> None:
        skeleton = source.parameters.skeleton()
        self._model, self._output = skeleton.model, _BodyOutput()
        if is_linear(logits := self._model.get_output_embeddings()):
            _swap_linear(skeleton, logits, source)
        for module in {skeleton.body, *self._model.children()}.difference(skeleton.head):
            replace_forward(module, self._output, source.device, source.dtype)
        for module in skeleton.head:
            skeleton.fill(module, source.parameters.get, source.device, source.dtype)

    def __call__(self, hidden: Tensor) -> Tensor:
        self._output.last_hidden_state = hidden[None]
        logits: Tensor = self._model(inputs_embeds=hidden[None]).logits[0]
        return logits


class _BodyOutput:
    """Stands in for any family's body and its output: it has the final hidden states, and None for all else."""

    last_hidden_state: Tensor

    def __call__(self, *_: Any, **__: Any) -> "_BodyOutput":
        return self

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]


def _swap_embeddings(skeleton: Skeleton, source: Projections) -> None:
    """Keeps the table as stored, and widens only a pass's rows. The module still runs, since it may scale them."""
    name = skeleton.name(embeddings := skeleton.body.get_input_embeddings())
    table = source.tensors([name])[name]

    def gather(module: Any, arguments: tuple[Tensor]) -> Tensor:
        (tokens,) = arguments
        module.weight = nn.Parameter(table[tokens.flatten()].to(source.dtype), False)
        return torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)

    embeddings.weight, embeddings.padding_idx = nn.Parameter(table[:1].to(source.dtype, copy=True), False), None
    embeddings.register_forward_pre_hook(gather)


def _swap_linear(skeleton: Skeleton, module: Any, source: Projections) -> None:
    transposed = isinstance(module, Conv1D)
    size = module.weight.shape[transposed]
    shard = source.shard if source.shard and size >= source.shard.ranks else None
    cut = shard.cut(0, size) if shard else None
    linear = source.linear(Matrix(skeleton.name(module), cut, transposed=transposed))

    def forward(x: Tensor) -> Tensor:
        result: Tensor = linear(x.reshape(-1, x.shape[-1]).to(source.dtype))
        return (shard.gather(result, cut.start, size) if shard and cut else result).view(*x.shape[:-1], -1)

    replace_forward(module, forward, source.device, source.dtype)


class _Product(TorchFunctionMode):
    """Sends any `functional.linear` with one weight to our own linear layer."""

    def __init__(self, weight: Tensor, linear: Linear) -> None:
        self._weight, self._linear = weight, linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or kwargs or args[1] is not self._weight:
            return func(*args, **kwargs or {})
        x, bias = args[0], args[2] if len(args) > 2 else None
        result = self._linear(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        return result if bias is None else result + bias


def _steady_router(module: Any, source: Projections) -> None:
    """Keeps a batch's size from changing the last bits of a router's scores, as it does in torch's product."""
    mode, original = _Product(module.weight, source.backend.linear(module.weight.data, None)), copy.copy(module)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return original.forward(*args, **kwargs)

    module.forward = forward


def _swap_experts(skeleton: Skeleton, module: Any, source: Projections) -> None:
    """With a shard, a rank holds its share of every expert's inner width."""
    count, inner = len(module.down_proj), module.down_proj.shape[1 if module.is_transposed else 2]
    shard, halves = source.shard, 2 if module.has_gate else 1
    groups, step = (count * halves, 1) if module.is_concatenated else (count, halves)
    cut = shard.cut(1, inner) if shard else None
    up = skeleton.name(module, "gate_up_proj" if module.has_gate else "up_proj")
    up_cut = Cut(0, cut.start * step, cut.length * step) if cut else None
    original = copy.copy(module)  # a method of the module itself would tie the packed weights into a reference cycle
    experts = source.backend.experts(
        source.linear(Matrix(up, up_cut, groups, module.is_transposed)),
        source.linear(Matrix(skeleton.name(module, "down_proj"), cut, transposed=module.is_transposed)),
        count,
        original._apply_gate if module.has_gate else original.act_fn,
    )

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result: Tensor = experts(hidden_states, top_k_index.long(), top_k_weights.to(hidden_states.dtype))
        if shard:
            shard.reduce(result)
        return result

    replace_forward(module, forward, source.device, source.dtype)
