"""The attention pass: paged attention behind transformers' `AttentionInterface`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from branchwise.engine.errors import UnsupportedModelError
from branchwise.engine.kv.store import KVStore
from branchwise.engine.models.linear import Shard
from branchwise.kernels.backend import Backend
from branchwise.kernels.operations import AttentionOptions
from branchwise.kernels.plan import AttentionPlan

_NAME = "branchwise_pages"
_UNSUPPORTED = "indices", "block_indices", "position_bias"  # they may act only on sequences longer than the check's


@dataclass(frozen=True)
class Window:
    size: int

    def __getitem__(self, _: object) -> "Window":
        """Lets a model slice the rows of its mask."""
        return self


class Call(NamedTuple):
    """The shape of one call for attention, on this rank."""

    heads: int
    kv_heads: int
    head_dim: int


def window_of(*, local_size: int | None = None, **_: Any) -> Window | None:
    """Implements `AttentionMaskInterface`. Some families state a layer's window only by the mask that they give it."""
    return Window(local_size) if local_size else None


class PagedAttention:
    """Gives a pass's calls the pool's layers in turn. Until `start` is called, it only notes their shapes."""

    def __init__(self, body: Any, backend: Backend, shard: Shard | None) -> None:
        self.calls: list[Call] = []
        self._backend, self._shard = backend, shard
        self._pass: tuple[AttentionPlan, Iterator[Any], Iterator[Any]] | None = None
        body.config._attn_implementation = _NAME
        for module in body.modules():  # not every layer passes keyword arguments on to its attention
            module.paged_attention = self

    def start(self, plan: AttentionPlan, store: KVStore) -> None:
        self._pass = plan, iter(self._backend.adopt(store.keys)), iter(self._backend.adopt(store.values))

    def finish(self) -> None:
        """Lets go of the pool, which may be resized."""
        self._pass = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, **extra: Any) -> Tensor:
        """Takes tensors [1, heads, rows, head_dim], and returns one [1, rows, heads, head_dim]."""
        if not isinstance(mask, Window | None) or any(extra.get(name) is not None for name in _UNSUPPORTED):
            raise UnsupportedModelError("its attention is sparse, or adds a bias to its scores")
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        (rows, heads, _), kv_heads, width = query.shape, key.shape[1], value.shape[2]
        group, sinks = heads // kv_heads, extra.get("s_aux", extra.get("sinks"))
        start, count = self._shard.cut(0, kv_heads, 1)[1:] if self._shard else (0, kv_heads)
        own = slice(start * group, (start + count) * group)
        if self._pass is None:
            self.calls.append(Call(count * group, count, max(key.shape[2], width)))
            return query.new_zeros(1, rows, heads, width)
        plan, keys, values = self._pass[0], next(self._pass[1]), next(self._pass[2])
        backend, (_, pool_heads, _, head_dim) = self._backend, values.shape

        def fitted(part: Tensor, heads: int) -> Any:
            """Pads with zeros to the pool's shape, where layers differ or values are narrower than keys."""
            padding = 0, head_dim - part.shape[2], 0, heads - part.shape[1]
            return backend.adopt((functional.pad(part, padding) if any(padding) else part).to(query.dtype).contiguous())

        if sinks is not None:
            sinks = backend.adopt(functional.pad(sinks[own].float(), (0, (pool_heads - count) * group)))
        scale = extra.get("scaling") or query.shape[2] ** -0.5
        options = AttentionOptions(float(scale), mask.size if mask else None, extra.get("softcap"), sinks)
        new = (fitted(each[:, start : start + count], pool_heads) for each in (key, value))
        backend.store(next(new), next(new), keys, values, plan)
        attended = backend.attend(fitted(query[:, own], pool_heads * group), keys, values, plan, options)
        attended = torch.as_tensor(attended)[:, : count * group, :width]
        return (self._shard.gather(attended, own.start, heads) if self._shard else attended.contiguous())[None]


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **extra: Any) -> Any:
    return module.paged_attention(query, key, value, attention_mask, **extra), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, window_of)
