"""Turns the scheduler's plan into the arrays of one pass. Page tables persist, so a pass carries only changes."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, filterfalse
from typing import Any

import numpy as np
from numpy.typing import NDArray

from branchwise.engine.kv import Branch
from branchwise.engine.kv.offload.transfers import Load
from branchwise.engine.runtime.requests import Plan, Taps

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


class BatchBuilder:
    """Builds batches. A seat is a row of the backbone's page tables; a branch keeps the seat that holds its table."""

    def __init__(self) -> None:
        self.taps: set[Taps] = set()  # of the last batch's requests
        self._tables: list[bytes] = []  # by seat
        self._held: list[tuple[int, int]] = []  # each seat's revision and last page
        self._by_revision: dict[int, int] = {}
        self._by_page: dict[int, int] = {}
        self._order: list[int] = []  # seats sorted by table, so that those which share pages are adjacent
        self._ranks = np.empty(0, np.uint16)  # each seat's place in that order, in a type that sorts by radix

    def build(self, plan: Plan) -> Batch:
        seats, changes = self._seat([request.branch for request in plan.requests])
        tokens, ends, sizes = pack(plan.tokens), pack(plan.ends), pack(plan.sizes)
        row_ends = sizes.cumsum()
        positions = np.arange(len(tokens)) + (ends - row_ends).repeat(sizes)
        row_seats = pack(seats).repeat(sizes)
        order = self._ranks[row_seats].argsort(kind="stable")
        places = np.empty(len(order), np.int32)
        places[order] = np.arange(len(order))
        taps = [request.taps for request in plan.requests]
        self.taps = {taps[0]} if taps.count(taps[0]) == len(taps) else set(taps)  # comparing is faster than hashing
        return Batch(
            rows=np.array([tokens, row_seats, positions], np.int32).take(order, 1),
            last_rows=places[row_ends - 1],
            observed=pack(plan.pooled),
            changes=changes,
            taps=tuple(sorted(set().union(*self.taps))),
            copies=plan.copies,
            loads=plan.loads,
        )

    def _seat(self, branches: Sequence[Branch]) -> tuple[list[int], Integers]:
        tables, by_revision = self._tables, self._by_revision
        seats = [by_revision.get(branch.revision, -1) for branch in branches]
        changes: list[int] = []  # seat, column, page, and so on
        if moved := [index for index, seat in enumerate(seats) if seat < 0]:
            taken = set(seats)
            for index in moved:  # a branch that has just started a new page keeps its seat
                branch = branches[index]
                for page in branch.table[:-3:-1] if branch.revision not in by_revision else ():
                    if (seat := self._by_page.get(page, -1)) not in taken:
                        self._write(seat, branch, changes)
                        taken.add(seat)
                        break
            vacant = filterfalse(taken.__contains__, count())
            for index in moved:
                if branches[index].revision not in by_revision:
                    self._write(next(vacant), branches[index], changes)
                seats[index] = by_revision[branches[index].revision]
            self._order.sort(key=tables.__getitem__)
            self._ranks = pack(self._order).argsort().astype(np.min_scalar_type(len(tables)))
        return seats, np.ascontiguousarray(pack(changes).reshape(-1, 3).T)

    def _write(self, seat: int, branch: Branch, changes: list[int]) -> None:
        if seat == len(self._tables):
            self._tables.append(b"")
            self._held.append((-1, -1))
            self._order.append(seat)
        table = branch.table
        old, new = self._tables[seat], table.tobytes()
        same = len(old) // _PAGE_BYTES
        if not new.startswith(old):
            ours, theirs = (np.frombuffer(each, np.int32, min(same, len(table))) for each in (old, new))
            same = int(np.append(ours != theirs, True).argmax())
        for column in range(same, max(len(old), len(new)) // _PAGE_BYTES):
            changes += seat, column, table[column] if column < len(table) else -1
        revision, page = self._held[seat]
        if self._by_revision.get(revision) == seat:
            del self._by_revision[revision]
        if self._by_page.get(page) == seat:
            del self._by_page[page]
        self._by_revision[branch.revision] = self._by_page[table[-1]] = seat
        self._tables[seat], self._held[seat] = new, (branch.revision, table[-1])


def pack(values: Sequence[int], code: str = "i") -> NDArray[Any]:
    """Makes an array of 32-bit integers, or with the code `q` of 64-bit ones, in a third of `np.array`'s time."""
    return np.frombuffer(bytearray(struct.pack(f"{len(values)}{code}", *values)), code)
