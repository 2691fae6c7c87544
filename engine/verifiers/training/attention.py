"""Attention over a pack's forest of tokens, in memory that grows linearly with the pack."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import repeat_kv

BLOCK = 2048  # the most queries under one mask


class _Block(NamedTuple):
    start: int
    end: int
    keys: Tensor  # the tokens that any of its queries attends to
    causal: bool  # the keys are one path, which ends in the queries


class Forest:
    """A tree attention mask: a token attends to itself and its ancestors. Each parent must precede its children."""

    def __init__(self, parents: Sequence[int], device: torch.device) -> None:
        depths, first, last = _number(parents)
        blocks = []
        for start, end, causal in _spans(parents, depths):
            queries = first[start:end].sort().values
            seen = torch.searchsorted(queries, first[:end]) < torch.searchsorted(queries, last[:end], right=True)
            blocks.append(_Block(start, end, seen.nonzero()[:, 0].to(device), causal))
        self.positions = torch.tensor(depths, device=device)
        self._blocks, self._first, self._last = blocks, first.to(device), last.to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Each tensor is (1, heads, tokens, head_dim)."""
        outputs = []
        for block in self._blocks:
            arguments = block, query, key, value, scale
            if block.causal or len(self._blocks) == 1:
                outputs.append(self._attend(*arguments))
            else:  # recomputed, since keeping all the masks for the backward pass takes quadratic memory
                outputs.append(checkpoint(self._attend, *arguments, use_reentrant=False))
        return torch.cat(outputs, 2)

    def _attend(self, block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        start, end, keys, causal = block
        # On a GPU, `enable_gqa` with a mask or in fp32 falls back to the kernel that stores every score.
        key, value = (repeat_kv(each.index_select(2, keys), query.shape[1] // key.shape[1]) for each in (key, value))
        if causal:
            path = scaled_dot_product_attention(query.index_select(2, keys), key, value, is_causal=True, scale=scale)
            return path[:, :, start - end :]
        own = self._first[start:end, None]
        mask = (self._first[keys] <= own) & (own <= self._last[keys])
        return scaled_dot_product_attention(query[:, :, start:end], key, value, mask[None, None], scale=scale)


def forest_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, forest: Forest, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Implements transformers' `AttentionInterface`. The model passes on the `forest` that it is called with."""
    return forest.attend(query, key, value, scaling).transpose(1, 2).contiguous(), None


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


def _spans(parents: Sequence[int], depths: Sequence[int]) -> Iterator[tuple[int, int, bool]]:
    """Splits a pack into blocks. A long unbranched run needs no mask but repeats its prefix, which must be shorter."""
    count = len(parents)
    starts = [token for token, parent in enumerate(parents) if parent < 0 or parent != token - 1]
    runs = [(start, end) for start, end in pairwise([*starts, count]) if end - start > max(BLOCK, depths[start])]
    done = 0
    for start, end in (*runs, (count, count)):
        yield from ((at, min(at + BLOCK, start), False) for at in range(done, start, BLOCK))
        if start < end:
            yield start, end, True
        done = end
