"""The sampler's work on the whole vocabulary, done a row at a time while the row is in cache."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from branchwise.kernels import sampling
from branchwise.kernels.cpu.arrays import Array
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import exp

_MOST_CANDIDATES = 128  # beyond this, keeping them sorted costs more than PyTorch's selection


def sample(logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    count = min(top_k or vocabulary, vocabulary) if temperature else 1
    if count > _MOST_CANDIDATES:
        return sampling.sample(logits, keys, temperature, top_k, top_p)
    logprobs, candidates = torch.empty(rows, count), torch.empty(rows, count, dtype=torch.int64)
    _likeliest(logits.contiguous().numpy(), logprobs.numpy(), candidates.numpy())
    places = sampling.choose(logprobs, candidates, keys, temperature or 1, top_p)
    return candidates.gather(-1, places)[:, 0], logprobs.gather(-1, places)[:, 0]


@kernel(parallel=True)
def _likeliest(logits: Array, logprobs: Array, candidates: Array) -> None:
    for row in prange(len(logits)):
        _select(logits[row], logprobs[row], candidates[row])


@kernel()
def _select(logits: Array, best: Array, tokens: Array) -> None:
    """Fills `best` with the highest log-probabilities, in falling order."""
    best[:], tokens[:], last = -np.inf, 0, len(best) - 1
    least = best[last]
    for token in range(len(logits)):
        if logits[token] > least:
            place = last
            while place and best[place - 1] < logits[token]:
                best[place], tokens[place] = best[place - 1], tokens[place - 1]
                place -= 1
            best[place], tokens[place] = logits[token], token
            least = best[last]
    peak, mass = best[0], np.float32(0)
    for token in range(len(logits)):
        mass += exp(logits[token] - peak)
    for place in range(len(best)):
        best[place] = np.float64(best[place] - peak) - np.log(np.float64(mass))
