"""Cuts a pass into micro-batches, so that each pipeline stage has one to work on."""

from dataclasses import replace

import numpy as np

from branchwise.engine.runtime.batch import Batch, Integers

_FEWEST_ROWS = 4  # in a micro-batch
_MOST_MISSING = 0.25  # the share of its rows that a micro-batch goes without, rather than wait for later tokens


def split(batch: Batch, sizes: Integers, waves: Integers, most: int) -> list[tuple[Integers, Batch]]:
    """Returns up to `most` micro-batches, each with the numbers of its chunks, in the order in which they must run.

    A chunk has `sizes` rows. Draw i arrives in wave `waves[i]`, and the row with its placeholder waits for that.
    Keeping each wave together lets the first stage start on the next tokens while the last still works on these.
    """
    rows = batch.rows.shape[1]
    if (count := min(most, rows // _FEWEST_ROWS)) < 2:
        return [(np.arange(len(sizes), dtype=np.int32), batch)]
    tokens, _, starts = batch.rows[:, batch.last_rows + 1 - sizes]
    awaited = np.full(len(sizes), -1)
    awaited[tokens < 0] = waves[~tokens[tokens < 0]]
    # A chunk may read pages that another writes in this pass. The writer starts earlier, and with a known token.
    order = np.lexsort((np.where(awaited < 0, starts, batch.last_rows), awaited))
    ends, cuts = sizes[order].cumsum(), []
    for wave in range(count - 1):
        even, ready = rows * (wave + 1) // count, sizes[awaited <= wave].sum()
        cuts.append(ends.searchsorted(ready if 0 < even - ready <= _MOST_MISSING * rows / count else even) + 1)
    parts = [
        part[batch.last_rows[part].argsort()].astype(np.int32) for part in np.split(order, sorted(cuts)) if part.size
    ]
    later = replace(batch, changes=batch.changes[:, :0], copies=[], loads=[])  # the first does these for all
    return [(part, _select(later if number else batch, part, sizes[part])) for number, part in enumerate(parts)]


def _select(batch: Batch, chunks: Integers, sizes: Integers) -> Batch:
    last_rows = sizes.cumsum(dtype=np.int32) - 1
    rows = np.arange(last_rows[-1] + 1) + (batch.last_rows[chunks] - last_rows).repeat(sizes)
    return replace(batch, rows=batch.rows[:, rows], last_rows=last_rows, observed=batch.observed[chunks])
