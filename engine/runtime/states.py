"""Hidden states on the device. However many rows are gathered or kept, that takes the same few operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.runtime.batch import pack
from branchwise.engine.runtime.requests import State, Taps
from branchwise.kernels.plan import upload


@dataclass(eq=False, slots=True)
class Block:
    """Holds a state in each row. A `State` is a pair of a block and a row index."""

    hidden: Tensor
    features: dict[Taps, Tensor]


@dataclass(eq=False, slots=True)
class _Table(Block):
    """A block of kept states, whose rows are handed out and taken back."""

    size: int = 0
    free: list[int] = field(default_factory=list)
    unwritten: dict[int, State] = field(default_factory=dict)  # what each row is still to be copied from


class _Kept(tuple[_Table, int]):
    """A state that gives its row back when the last reference to it goes."""

    __slots__ = ()

    def __del__(self) -> None:
        self[0].free.append(self[1])


_NOTHING = Block(torch.empty(1, 0), {}), 0  # the state of a request that has observed no token


class States:
    """Gathers states, and keeps them past their pass. What is kept is copied all at once, before the next gather."""

    def __init__(self) -> None:
        self._tables: dict[frozenset[Taps], _Table] = {}

    def keep(self, state: State, features: bool = True) -> State:
        """Returns a copy of the state that does not hold its pass's memory."""
        block = state[0]
        kinds = frozenset(block.features if features else ())
        if (table := self._tables.get(kinds)) is None:
            empty = {taps: block.features[taps][:0].clone() for taps in kinds}
            table = self._tables[kinds] = _Table(block.hidden[:0].clone(), empty)
        if block is table:
            return state
        if not table.free:
            table.free.append(table.size)
            table.size += 1
        table.unwritten[row := table.free.pop()] = state
        return _Kept((table, row))

    def hidden(self, states: Sequence[State]) -> Tensor:
        self._write_kept()
        return _gather(states, lambda block: block.hidden)

    def features(self, states: Sequence[State], taps: Taps, like: Tensor | None = None) -> Tensor:
        """Gathers each state's features. They are zero, in the form of a row of `like`, if it has none."""

        def part(block: Block) -> Tensor:
            if like is None or taps in block.features:
                return block.features[taps]
            return torch.zeros_like(like[:1]).expand(len(block.hidden), -1, -1)

        self._write_kept()
        return _gather(states if all(states) else [state or _NOTHING for state in states], part)

    def _write_kept(self) -> None:
        for kinds in sorted(self._tables, key=len, reverse=True):  # the table with no features copies from the others
            if (table := self._tables[kinds]).unwritten:
                _write(table)


def _write(table: _Table) -> None:
    rows, sources = upload(pack(list(table.unwritten), "q"), table.hidden.device), list(table.unwritten.values())

    def written(part: Callable[[Block], Tensor]) -> Tensor:
        target = part(table)
        if len(old := target) < table.size:
            target = old.new_empty(2 * table.size, *old.shape[1:])
            target[: len(old)] = old
        return target.index_copy_(0, rows, _gather(sources, part))

    table.hidden = written(lambda block: block.hidden)
    table.features = {taps: written(lambda block: block.features[taps]) for taps in table.features}  # noqa: B023
    table.unwritten.clear()


def _gather(states: Sequence[State], part: Callable[[Block], Tensor]) -> Tensor:
    blocks, rows = [state[0] for state in states], [state[1] for state in states]
    first = part(blocks[0])
    if blocks.count(blocks[0]) == len(blocks):
        if len(rows) == len(first) and rows == list(range(len(rows))):
            return first
        return first.index_select(0, upload(pack(rows), first.device))
    numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks))}
    owners = pack([numbers[block] for block in blocks])
    order = owners.argsort(kind="stable")
    wanted, places = upload(np.stack([pack(rows)[order], order.argsort()]), first.device)
    pieces = zip([first, *map(part, list(numbers)[1:])], wanted.split(np.bincount(owners).tolist()), strict=True)
    return torch.cat([whole.index_select(0, own) for whole, own in pieces]).index_select(0, places)
