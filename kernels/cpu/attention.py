"""Tree attention that reads pages where they lie.

A task is one KV head and a block of adjacent rows. It walks the page tables in stripes of LANES positions, and
multiplies each stripe with all the rows that share it at once. The block's scores fit in cache, so the softmax is exact
and needs no merging.
"""

import math

import numpy as np
import torch
from numba import prange

from branchwise.kernels import reference
from branchwise.kernels.cpu.arrays import NO_FLOATS, Array, Data, as_array, as_tensor, like
from branchwise.kernels.cpu.jit import kernel
from branchwise.kernels.cpu.simd import LANES, exp, maximum
from branchwise.kernels.cpu.tasks import share, take
from branchwise.kernels.cpu.tiles import PIECE, TILE_COLUMNS, TILE_ROWS, narrow_tile, wide_tile
from branchwise.kernels.operations import CAUSAL, AttentionOptions
from branchwise.kernels.plan import AttentionPlan

Options = tuple[float, int, float, Array]  # AttentionOptions with no None: 0 is the default scale, or no cap

_BLOCK_ROWS = 16
_LONGEST_RUN = 4  # stripes of values in one product: they must stay in L1
_NEAREST, _FARTHEST = 2, 40  # visits between prefetching a stripe and reading it
_PACE = 2  # products for each stripe that is prefetched: memory is no faster


