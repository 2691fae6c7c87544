"""Keyed sampling: Gumbel-max with noise that is a pure function of (key, token id), so batching cannot change it."""

import torch
from torch import Tensor

SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

_SLICE_ROWS = 8
_BLOCK = 32


def sample(logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    """Draws a token for each row of `logits` [rows, vocabulary], given one int64 key a row.

    Returns the tokens, and their log-probabilities under the model before temperature and truncation.
    """
    logits = logits.float()
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        scores, candidates = _candidates(logits, top_k, top_p)
        tokens = candidates.gather(-1, _choose(scores, candidates, keys, temperature, top_p))
    # In slices: a second tensor as large as the logits makes the allocator give back and fault in pages on every tick.
    slices = zip(logits.split(_SLICE_ROWS), tokens.split(_SLICE_ROWS), strict=True)
    return tokens[:, 0], torch.cat([rows.log_softmax(-1).gather(-1, chosen) for rows, chosen in slices])[:, 0]


def penalize(logits: Tensor, places: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Returns fp32 logits in which those at the flat `places` are lowered by their scales, and then their offsets."""
    flat = logits.float().flatten()
    seen = flat[places]
    flat[places] = torch.where(seen > 0, seen / scales, seen * scales) - offsets
    return flat.view(logits.shape)


def _choose(scores: Tensor, candidates: Tensor, keys: Tensor, temperature: float, top_p: float) -> Tensor:
    """The place [rows, 1] of each row's draw among its candidates. For `top_p`, their scores must be falling."""
    scores = scores / temperature
    if top_p < 1:
        probabilities = scores.softmax(-1)
        scores.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return (scores + _gumbel(keys, candidates)).argmax(-1, keepdim=True)


def _candidates(logits: Tensor, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    vocabulary = logits.shape[-1]
    if top_k is None and top_p == 1:
        return logits, torch.arange(vocabulary, device=logits.device).expand_as(logits)
    return _top_k(logits, min(top_k or vocabulary, vocabulary))


def _top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Looks only in the k blocks with the highest peaks: finding peaks is vectorized, and selecting is not."""
    if logits.shape[-1] % _BLOCK or logits.shape[-1] <= 4 * k * _BLOCK:
        return logits.topk(k)
    blocks = logits.unflatten(-1, (-1, _BLOCK)).amax(-1).topk(k).indices
    columns = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(1)
    scores, places = logits.gather(-1, columns).topk(k)
    return scores, columns.gather(-1, places)


def _gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    """SplitMix64 of (key, counter), as Gumbel noise."""
    golden, first_mix, second_mix = map(_signed, SPLITMIX)
    bits = keys[:, None] + (counters + 1) * golden
    bits = (bits ^ _shift_right(bits, 30)) * first_mix
    bits = (bits ^ _shift_right(bits, 27)) * second_mix
    # In fp64, since fp32 would cut off the tail of the noise, which is where rare tokens win.
    uniform = (_shift_right(bits, 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log()


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)
