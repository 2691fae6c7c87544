"""The sampler's work on the whole vocabulary, done a row at a time while the row is in cache."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from branchwise.kernels import sampling
from branchwise.kernels.cpu.arrays import Array
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import exp, maximum

_MOST_CANDIDATES = 128  # beyond this, keeping them sorted costs more than PyTorch's selection
_BLOCK = 64  # logits whose peak is found at once. Most blocks hold no candidate
_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(np.uint64, sampling.SPLITMIX)


def sample(logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    vocabulary = logits.shape[1]
    count = min(top_k or vocabulary, vocabulary) if temperature else 1
    if count > _MOST_CANDIDATES:
        return sampling.sample(logits, keys, temperature, top_k, top_p)
    arrays = logits.contiguous().numpy(), keys.numpy()
    tokens, logprobs = _sample(*arrays, count, np.float32(temperature or 1), np.float32(top_p))
    return torch.from_numpy(tokens), torch.from_numpy(logprobs)


@kernel(parallel=True)
def _sample(logits: Array, keys: Array, count: int, temperature: np.float32, top_p: np.float32) -> tuple[Array, Array]:
    tokens, logprobs = np.empty(len(logits), np.int64), np.empty(len(logits), np.float32)
    for row in prange(len(logits)):
        best, candidates = np.empty(count, np.float32), np.empty(count, np.int64)
        _select(logits[row], best, candidates)
        place = _choose(best, candidates, keys[row], temperature, top_p)
        tokens[row], logprobs[row] = candidates[place], best[place]
    return tokens, logprobs


@kernel()
def _choose(logprobs: Array, candidates: Array, key: np.int64, temperature: np.float32, top_p: np.float32) -> int:
    """The place of the draw among the candidates, as in `kernels.sampling`."""
    scores = logprobs / temperature
    masses = np.exp(scores - scores[0])
    nucleus, mass, chosen, highest = top_p * masses.sum(), 0.0, 0, -np.inf
    for place in range(len(scores)):
        if top_p < 1 and mass >= nucleus:
            break
        mass += masses[place]
        bits = np.uint64(key) + np.uint64(candidates[place] + 1) * _GOLDEN
        bits = (bits ^ bits >> np.uint64(30)) * _FIRST_MIX
        bits = (bits ^ bits >> np.uint64(27)) * _SECOND_MIX
        noisy = scores[place] - np.log(-np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52))
        if noisy > highest:
            chosen, highest = place, noisy
    return chosen


@kernel()
def _select(logits: Array, best: Array, tokens: Array) -> None:
    """Fills `best` with the highest log-probabilities, in falling order."""
    best[:], tokens[:], last = -np.inf, 0, len(best) - 1
    for first in range(0, len(logits), _BLOCK):
        block, peak = logits[first : first + _BLOCK], best[last]
        for i in range(len(block)):
            peak = maximum(peak, block[i])
        for token in range(first, first + len(block) if peak > best[last] else 0):
            if logits[token] > best[last]:
                place = last
                while place and best[place - 1] < logits[token]:
                    best[place], tokens[place] = best[place - 1], tokens[place - 1]
                    place -= 1
                best[place], tokens[place] = logits[token], token
    peak, mass = best[0], np.float32(0)
    for token in range(len(logits)):
        mass += exp(logits[token] - peak)
    for place in range(len(best)):
        best[place] = np.float64(best[place] - peak) - np.log(np.float64(mass))