def supports(values: Data) -> bool:
    _, _, page_size, head_dim = values.shape
    return not (page_size % PIECE or head_dim % LANES)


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
    blocks = min(rows, -(-rows // (_BLOCK_ROWS * multiple)) * multiple)
    tasks = share(kv_heads * blocks, threads)
    for thread in prange(threads):
        while True:
            task = take(tasks, np.int64(thread))
            if task < 0:
                break
            head, block = divmod(np.int64(task), blocks)
            low, high = rows * block // blocks, rows * (block + 1) // blocks
            visits, slots = _visits(tables, branches[low:high], positions[low:high], values.shape, head, window)
            reads = visits, slots, positions[low:high]
            _attend_block(queries[low:high], keys, values, head, reads, (scale, window, soft_cap, sinks), out[low:high])
    return out


@kernel()
def _visits(
    tables: Array, branches: Array, positions: Array, pool: tuple[int, int, int, int], head: np.int64, window: int
) -> tuple[Array, Array]:
    """(first position, first row, end row) for each run of rows that read one stripe, in position order.

    With them, for each piece of the stripe, where this head starts in its page and the piece's place in that page.
    """
    _, kv_heads, page_size, head_dim = pool
    stripes, pieces = positions.max() // LANES + 1, LANES // PIECE
    visits = np.empty((stripes * len(positions), 3), np.int64)
    slots = np.empty((len(visits), pieces, 2), np.int64)
    columns, count = np.empty(pieces, np.int64), 0
    for start in range(0, stripes * LANES, LANES):
        for piece in range(pieces):
            columns[piece] = min((start + piece * PIECE) // page_size, tables.shape[1] - 1)
        for row in range(len(positions)):
            if start > positions[row] or start + LANES <= positions[row] + 1 - window:
                continue
            same = count > 0 and visits[count - 1, 0] == start and visits[count - 1, 2] == row
            for piece in range(pieces):
                same = same and tables[branches[row], columns[piece]] == tables[branches[row - 1], columns[piece]]
            if not same:
                visits[count, 0], visits[count, 1] = start, row
                for piece in range(pieces):
                    # Past a branch's end, one of its own pages stands in, and gets the weight 0.
                    page = tables[branches[row], columns[piece]]
                    page = page if page >= 0 else tables[branches[row], 0]
                    slots[count, piece, 0] = (page * kv_heads + head) * page_size * head_dim
                    slots[count, piece, 1] = (start + piece * PIECE) % page_size
                count += 1
            visits[count - 1, 2] = row + 1
    return visits[:count], slots[:count]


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
    (rows, heads, head_dim), (visits, slots, positions) = queries.shape, reads
    scale, window, soft_cap, sinks = np.float32(options[0]), options[1], np.float32(options[2]), options[3]
    group = heads // keys.shape[1]
    # One line for each query head of each row. An odd number of vectors keeps lines from falling into one cache set.
    span = (visits[-1, 0] // LANES + 1 | 1) * LANES
    scores = np.empty((rows * group, span), np.float32)
    lines = np.empty((rows * group, head_dim), np.float32)
    masses = np.empty(rows * group, np.float32)
    for line in range(rows * group):
        row, query_head = line // group, head * group + line % group
        for i in range(head_dim):
            lines[line, i] = queries[row, query_head, i] * scale
    _score(lines, keys, visits, slots, group, scores)
    for line in range(rows * group):
        end = positions[line // group] + 1
        hidden = max(0, end - window)
        skipped = hidden // LANES * LANES
        sink = sinks[head * group + line % group] if len(sinks) else np.float32(-np.inf)
        masses[line] = _exponentiate(scores[line, skipped:], hidden - skipped, end - skipped, soft_cap, sink)
    lines[:] = 0
    _weigh(scores, values, visits, slots, positions, group, lines)
    for line in range(rows * group):
        row, query_head = line // group, head * group + line % group
        for i in range(head_dim):
            out[row, query_head, i] = lines[line, i] / masses[line]


@kernel()
def _score(lines: Array, keys: Array, visits: Array, slots: Array, group: int, scores: Array) -> None:
    (_, _, head_dim, page_size), span = keys.shape, scores.shape[1]
    upcoming = np.zeros(head_dim, np.int64)  # a stripe of keys fills one cache line for each dimension
    later = 0
    for visit in range(len(visits)):
        at = slots[visit]
        pieces = (at[0, 0] + at[0, 1], at[1, 0] + at[1, 1], at[2, 0] + at[2, 1], at[3, 0] + at[3, 1])
        start, end = visits[visit, 0], visits[visit, 2] * group
        for line in range(visits[visit, 1] * group, end, TILE_ROWS):
            later = _ahead(later, visit)
            if later // _PACE < len(visits):
                _cache_lines(slots, later // _PACE, upcoming)
            c, a = (scores, line * span + start, span), (lines, line * head_dim, head_dim)
            rows = min(TILE_ROWS, end - line)
            if page_size % LANES:
                narrow_tile(c, a, (keys, pieces, page_size), (keys, 0, upcoming), rows, head_dim, False)
            else:
                narrow_tile(c, a, (keys, pieces[0], page_size), (keys, 0, upcoming), rows, head_dim, False)


@kernel()
def _ahead(later: int, visit: int) -> int:
    """Moves the prefetching on, so that it gains ground while many rows share a visit and memory would be idle."""
    return min(max(later + 1, (visit + _NEAREST) * _PACE), (visit + _FARTHEST) * _PACE)


@kernel()
def _cache_lines(slots: Array, visit: int, offsets: Array) -> None:
    each = len(offsets) * PIECE // LANES
    for piece in range(LANES // PIECE):
        first = slots[visit, piece, 0] + slots[visit, piece, 1] * len(offsets)
        for i in range(np.uint64(each)):
            offsets[np.uint64(piece * each) + i] = first + np.int64(i) * LANES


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
def _weigh(
    scores: Array, values: Array, visits: Array, slots: Array, positions: Array, group: int, lines: Array
) -> None:
    head_dim, span = lines.shape[1], scores.shape[1]
    tokens = np.zeros((len(visits) + _LONGEST_RUN + _FARTHEST) * LANES, np.int64)  # with room to prefetch past the end
    for visit in range(len(visits)):
        for i in range(LANES):
            tokens[visit * LANES + i] = (
                slots[visit, i // PIECE, 0] + (slots[visit, i // PIECE, 1] + i % PIECE) * head_dim
            )
    wide, visit, later = head_dim // TILE_COLUMNS * TILE_COLUMNS, 0, 0
    while visit < len(visits):
        start, low, high, run = visits[visit, 0], visits[visit, 1], visits[visit, 2], 1
        while run < min(_LONGEST_RUN, len(visits) - visit):
            if visits[visit + run, 1] != low or visits[visit + run, 2] != high:
                break
            run += 1
        here = tokens[visit * LANES :]
        # Slots past the last token hold what the page's earlier owner left, and 0 times its NaN would be NaN.
        depth = min(run * LANES, positions[low:high].max() + 1 - start)
        for line in range(low * group, high * group, TILE_ROWS):
            rows = min(TILE_ROWS, high * group - line)
            later = _ahead(later + run - 1, visit)
            upcoming = tokens[later // _PACE * LANES :]
            a = (scores, line * span + start, span)
            for at in range(0, wide, TILE_COLUMNS):
                c = (lines, line * head_dim + at, head_dim)
                wide_tile(c, a, (values, at, here), (values, at, upcoming), rows, depth, True)
            for at in range(wide, head_dim, LANES):
                c = (lines, line * head_dim + at, head_dim)
                narrow_tile(c, a, (values, at, here), (values, at, upcoming), rows, depth, True)
        visit += run
