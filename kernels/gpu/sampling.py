"""Keyed sampling that reads the logits once, and neither sorts them nor holds noise in memory.

One launch sums up each block of the vocabulary. A second, with a program for each row, lists the blocks that can hold a
candidate, finds the cuts of top-k and top-p among them by bisection, and draws. Of equal logits, the lower token ranks
higher.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from branchwise.kernels import sampling
from branchwise.kernels.gpu import OPTIONS

_BLOCK = tl.constexpr(128)  # tokens
_BLOCKS = tl.constexpr(32)  # that a program reads at a time
_TOKEN_BITS, _LAST_TOKEN = tl.constexpr(24), tl.constexpr(2**24 - 1)
_LOWEST, _HIGHEST = tl.constexpr(-(2**60)), tl.constexpr(2**60)  # beyond every rank
_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, sampling.SPLITMIX)


def sample(logits: Tensor, keys: Tensor, temperature: float, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape
    assert vocabulary <= _LAST_TOKEN.value
    logits, blocks = logits.contiguous(), triton.cdiv(vocabulary, _BLOCK.value)
    top_k, temperature = (min(top_k or vocabulary, vocabulary), temperature) if temperature else (1, 1.0)
    # All the tokens that lie this far below the peak weigh less together than top-p leaves out.
    depth = temperature * math.log(vocabulary / (1 - top_p)) if top_p < 1 else math.inf
    summaries = logits.new_empty((rows, 3, blocks), dtype=torch.float32)
    shortlists = logits.new_empty((rows, blocks), dtype=torch.int32)
    tokens, logprobs = keys.new_empty(rows), summaries.new_empty(rows)
    _sum_up_blocks[rows, triton.cdiv(blocks, _BLOCKS.value)](
        logits, summaries, float(temperature), vocabulary, blocks, **OPTIONS
    )
    _draw[rows,](
        *(logits, keys.contiguous(), summaries, shortlists, tokens, logprobs),
        *(float(temperature), top_k, float(top_p), depth, vocabulary, blocks, triton.next_power_of_2(blocks)),
        num_warps=16,
        **OPTIONS,
    )
    return tokens, logprobs


@triton.jit
def _sum_up_blocks(
    logits: tl.tensor, summaries: tl.tensor, temperature: tl.float32, VOCABULARY: tl.constexpr, COUNT: tl.constexpr
) -> None:
    """Each block's peak, and its mass relative to that peak, before and after temperature."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCKS + tl.arange(0, _BLOCKS)
    tokens = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)
    scores = tl.load(logits + row * VOCABULARY + tokens, mask=tokens < VOCABULARY, other=-float("inf")).to(tl.float32)
    peaks = tl.max(scores, 1)
    below = scores - tl.where(peaks == -float("inf"), 0.0, peaks)[:, None]
    summaries += row * 3 * COUNT + blocks
    tl.store(summaries, peaks, mask=blocks < COUNT)
    tl.store(summaries + COUNT, tl.sum(tl.exp(below), 1), mask=blocks < COUNT)
    tl.store(summaries + 2 * COUNT, tl.sum(tl.exp(below / temperature), 1), mask=blocks < COUNT)


