"""Tree attention that reads pages where they lie.

A task is one KV head and a block of adjacent rows. It cuts the page tables into stripes of LANES positions, joins a
few stripes that the same rows share into a run, and multiplies each run with all of those rows at once. The block's
scores fit in cache, so the softmax is exact and needs no merging.
"""

import math

import numpy as np
import torch
from numba import prange

from branchwise.kernels import reference
from branchwise.kernels.cpu.arrays import NO_FLOATS, Array, Data, aligned_rows, as_array, as_tensor, like
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import LANES, exp, maximum
from branchwise.kernels.cpu.tasks import share, take
from branchwise.kernels.cpu.tiles import PIECE, TILE_COLUMNS, TILE_ROWS, narrow_tile, wide_tile
from branchwise.kernels.operations import CAUSAL, AttentionOptions
from branchwise.kernels.plan import AttentionPlan

Options = tuple[float, int, float, Array]  # AttentionOptions with no None: 0 is the default scale, or no cap

_BLOCK_ROWS, _BLOCK_LINES = 16, 48  # a block may have either. A line is one query head of one row
_WIDEST_HEAD = 512
_PITCH = _WIDEST_HEAD + LANES  # of the lines. As a constant it saves registers, without which a tile spills its sums
_STRIPES = 4  # in a run, at most: they must stay in L1
_PIECES = LANES // PIECE  # in a stripe. A piece lies in one page
_NEAREST, _FARTHEST = 1, 16  # runs between prefetching one and reading it
_PACE = 2  # tiles for each run that is prefetched: memory is no faster


def supports(values: Data) -> bool:
    _, _, page_size, head_dim = values.shape
    return not (page_size % PIECE or head_dim % LANES or head_dim > _WIDEST_HEAD)


def kernel_options(options: AttentionOptions) -> Options:
    scale, window, soft_cap, sinks = options
    return float(scale or 0), window or 2**31, float(soft_cap or 0), NO_FLOATS if sinks is None else as_array(sinks)


def attend(queries: Data, keys: Data, values: Data, plan: AttentionPlan, options: AttentionOptions = CAUSAL) -> Data:
    if not supports(values):
        options = options if options.sinks is None else options._replace(sinks=as_tensor(options.sinks))
        out = reference.attend(as_tensor(queries), as_tensor(keys), as_tensor(values), plan, options)
        return like(queries, out.numpy())
    arrays = np.ascontiguousarray(as_array(queries)), as_array(keys), as_array(values)
    return like(queries, attend_kernel(*arrays, plan.host, kernel_options(options), torch.get_num_threads()))


