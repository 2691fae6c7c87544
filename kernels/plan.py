"""Where each row of a packed batch sits in the paged KV pool."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Segment(NamedTuple):
    """`size` consecutive tokens of one branch, from position `start`, and the pages of that branch."""

    pages: Sequence[int]
    start: int
    size: int


class Group(NamedTuple):
    """Adjacent rows whose page tables agree on the columns from `first_column`, which hold `pages`."""

    rows: slice
    first_column: int
    pages: Tensor
    last_position: int  # of any of the rows


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """One row a token. A row attends to its branch's positions up to its own. A branch's rows are adjacent.

    Adjacent rows read the pages that they share once, so callers sort branches by page table. Any order is correct.
    The Triton kernels skip a row at position -1, which pads a batch to a fixed size.
    """

    tables: Tensor  # [any number, columns] of int32, padded with -1
    branches: Tensor  # [rows], the row's index into `tables`
    positions: Tensor  # [rows]
    host: tuple[np.ndarray, np.ndarray, np.ndarray]  # the same three, since reading them back would stall a GPU
    runs: int  # at least the number of branches that have rows

    @classmethod
    def of(cls, runs: Sequence[Segment], device: torch.device) -> "AttentionPlan":
        tables = np.full((len(runs), max(len(run.pages) for run in runs)), -1, np.int32)
        for table, run in zip(tables, runs, strict=True):
            table[: len(run.pages)] = run.pages
        branches = np.repeat(np.arange(len(runs), dtype=np.int32), [run.size for run in runs])
        positions = np.array([p for run in runs for p in range(run.start, run.start + run.size)], np.int32)
        host = tables, branches, positions
        return cls(upload(tables, device), upload(branches, device), upload(positions, device), host, len(runs))

    @cached_property
    def groups(self) -> list[Group]:
        """The edges of the forest that the page tables spell out, each after its parent."""
        tables, branches, positions = self.host
        first_row = [*np.flatnonzero(np.diff(branches, prepend=-1)).tolist(), len(branches)]
        used = branches[first_row[:-1]].tolist()
        groups = []
        for low, high, start, end in _edges(tables[used]):
            rows = slice(first_row[low], first_row[high])
            groups.append(Group(rows, start, self.tables[used[low], start:end], int(positions[rows].max())))
        return groups


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Does not wait for a GPU, as a copy from pageable memory may."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _edges(tables: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
    """Yields (first branch, end branch, first column, end column) for each run of pages that branches share."""
    lengths = (tables >= 0).sum(1)
    common = ((tables[1:] == tables[:-1]) & (tables[1:] >= 0)).cumprod(1).sum(1)  # with the next branch
    stack = [(0, len(tables), 0)]
    while stack:
        low, high, start = stack.pop()
        end = int(common[low : high - 1].min() if high - low > 1 else lengths[low])
        if end > start:
            yield low, high, start, end
        if high - low > 1:
            cuts = [low, *(low + 1 + np.flatnonzero(common[low : high - 1] == end)).tolist(), high]
            stack += [(cuts[i], cuts[i + 1], end) for i in range(len(cuts) - 1)]
