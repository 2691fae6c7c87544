"""Cuts a pass's attention into tasks, on the host and once for all layers.

Adjacent rows form tiles. Within a tile, each run of pages is read once for the rows that share it, and long runs are
split so that a small batch still fills the GPU. A task leaves one part for each of its rows, to be merged.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from branchwise.kernels.plan import AttentionPlan, edges, upload

PROGRAMS = 512  # splitting aims at this many: a few for each multiprocessor of a large GPU
_SHORTEST_SPLIT = 256  # tokens. A multiple of the attention kernel's step, and of every page size that it takes


class Task(NamedTuple):
    """The attention kernel reads these fields by position."""

    first_row: int
    end_row: int
    branch: int  # any one whose table holds the pages
    first_column: int
    end_column: int
    part: int = 0  # how many tasks precede it on its rows' path, which is the same for them all


class Work(NamedTuple):
    tasks: Tensor  # [tasks, fields of `Task`]
    first_parts: Tensor  # [rows + 1]: a row's parts lie side by side in the scratch memory, from here
    parts: int


def divide(plan: AttentionPlan, tile_rows: int, kv_heads: int, page_size: int) -> Work:
    """Splitting adds at most `PROGRAMS / kv_heads` tasks, so scratch memory does not grow with the context."""
    runs = list(_shared_runs(plan, tile_rows, page_size))
    shortest = _SHORTEST_SPLIT // page_size
    columns = sum(run.end_column - run.first_column for run in runs)
    span = shortest * -(-columns * kv_heads // (PROGRAMS * shortest))
    counts = np.zeros(len(plan.positions) + 1, np.int32)  # of each row's parts, after a leading 0
    tasks = []
    for first_row, end_row, branch, first_column, end_column, _ in runs:
        starts, earlier = range(first_column, end_column, span), int(counts[end_row])
        for part, start in enumerate(starts, earlier):
            tasks.append(Task(first_row, end_row, branch, start, min(start + span, end_column), part))
        counts[first_row + 1 : end_row + 1] += len(starts)
    tasks.sort(key=lambda task: task.first_column - task.end_column)  # a long task that started last would end alone
    first_parts, device = counts.cumsum(dtype=np.int32), plan.tables.device
    return Work(upload(np.array(tasks, np.int32), device), upload(first_parts, device), int(first_parts[-1]))


def _shared_runs(plan: AttentionPlan, tile_rows: int, page_size: int) -> Iterator[Task]:
    """Each after its parent, and without the pages that lie in the future of all its rows."""
    tables, branches, positions = plan.host
    first_rows = np.searchsorted(branches, np.arange(len(tables) + 1)).tolist()
    reach = (positions // page_size + 1).tolist()
    for top in range(0, len(reach), tile_rows):
        bottom = min(top + tile_rows, len(reach))
        base = int(branches[top])
        for low, high, start, end in edges(tables[base : branches[bottom - 1] + 1]):
            first_row, end_row = max(first_rows[base + low], top), min(first_rows[base + high], bottom)
            end = min(end, max(reach[first_row:end_row], default=0))
            if end > start:
                yield Task(first_row, end_row, base + low, start, end)