@kernel(parallel=True)
def attend_kernel(
    queries: Array, keys: Array, values: Array, plan: tuple[Array, Array, Array], options: Options, threads: int
) -> Array:
    scale, window, soft_cap, sinks = options
    scale = scale or queries.shape[2] ** -0.5
    rows, kv_heads, (tables, branches, positions) = len(queries), keys.shape[1], plan
    out = np.empty(queries.shape, np.float32)
    # As few blocks as there can be, while the threads get equal numbers of tasks.
    multiple = threads // math.gcd(kv_heads, threads)
    most = max(_BLOCK_ROWS, _BLOCK_LINES * kv_heads // queries.shape[1])
    blocks = min(rows, -(-rows // (most * multiple)) * multiple)
    tasks = share(kv_heads * blocks, threads)
    for thread in prange(threads):
        while True:
            task = take(tasks, np.int64(thread))
            if task < 0:
                break
            head, block = divmod(np.int64(task), blocks)
            low, high = rows * block // blocks, rows * (block + 1) // blocks
            runs, places = _runs(tables, branches[low:high], positions[low:high], values.shape, head, window)
            reads = runs, places, positions[low:high]
            _attend_block(queries[low:high], keys, values, head, reads, (scale, window, soft_cap, sinks), out[low:high])
    return out


@kernel()
def _runs(
    tables: Array, branches: Array, positions: Array, pool: tuple[int, int, int, int], head: np.int64, window: int
) -> tuple[Array, Array]:
    """Returns (first position, first row, end row, positions) for each run, so that each row's come in order.

    With them come the places [runs, 2, pieces] of each piece in the keys and in the values.
    """
    (_, kv_heads, page_size, head_dim), rows = pool, len(positions)
    stripes = positions.max() // LANES + 1
    runs, places = np.empty((stripes * rows, 4), np.int64), np.empty((stripes * rows, 2, _STRIPES * _PIECES), np.int64)
    latest, columns, slots = np.full(rows, -1), np.empty(_PIECES, np.int64), np.empty(_PIECES, np.int64)
    count = 0
    for start in range(0, stripes * LANES, LANES):
        for piece in range(_PIECES):
            column, slots[piece] = divmod(start + piece * PIECE, page_size)
            columns[piece] = min(column, tables.shape[1] - 1)
        high = 0
        while high < rows:
            low, last = high, -1
            while high < rows and start <= positions[high] < start + LANES - 1 + window:
                if not _same_pages(tables, branches[low], branches[high], columns[0], columns[-1]):
                    break
                high, last = high + 1, max(last, positions[high])
            if high == low:
                high += 1
                continue
            run = latest[low]
            if (
                run < 0
                or runs[run, 2] != high
                or runs[run, 0] + runs[run, 3] != start
                or runs[run, 3] == _STRIPES * LANES
            ):
                run, latest[low], count = count, count, count + 1
                runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3] = start, low, high, 0
            first = runs[run, 3] // PIECE
            # Slots past the last token hold what the page's earlier owner left, and 0 times its NaN would be NaN.
            runs[run, 3] += min(LANES, last + 1 - start)
            for piece in range(_PIECES):
                page = tables[branches[low], columns[piece]]
                page = page if page >= 0 else tables[branches[low], 0]  # a stand-in past the end, with the weight 0
                base = (page * kv_heads + head) * page_size * head_dim
                places[run, 0, first + piece] = base + slots[piece]
                places[run, 1, first + piece] = base + slots[piece] * head_dim
    return runs[:count], places[:count]


@kernel()
def _same_pages(tables: Array, one: int, other: int, first_column: int, last_column: int) -> bool:
    column = first_column
    while column <= last_column and tables[one, column] == tables[other, column]:
        column += 1
    return column > last_column


@kernel()
def _stripes(runs: Array, places: Array, run: int, side: int) -> tuple[int, int, int, int]:
    """Returns where a run's stripes begin. The last one stands in for those that it lacks."""
    last = (runs[run, 3] - 1) // LANES * _PIECES
    second, third = min(_PIECES, last), min(2 * _PIECES, last)
    return places[run, side, 0], places[run, side, second], places[run, side, third], places[run, side, last]


@kernel()
def _attend_block(
    queries: Array,
    keys: Array,
    values: Array,
    head: np.int64,
    reads: tuple[Array, Array, Array],
    options: Options,
    out: Array,
) -> None:
    (rows, heads, head_dim), (runs, places, positions) = queries.shape, reads
    scale, window, soft_cap, sinks = np.float32(options[0]), options[1], np.float32(options[2]), options[3]
    group = heads // keys.shape[1]
    # There is room for a whole run at any stripe. An odd number of vectors spreads the lines over the cache's sets.
    span = (positions.max() // LANES + _STRIPES | 1) * LANES
    scores, lines = aligned_rows(rows * group, span), aligned_rows(rows * group, _PITCH)
    masses = np.empty(rows * group, np.float32)
    for row in range(rows):
        for member in range(group):
            query, line = queries[row, head * group + member], lines[row * group + member]
            for i in range(head_dim):
                line[i] = query[i] * scale
    later = _score(lines, keys, values, runs, places, group, scores)
    for row in range(rows):
        hidden = max(0, positions[row] + 1 - window)
        skipped = hidden // LANES * LANES
        for member in range(group):
            sink = sinks[head * group + member] if len(sinks) else np.float32(-np.inf)
            seen, first, end = scores[row * group + member, skipped:], hidden - skipped, positions[row] + 1 - skipped
            masses[row * group + member] = _exponentiate(seen, first, end, soft_cap, sink)
    _weigh(scores, values, runs, places, group, later - len(runs) * _PACE, lines)
    for row in range(rows):
        for member in range(group):
            result, line, mass = (
                out[row, head * group + member],
                lines[row * group + member],
                masses[row * group + member],
            )
            for i in range(head_dim):
                result[i] = line[i] / mass


@kernel()
def _score(lines: Array, keys: Array, values: Array, runs: Array, places: Array, group: int, scores: Array) -> int:
    """Returns how far the prefetching got. After the last keys it goes on to the values."""
    (_, _, head_dim, page_size), span, later = keys.shape, scores.shape[1], 0
    for run in range(len(runs)):
        start, end, count = runs[run, 0], runs[run, 2] * group, -(-runs[run, 3] // LANES)
        stripes = _stripes(runs, places, run, 0)
        for line in range(runs[run, 1] * group, end, TILE_ROWS):
            later = _ahead(later, run)
            side, ahead = int(later >= len(runs) * _PACE), later // _PACE
            upcoming = _stripes(runs, places, min(ahead - side * len(runs), len(runs) - 1), side)
            pool, stride = (values, LANES) if side else (keys, page_size)
            rows, a = min(TILE_ROWS, end - line), (lines, line * _PITCH, _PITCH)
            if TILE_COLUMNS == _STRIPES * LANES and count > 1 and page_size % LANES == 0:
                c = (scores, line * span + start, span)
                wide_tile(c, a, (keys, stripes, page_size), (pool, upcoming, stride), rows, head_dim, False)
                continue
            for stripe in range(count):
                c, at = (scores, line * span + start + stripe * LANES, span), stripe * _PIECES
                following = (pool, upcoming[stripe], stride)
                if page_size % LANES:
                    pieces = places[run, 0, at], places[run, 0, at + 1], places[run, 0, at + 2], places[run, 0, at + 3]
                    narrow_tile(c, a, (keys, pieces, page_size), following, rows, head_dim, False)
                else:
                    narrow_tile(c, a, (keys, stripes[stripe], page_size), following, rows, head_dim, False)
    return later


@kernel()
def _ahead(later: int, run: int) -> int:
    """Moves the prefetching on, so that it gains ground while many rows share a run and memory would be idle."""
    return min(max(later + 1, (run + _NEAREST) * _PACE), (run + _FARTHEST) * _PACE)


@kernel()
def _exponentiate(scores: Array, first: int, end: int, soft_cap: np.float32, sink: np.float32) -> np.float32:
    """Turns scores[first:end] into softmax numerators, zeroes the rest of their stripes, and returns their sum."""
    padded = -(-end // LANES) * LANES
    for i in range(padded if soft_cap else 0):
        scores[i] = soft_cap - (soft_cap + soft_cap) / (exp((scores[i] + scores[i]) / soft_cap) + np.float32(1))  # tanh
    scores[:first], scores[end:padded] = -np.inf, -np.inf
    peak = sink
    for i in range(padded):
        peak = maximum(peak, scores[i])
    for i in range(padded):
        scores[i] = exp(scores[i] - peak)
    scores[:first], scores[end:padded] = 0, 0
    mass = np.float32(0)
    for i in range(padded):
        mass += scores[i]
    return mass + exp(sink - peak) if sink > -np.inf else mass


@kernel()
def _weigh(scores: Array, values: Array, runs: Array, places: Array, group: int, later: int, lines: Array) -> None:
    head_dim, span = values.shape[3], scores.shape[1]
    wide, tokens = head_dim // TILE_COLUMNS * TILE_COLUMNS, np.empty(_STRIPES * LANES, np.int64)
    for line in range(len(lines)):
        for i in range(head_dim):
            lines[line, i] = 0
    for run in range(len(runs)):
        start, end, depth = runs[run, 0], runs[run, 2] * group, runs[run, 3]
        for piece in range(-(-depth // PIECE)):
            for i in range(PIECE):
                tokens[piece * PIECE + i] = places[run, 1, piece] + i * head_dim
        for line in range(runs[run, 1] * group, end, TILE_ROWS):
            later = _ahead(later, run)
            one, two, three, four = _stripes(runs, places, min(later // _PACE, len(runs) - 1), 1)
            rows, a = min(TILE_ROWS, end - line), (scores, line * span + start, span)
            at = 0
            while at < head_dim:
                c, b = (lines, line * _PITCH + at, _PITCH), (values, at, tokens)
                part = at * LANES  # each tile prefetches as much of those stripes as it reads of these
                if at < wide:
                    upcoming = (values, (one + part, two + part, three + part, four + part), TILE_COLUMNS // _STRIPES)
                    wide_tile(c, a, b, upcoming, rows, depth, True)
                else:
                    narrow_tile(c, a, b, (values, one + part, LANES), rows, depth, True)
                at += TILE_COLUMNS if at < wide else LANES
