"""Keyed sampling: Gumbel-max with noise that is a pure function of (key, token id), so batching cannot change it."""

import torch
from torch import Tensor


def sample(logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    """Draws a token for each row of `logits` [rows, vocabulary], given one int64 key a row.

    Returns the tokens, and their log-probabilities under the model before temperature and truncation.
    """
    logits = logits.float()
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        scores, candidates = _candidates(logits, temperature, top_k, top_p)
        tokens = candidates.gather(-1, (scores + _gumbel(keys, candidates)).argmax(-1, keepdim=True))
    return tokens[:, 0], logits.log_softmax(-1).gather(-1, tokens)[:, 0]


def _candidates(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    vocabulary = logits.shape[-1]
    if top_k is None and top_p == 1:
        return logits / temperature, torch.arange(vocabulary, device=logits.device).expand_as(logits)
    scores, candidates = logits.topk(min(top_k or vocabulary, vocabulary))
    scores = scores / temperature
    if top_p < 1:
        probabilities = scores.softmax(-1)
        scores.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return scores, candidates


def _gumbel(keys: Tensor, counters: Tensor) -> Tensor:
    """SplitMix64 of (key, counter), as Gumbel noise."""
    bits = keys[:, None] + (counters + 1) * _signed(0x9E3779B97F4A7C15)
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    # In fp64, since fp32 would cut off the tail of the noise, which is where rare tokens win.
    uniform = (_shift_right(bits, 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log()


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)
