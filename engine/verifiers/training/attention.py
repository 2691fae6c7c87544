"""Attention over a pack's forest of tokens, in memory that grows linearly with the pack."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv

from branchwise.engine.models.attention import window_of
from branchwise.kernels.operations import CAUSAL, AttentionOptions

BLOCK = 2048  # the most queries under one mask
SHORT_BLOCK = 128  # the same where each score is stored, or where a CPU gains by skipping other branches' keys

_NAME = "branchwise_forest"


class _Block(NamedTuple):
    start: int
    end: int
    keys: Tensor  # the tokens that any of its queries attends to
    causal: bool  # the keys are one path, which ends in the queries


class Forest:
    """A tree attention mask: a token attends to itself and its ancestors. Each parent must precede its children."""

    def __init__(self, parents: Sequence[int], device: torch.device) -> None:
        self._parents, (self._depths, first, last) = parents, _number(parents)
        self._host, self._blocks = (first, last), dict[tuple[int, int], list[_Block]]()
        self.positions = torch.tensor(self._depths, device=device)
        self._first, self._last = first.to(device), last.to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = CAUSAL) -> Tensor:
        """Takes tensors (1, heads, tokens, head_dim)."""
        count, stores_scores = len(self._parents), _stores_scores(options)
        size = SHORT_BLOCK if stores_scores or (query.is_cpu and count <= BLOCK) else BLOCK
        outputs = []
        for block in self._cut(size, longest_causal=0 if stores_scores else options.window or count):
            arguments = block, query, key, value, options
            if not stores_scores and (block.causal or count <= BLOCK):
                outputs.append(self._attend(*arguments))
            else:  # recomputed, since keeping all the masks or scores for the backward pass takes quadratic memory
                outputs.append(checkpoint(self._attend, *arguments, use_reentrant=False))
        return torch.cat(outputs, 2)

    def _cut(self, size: int, longest_causal: int) -> list[_Block]:
        if (size, longest_causal) not in self._blocks:
            (first, last), blocks = self._host, self._blocks.setdefault((size, longest_causal), [])
            for start, end, causal in _spans(self._parents, self._depths, size, longest_causal):
                queries = first[start:end].sort().values
                seen = torch.searchsorted(queries, first[:end]) < torch.searchsorted(queries, last[:end], right=True)
                blocks.append(_Block(start, end, seen.nonzero()[:, 0].to(self.positions.device), causal))
        return self._blocks[size, longest_causal]

    def _attend(self, block: _Block, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        (start, end, keys, causal), scale = block, options.scale
        # On a GPU, `enable_gqa` with a mask or in fp32 falls back to the kernel that stores every score.
        key, value = (repeat_kv(each.index_select(2, keys), query.shape[1] // key.shape[1]) for each in (key, value))
        if causal:
            path = scaled_dot_product_attention(query.index_select(2, keys), key, value, is_causal=True, scale=scale)
            return path[:, :, start - end :]
        own, query = self._first[start:end, None], query[:, :, start:end]
        mask = (self._first[keys] <= own) & (own <= self._last[keys])
        if options.window:
            mask &= self.positions[keys] > self.positions[start:end, None] - options.window
        if not _stores_scores(options):
            return scaled_dot_product_attention(query, key, value, mask[None, None], scale=scale)
        scores = (query @ key.mT).float() * (scale or query.shape[3] ** -0.5)
        if options.soft_cap:
            scores = (scores / options.soft_cap).tanh() * options.soft_cap
        scores = scores.masked_fill(~mask, -torch.inf)
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.view(1, -1, 1, 1).expand(-1, -1, end - start, -1)], 3)
        return scores.softmax(3)[..., : len(keys)].to(value.dtype) @ value


class ForestAttention:
    """Has a decoder of transformers attend over `forest`."""

    forest: Forest

    def __init__(self, body: Any) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and every pack has its own
        body.config._attn_implementation = _NAME
        for module in body.modules():  # not every layer passes keyword arguments on to its attention
            module.forest_attention = self
            if hasattr(module, "attn_temperature_tuning"):  # it goes by a token's index in the pack, not its position
                module.attn_temperature_tuning = False


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **extra: Any) -> Any:
    window, sinks = attention_mask and attention_mask.size, extra.get("s_aux", extra.get("sinks"))
    options = AttentionOptions(extra.get("scaling"), window, extra.get("softcap"), sinks)
    return module.forest_attention.forest.attend(query, key, value, options).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, window_of)


def _stores_scores(options: AttentionOptions) -> bool:
    """Says whether the options need what PyTorch's fused attention lacks."""
    return bool(options.soft_cap) or options.sinks is not None


def _number(parents: Sequence[int]) -> tuple[list[int], Tensor, Tensor]:
    """Returns each token's depth, and the first and last index of its subtree in depth-first order."""
    count = len(parents)
    sizes = [1] * (count + 1)  # the extra place, at -1, is the parent of the roots
    for token in reversed(range(count)):
        sizes[parents[token]] += sizes[token]
    depths, first, unused = [-1] * (count + 1), [0] * count, [0] * (count + 1)
    for token, parent in enumerate(parents):
        depths[token], first[token] = depths[parent] + 1, unused[parent]
        unused[parent] += sizes[token]
        unused[token] = first[token] + 1
    return depths[:count], torch.tensor(first), torch.tensor(first) + torch.tensor(sizes[:count]) - 1


def _spans(
    parents: Sequence[int], depths: Sequence[int], size: int, longest_causal: int
) -> Iterator[tuple[int, int, bool]]:
    """Splits a pack into blocks. A long unbranched run needs no mask but repeats its prefix, which must be shorter."""
    count = len(parents)
    starts = [token for token, parent in enumerate(parents) if parent < 0 or parent != token - 1]
    runs = [(start, end) for start, end in pairwise([*starts, count]) if end - start > max(BLOCK, depths[start])]
    runs = [(start, end) for start, end in runs if depths[end - 1] < longest_causal]
    done = 0
    for start, end in (*runs, (count, count)):
        yield from ((at, min(at + size, start), False) for at in range(done, start, size))
        if start < end:
            yield start, end, True
        done = end
