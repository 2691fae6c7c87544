"""A mixture of experts. A pass's rows are sorted by expert, and all experts' products are one set of tasks."""

import numpy as np
from numba import prange

from branchwise.kernels.cpu.arrays import Array, Data, as_array, like
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.matmul import ROW_BLOCK, Packed, multiply
from branchwise.kernels.cpu.rounding import operand_rows, round_rows
from branchwise.kernels.cpu.rowwise import FEW_ROWS
from branchwise.kernels.cpu.simd import exp


def route(logits: Data, top_k: int, normalize: bool) -> tuple[Data, Data]:
    chosen, weights = route_kernel(as_array(logits), top_k, normalize)
    return like(logits, chosen), like(logits, weights)


@kernel()
def route_kernel(logits: Array, top_k: int, normalize: bool) -> tuple[Array, Array]:
    rows, count = logits.shape
    chosen, weights = np.empty((rows, top_k), np.int64), np.empty((rows, top_k), np.float32)
    left = np.empty(count, np.float32)
    for row in range(rows):
        for expert in range(count):
            left[expert] = logits[row, expert]
        for rank in range(top_k):
            chosen[row, rank] = left.argmax()
            left[chosen[row, rank]] = -np.inf
        peak, mass = logits[row, chosen[row, 0]], np.float32(0)
        for rank in range(top_k if normalize else count):
            mass += exp(logits[row, chosen[row, rank] if normalize else rank] - peak)
        for rank in range(top_k):
            weights[row, rank] = exp(logits[row, chosen[row, rank]] - peak) / mass
    return chosen, weights


@kernel()
def sort_by_expert(chosen: Array, count: int) -> tuple[Array, Array]:
    """Returns the place of each of the rows' choices in sorted order, and where each expert's places end."""
    ends, places = np.zeros(count + 1, np.int64), np.empty(chosen.shape, np.int64)
    for expert in chosen.flat:
        if not 0 <= expert < count:
            raise IndexError("A row chose an expert that does not exist.")
        ends[expert + 1] += 1
    for expert in range(count):
        ends[expert + 1] += ends[expert]
    for row in range(len(chosen)):
        for rank in range(chosen.shape[1]):
            places[row, rank] = ends[chosen[row, rank]]
            ends[chosen[row, rank]] += 1
    return places, ends[:count]


@kernel()
def grouped_product(x: Array, weight: Packed, places: Array, ends: Array, threads: int) -> Array:
    """Multiplies sorted rows by their experts. `x` is sorted already, or goes to `places` once it is rounded."""
    width = weight.width // len(ends)
    words, steps = round_rows(x, weight.arithmetic, weight.panels.shape[1], threads)
    if len(places):
        words, steps = _scatter(words, steps, places)
    return multiply(words, steps, weight, _blocks(ends, width), width, threads)


@kernel()
def _scatter(words: Array, steps: Array, places: Array) -> tuple[Array, Array]:
    sorted_words, sorted_steps = operand_rows(places.size, words.shape[1]), np.empty(places.size, np.float32)
    for row in range(len(places)):
        for place in places[row]:
            sorted_steps[place], source, target = steps[row], words[row], sorted_words[place]
            for i in range(len(source)):
                target[i] = source[i]
    return sorted_words, sorted_steps


@kernel()
def _blocks(ends: Array, width: int) -> Array:
    blocks, count, start = np.empty((len(ends) + ends[-1] // ROW_BLOCK, 3), np.int64), 0, 0
    for expert, end in enumerate(ends):
        for first in range(start, end, ROW_BLOCK):
            blocks[count, 0], blocks[count, 1], blocks[count, 2] = first, min(ROW_BLOCK, end - first), expert * width
            count += 1
        start = end
    return blocks[:count]


@kernel(parallel=True)
def combine(outputs: Array, places: Array, weights: Array) -> Array:
    """Adds up each row's outputs in the order of its own choices, which the batch cannot change."""
    out = np.empty((len(places), outputs.shape[1]), np.float32)
    if len(out) <= FEW_ROWS:
        for row in range(len(out)):
            _combine_row(outputs, places[row], weights[row], out[row])
    else:
        for row in prange(len(out)):
            _combine_row(outputs, places[row], weights[row], out[row])
    return out


@kernel()
def _combine_row(outputs: Array, places: Array, weights: Array, out: Array) -> None:
    out[:] = 0
    for rank in range(len(places)):
        output, weight = outputs[places[rank]], weights[rank]
        for i in range(len(out)):
            out[i] += weight * output[i]
