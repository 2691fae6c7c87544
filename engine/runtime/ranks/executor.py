"""Runs plans on a generator's ranks, from a driver process that is not itself a rank.

The driver holds the trees and the scheduler, so the ranks never diverge. States stay on the head rank, and the driver
has only their numbers. Passes are numbered too, and a call's priority is that of the last pass that it needs. So the
head rank samples from one micro-batch before it runs the next, although the driver asked for the passes first.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from branchwise.engine.runtime.batch import Integers, pack
from branchwise.engine.runtime.executor import DeviceExecutor
from branchwise.engine.runtime.ranks.client import Ranks
from branchwise.engine.runtime.ranks.group import require_package
from branchwise.engine.runtime.ranks.layout import Layout
from branchwise.engine.runtime.ranks.micro_batches import split
from branchwise.engine.runtime.ranks.wire import decode, encode
from branchwise.engine.runtime.requests import Drawn, ForwardOutput, Plan, PoolMemory, Sampling, State, Taps


@dataclass(eq=False, slots=True)
class _Handle:
    """Stands for a list of states on the head rank. A `State` is a pair of a handle and an index."""

    number: int
    after: int  # the pass that must run before they exist
    freed: deque[int]

    def __del__(self) -> None:
        self.freed.append(self.number)


class _Draws:
    """The tokens of one `sample`, which arrive in waves: one for each micro-batch that they are sampled from."""

    def __init__(self, ranks: Ranks, places: Sequence[Sequence[int]], calls: Sequence[Future[Any]]) -> None:
        self._ranks, self._places, self._calls = ranks, places, calls
        self._order = pack(list(itertools.chain(*places))).argsort()
        self.waves = np.arange(len(places), dtype=np.int32).repeat(list(map(len, places)))[self._order]

    def fill_placeholders(self, tokens: Integers) -> None:
        """Waits only for the waves that these tokens need."""
        wanted, drawn = ~tokens[tokens < 0], np.empty_like(self.waves)
        for wave in np.unique(self.waves[wanted]):
            drawn[self._places[wave]] = self._read(self._calls[wave])[0]
        tokens[tokens < 0] = drawn[wanted]

    def read(self) -> Drawn:
        columns = (list(itertools.chain(*parts)) for parts in zip(*map(self._read, self._calls), strict=True))
        tokens, logprobs, likeliest = ([column[place] for place in self._order.tolist()] for column in columns)
        return tokens, logprobs, likeliest

    def _read(self, call: Future[Any]) -> Any:
        return decode(self._ranks.results([call])[0])


class RanksExecutor(DeviceExecutor):
    """Serves tensor parallelism, pipeline parallelism, and both at once. Each rank's `load` gets the `job`."""

    def __init__(self, layout: Layout, job: Mapping[str, Any], on_gpu: bool) -> None:
        super().__init__()
        if layout.shards > 1:
            require_package("deepspeed", "tensor_parallel")
        self._layout, self._group = layout, Ranks(layout.ranks)
        self.ranks, self.close = self._group.processes, self._group.close
        self.overlaps = on_gpu or layout.stages > 1
        self._numbers, self._freed = itertools.count(), deque[int]()
        self._first_pass = self._last_pass = 0  # of the last plan
        self._running: deque[Future[Any]] = deque()  # the head rank's last pass of each plan
        self._draws = _Draws(self._group, [], [])
        self.shards = self._group.results(self.call_all("load", layout=vars(layout), **job))  # what each rank holds

    def call_all(self, function: str, **arguments: Any) -> list[Future[Any]]:
        """Queues a call on every rank, after the passes so far."""
        return self._group.call(function, priority=self._last_pass, **arguments)

    def forward(self, plan: Plan) -> list[State]:
        if len(self._running) > 1:  # the driver stays at most one plan ahead
            self.seconds, self.reduce_seconds = self._group.results([self._running.popleft()])[0]
        states: list[State] = [None] * len(plan)
        with self._group.in_step():
            batch, self._first_pass = self._build(plan), self._last_pass + 1
            most = 1 if plan.drafts else self._layout.stages  # a draft pools the rows before it
            for chunks, part in split(batch, pack(plan.sizes), self._draws.waves, most):
                self._draws.fill_placeholders(part.rows[0])
                self._last_pass += 1
                handle, head = self._handle(self._last_pass), self._layout.head_rank
                shared = {"batch": encode(part), "priority": self._last_pass}
                self._group.call("run", [rank for rank in range(len(self.ranks)) if rank != head], **shared)
                [call] = self._group.call(
                    "run_and_hold",
                    [head],
                    **shared,
                    number=handle.number,
                    kinds=list(self._builder.taps),
                    earlier=_addresses([plan.requests[chunk].state for chunk in chunks] if part.taps else []),
                    freed=[self._freed.popleft() for _ in range(len(self._freed))],
                )
                for index, chunk in enumerate(chunks.tolist()):
                    states[chunk] = handle, index
            self._running.append(call)
        return states

    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        by_pass: dict[int, list[int]] = {}
        for place, (handle, _) in enumerate(states):
            by_pass.setdefault(max(handle.after, self._first_pass), []).append(place)
        waves, calls = [by_pass[number] for number in sorted(by_pass)], []
        for places in waves:
            distinct = {id(samplings[place]): samplings[place] for place in places}
            own = {"keys": [keys[place] for place in places], "which": [id(samplings[place]) for place in places]}
            calls.append(self._ask("sample", [states[place] for place in places], samplings=encode(distinct), **own))
        self._draws = _Draws(self._group, waves, calls)
        return self._draws.read

    def logits(self, states: Sequence[State]) -> Tensor:
        return torch.from_numpy(decode(self._group.results([self._ask("logits", states)])[0]))

    def keep(self, state: State) -> State:
        self._ask("keep", [state], number=(handle := self._handle(state[0].after)).number)
        return handle, 0

    def export(self, states: Sequence[State], taps: Sequence[Taps]) -> Callable[[], list[ForwardOutput] | None]:
        after = max(handle.after for handle, _ in states)
        kept = [self._handle(after) for _ in states]
        call, polls = self._ask("export", states, taps=taps, numbers=[each.number for each in kept]), itertools.count()

        def arrived() -> list[ForwardOutput] | None:
            if self.overlaps and not next(polls) and not call.done():
                return None  # a tick later it waits, since polling would take a core from the ranks
            outputs = decode(self._group.results([call])[0])
            return [replace(output, state=(handle, 0)) for output, handle in zip(outputs, kept, strict=True)]

        return arrived

    def resize(self, pages: int) -> None:
        if self.close.alive:
            self._group.results(self.call_all("resize", pages=pages))

    def memory(self) -> list[PoolMemory]:
        reports = self._group.results(self.call_all("memory")) if self.close.alive else []
        return [PoolMemory(*report) for report in reports]

    def _handle(self, after: int) -> _Handle:
        return _Handle(next(self._numbers), after, self._freed)

    def _ask(self, function: str, states: Sequence[State], **arguments: Any) -> Future[Any]:
        """Queues a call on the head rank, which runs as soon as the states exist."""
        after, head = max(handle.after for handle, _ in states), self._layout.head_rank
        return self._group.call(function, [head], priority=after, states=_addresses(states), **arguments)[0]


def _addresses(states: Sequence[State]) -> list[tuple[int, int] | None]:
    return [state and (state[0].number, state[1]) for state in states]
