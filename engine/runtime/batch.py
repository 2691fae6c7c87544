"""Turns the scheduler's chunks into the arrays of one pass. Page tables persist, so a pass carries only changes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.kv import Branch
from branchwise.engine.kv.offload.transfers import Load
from branchwise.engine.runtime.requests import ScheduledChunk, Taps

Integers = NDArray[np.int32]

_PAGE_BYTES = 4  # bytes per page-table entry


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass, as the backbone or each of its ranks receives it."""

    rows: Integers  # [3, rows]: each row's token, seat and position
    last_rows: Integers  # the index of each chunk's last row
    observed: Integers  # how many of each chunk's last rows are pooled
    changes: Integers  # [3, changes] to the page tables: seat, column and page
    taps: Taps
    copies: list[tuple[int, int]]
    loads: list[Load]


class Planner:
    """Builds batches. A seat is a row of the backbone's page tables; a branch keeps the seat that holds its table."""

    def __init__(self) -> None:
        self._tables: list[bytes] = []  # by seat
        self._held: list[tuple[int, int]] = []  # each seat's revision and last page
        self._by_revision: dict[int, int] = {}
        self._by_page: dict[int, int] = {}
        self._order: list[int] = []  # seats sorted by table, so that those which share pages are adjacent
        self._ranks = np.empty(0, np.intp)  # each seat's place in that order

    def plan(self, chunks: Sequence[ScheduledChunk]) -> Batch:
        seats, changes = self._seat([chunk.branch for chunk in chunks])
        tokens = np.frombuffer(b"".join([chunk.tokens for chunk in chunks]), np.int32)
        starts = _integers([chunk.start for chunk in chunks])
        sizes = _integers([chunk.end for chunk in chunks]) - starts
        ends = sizes.cumsum()
        positions = np.arange(len(tokens)) + (starts + sizes - ends).repeat(sizes)
        row_seats = _integers(seats).repeat(sizes)
        order = self._ranks[row_seats].argsort(kind="stable")
        return Batch(
            rows=np.array([tokens, row_seats, positions], np.int32).take(order, 1),
            last_rows=order.argsort()[ends - 1].astype(np.int32),
            observed=_integers([chunk.observed for chunk in chunks]),
            changes=changes,
            taps=tuple(sorted(set().union(*{chunk.taps for chunk in chunks}))),
            copies=[chunk.copy for chunk in chunks if chunk.copy],
            loads=[chunk.load for chunk in chunks if chunk.load],
        )

    def _seat(self, branches: Sequence[Branch]) -> tuple[list[int], Integers]:
        tables, by_revision = self._tables, self._by_revision
        seats = [by_revision.get(branch.revision, -1) for branch in branches]
        changes: tuple[list[int], list[int], list[int]] = [], [], []
        if moved := {branch: -1 for branch, seat in zip(branches, seats, strict=True) if seat < 0}:
            taken = set(seats)
            for branch in moved:  # a branch that has just started a new page keeps its seat
                for page in branch.table[:-3:-1]:
                    if (seat := self._by_page.get(page, -1)) not in taken:
                        moved[branch] = seat
                        taken.add(seat)
                        break
            vacant = (seat for seat in range(len(tables) + len(branches)) if seat not in taken)
            for branch, seat in moved.items():
                moved[branch] = next(vacant) if seat < 0 else seat
                self._write(moved[branch], branch, changes)
            seats = list(map(moved.get, branches, seats))
            self._order.sort(key=tables.__getitem__)
            self._ranks = _integers(self._order).argsort()
        return seats, np.array(changes, np.int32)

    def _write(self, seat: int, branch: Branch, changes: tuple[list[int], list[int], list[int]]) -> None:
        if seat == len(self._tables):
            self._tables.append(b"")
            self._held.append((-1, -1))
            self._order.append(seat)
        old, new = self._tables[seat], branch.table.tobytes()
        same = len(old) // _PAGE_BYTES
        if not new.startswith(old):
            ours, theirs = (np.frombuffer(table, np.int32, min(same, len(branch.table))) for table in (old, new))
            same = int(np.append(ours != theirs, True).argmax())
        pages = branch.table[same:].tolist() + [-1] * ((len(old) - len(new)) // _PAGE_BYTES)
        changes[0].extend([seat] * len(pages))
        changes[1].extend(range(same, same + len(pages)))
        changes[2].extend(pages)
        held = branch.revision, branch.table[-1]
        for seats, before, now in zip((self._by_revision, self._by_page), self._held[seat], held, strict=True):
            if seats.get(before) == seat:
                del seats[before]
            seats[now] = seat
        self._tables[seat], self._held[seat] = new, held


def _integers(values: list[int]) -> Integers:
    return np.frombuffer(array("i", values), np.int32)  # faster than `np.array`, which infers a type from each