@triton.jit(do_not_specialize=["top_k"])
def _draw(
    logits: tl.tensor,
    keys: tl.tensor,
    summaries: tl.tensor,
    shortlists: tl.tensor,
    chosen: tl.tensor,
    logprobs: tl.tensor,
    temperature: tl.float32,
    top_k: tl.int32,
    top_p: tl.float32,
    depth: tl.float32,
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_COUNT)
    logits += row * VOCABULARY
    summaries += row * 3 * COUNT + blocks
    peaks = tl.load(summaries, mask=blocks < COUNT, other=-float("inf"))
    peak = tl.max(peaks)
    mass = tl.sum(tl.load(summaries + COUNT, mask=blocks < COUNT, other=0.0) * tl.exp(peaks - peak))
    tempered = tl.load(summaries + 2 * COUNT, mask=blocks < COUNT, other=0.0) * tl.exp((peaks - peak) / temperature)

    # The k likeliest tokens lie in the k blocks with the highest peaks.
    floor = tl.where(top_k < VOCABULARY, -float("inf"), peak - depth)
    if top_k < COUNT:
        floor = _kth_highest(peaks, top_k)
    wanted = (peaks >= floor) & (blocks < COUNT)
    shortlist, count = shortlists + row * COUNT, tl.sum(wanted.to(tl.int32))
    tl.store(shortlist + tl.cumsum(wanted.to(tl.int32), 0) - 1, blocks, mask=wanted)
    tl.debug_barrier()

    listed = logits, shortlist, count, peak
    cut, highest = _rank(floor, _LAST_TOKEN), _rank(peak, 0)
    if top_k < VOCABULARY:
        cut = _bisect(listed, float("inf"), top_k.to(tl.float32), cut, highest, VOCABULARY)
    if top_p < 1:
        total = tl.sum(tempered)
        if top_k < VOCABULARY:
            total, _lowest_in, _highest_out = _weigh(listed, temperature, cut, VOCABULARY)
        cut = _bisect(listed, temperature, top_p * total, cut, highest, VOCABULARY)

    key, best = tl.load(keys + row), tl.full([], _LOWEST, tl.int64)
    for first in range(0, count, _BLOCKS):
        tokens, scores, ranks = _read(listed, first, VOCABULARY)
        noisy = (scores - peak) / temperature + _gumbel(key, tokens)
        best = tl.maximum(best, tl.max(tl.where(ranks >= cut, _rank(noisy, tokens), _LOWEST)))
    token = tl.minimum(~best & _LAST_TOKEN, VOCABULARY - 1)  # a row of NaN gives any token, and a NaN
    tl.store(chosen + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) - peak - tl.log(mass))


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer that compares as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """An integer that grows with the score, and then falls with the token."""
    order = _ordered(tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True)).to(tl.int64)
    return (order << _TOKEN_BITS) + (_LAST_TOKEN - tokens)


@triton.jit
def _kth_highest(scores: tl.tensor, k: tl.tensor) -> tl.tensor:
    order = _ordered(scores.to(tl.int32, bitcast=True)).to(tl.int64)
    low, high = tl.min(order), tl.max(order)
    while low < high:
        middle = low + (high - low + 1) // 2
        enough = tl.sum((order >= middle).to(tl.int32)) >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _read(listed: tl.tuple, first: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """The tokens, scores and ranks of the shortlist's next blocks."""
    logits, shortlist, count, _ = listed
    places = first + tl.arange(0, _BLOCKS)
    tokens = tl.load(shortlist + places, mask=places < count, other=0)[:, None] * _BLOCK + tl.arange(0, _BLOCK)
    present = (places < count)[:, None] & (tokens < VOCABULARY)
    scores = tl.load(logits + tokens, mask=present, other=0.0).to(tl.float32)
    return tokens, scores, tl.where(present, _rank(scores, tokens), _LOWEST)


@triton.jit
def _weigh(listed: tl.tuple, temperature: tl.tensor, cut: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """The weight of the ranks from `cut` up, the lowest of them, and the highest of the rest."""
    _logits, _shortlist, count, peak = listed
    weight = tl.zeros([_BLOCKS, _BLOCK], tl.float32)
    lowest_in, highest_out = tl.full(weight.shape, _HIGHEST, tl.int64), tl.full(weight.shape, _LOWEST, tl.int64)
    for first in range(0, count, _BLOCKS):
        _tokens, scores, ranks = _read(listed, first, VOCABULARY)
        inside = ranks >= cut
        weight += tl.where(inside, tl.exp(tl.maximum(scores - peak, -3e38) / temperature), 0.0)
        lowest_in = tl.minimum(lowest_in, tl.where(inside, ranks, _HIGHEST))
        highest_out = tl.maximum(highest_out, tl.where(inside, _LOWEST, ranks))
    return tl.sum(weight), tl.min(lowest_in), tl.max(highest_out)


@triton.jit
def _bisect(
    listed: tl.tuple,
    temperature: tl.tensor,
    needed: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """The highest cut that leaves the `needed` weight. At an infinite temperature each token weighs 1."""
    while low < high:
        weight, lowest_in, highest_out = _weigh(listed, temperature, low + (high - low + 1) // 2, VOCABULARY)
        low, high = tl.where(weight >= needed, lowest_in, low), tl.where(weight >= needed, high, highest_out)
    return low


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise of `kernels.sampling`, in fp32. Its tail comes from the distance to 1, which keeps every digit."""
    bits = key.to(tl.uint64) + (tokens + 1).to(tl.uint64) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * _FIRST_MIX
    bits = ((bits ^ (bits >> 27)) * _SECOND_MIX) >> 12
    uniform, rest = (bits.to(tl.float32) + 0.5) * 2.0**-52, ((bits ^ (2**52 - 1)).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest / 5))))
    return -tl.log(tl.where(rest < 1 / 16, series, -tl.log(uniform)))
