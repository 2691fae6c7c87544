"""Writes steps before they are asked for, in rows that would be idle.

A step depends only on its path and its sampling, so one that is written early is the one that would be written later.
It stays outside the tree, the budget and the verifier until a claim takes it, so it changes only the search's speed.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from branchwise.engine.kv.cache import common_length
from branchwise.engine.runtime.requests import Sampling, TreeUsage
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.budget import Budget, Claim
from branchwise.engine.search.node import Node
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.steps import CUE_TOKENS

Place = tuple[Node, int]  # a parent, and the index of its child
WriteStep = Callable[[Node, int, Sampling, Claim, TreeUsage], Coroutine[Any, Any, Node]]

_NO_LIMIT = 2**62
_LEAST_CHANCE = 0.2  # that a guessed step will be wanted
_RESTART_CHANCE, _REPEATED_RESTART_CHANCE = 0.5, 0.8  # that a search goes back to its root: at first, and once it has
_FREE_SHARE = 0.25  # of the pool, which early steps leave alone


@dataclass
class Lengths:
    """Of the rollouts so far, to tell how many more a budget will pay for."""

    mean: float = 0.0
    count: int = 0

    def add(self, tokens: int) -> None:
        self.count = min(self.count + 1, 64)  # from then on, the older ones fade
        self.mean += (tokens - self.mean) / self.count

    def expect(self, written: int, least: int) -> float:
        """The length of one that has `written` tokens and goes on. With little to go by, it errs on the long side."""
        return max(self.mean, 1.25 * written) if self.count >= 4 else max(self.mean, least, 3 * written)


@dataclass(eq=False)
class _Early:
    sampling: Sampling
    usage: TreeUsage
    claim: Claim  # of its own, which only counts
    task: "asyncio.Task[Node]"


@dataclass(eq=False)
class _Rollout:
    sampling: Sampling
    place: Place | None  # of its next early step. None once it has ended
    written: int = 0
    step: _Early | None = None


@dataclass(eq=False)
class Lookahead:
    """Rollouts that wait for the budget come first. Then come the children that the algorithm is likely to ask for."""

    runtime: Runtime
    policy: Policy
    write: WriteStep
    budget: Budget
    root: Node
    usage: TreeUsage
    sampling: Sampling
    lengths: Lengths
    step_tokens: int
    _prompt_tokens: int = 0  # that were computed
    _steps: dict[Place, _Early] = field(default_factory=dict)
    _rollouts: dict[Claim, _Rollout] = field(default_factory=dict)
    _guesses: dict[Place, Sampling] = field(default_factory=dict)
    _usages: list[TreeUsage] = field(default_factory=list)
    _changed: bool = False
    _width: int = 0  # children in the last expansion
    _restarted: bool = False
    _opened: int = 0  # steps that could go on
    _expanded: int = 0  # of those

    def open(self) -> None:
        self.runtime.fillers[self._fill], self._prompt_tokens = None, self.usage.computed

    async def close(self) -> None:
        self.runtime.fillers.pop(self._fill, None)
        steps, self._steps = self._steps.values(), {}
        for early in steps:
            self._drop(early)
        await asyncio.gather(*(early.task for early in steps), return_exceptions=True)
        self._charge()

    def rolling_out(self, claim: Claim, place: Place, sampling: Sampling) -> None:
        self._rollouts[claim], self._changed = _Rollout(sampling, place), True

    def settled(self, claim: Claim) -> None:
        if self._rollouts.pop(claim, None) and 0 < claim.used < claim.granted:
            self.lengths.add(claim.used)
        self._changed = True

    def expanding(self, node: Node, children: int) -> None:
        self._width, self._changed = children, True
        self._restarted |= node is self.root and bool(node.children)
        self._expanded += node is not self.root and not node.requested

    def expanded(self, child: Node, sampling: Sampling) -> None:
        self._opened += not child.terminal
        self._guess_below(child, sampling)

    async def take(self, place: Place, sampling: Sampling, claim: Claim) -> Node | None:
        """The step at `place`, if it was begun early and the claim would not have cut it short."""
        if (early := self._steps.pop(place, None)) is None:
            return None
        if early.sampling == sampling:
            early.usage.priority = self.usage.priority  # it is wanted now
            if len((node := await early.task).tokens) < claim.granted - claim.used:
                claim.used += len(node.tokens)
                return node
        self._drop(early)
        return None

    def _charge(self) -> None:
        """Leaves each distinct token of the tree as computed once, and all the other work as discarded."""
        usage, early, self._usages = self.usage, self._usages, []
        if early:
            done = usage.computed + sum(each.computed for each in early)
            usage.computed = min(done, self._prompt_tokens + _distinct_tokens(self.root))
            usage.discarded += done - usage.computed + sum(each.discarded for each in early)
            usage.recomputed += sum(each.recomputed for each in early)

    def _fill(self, idle: int) -> int:
        pool = self.runtime.cache.pool
        if not self._changed or pool.free < _FREE_SHARE * pool.size:
            return 0
        for place in [place for place in self._steps if place[0].pruned]:
            self._drop(self._steps.pop(place))
        started = self._continue_rollouts(idle)
        started += self._start_guesses(idle - started) if self._width and started < idle else 0
        self._changed = started == idle  # it may have wanted more
        return started

    def _continue_rollouts(self, idle: int) -> int:
        """As far down the queue as the budget is expected to reach."""
        started, left = 0, float(self.budget.remaining)
        for claim, rollout in list(self._rollouts.items()):
            if (step := rollout.step) and step.task.done() and not claim.served.is_set():
                self._advance(claim, rollout, step)
            if left <= 0 or started == idle:
                break
            if rollout.place and not (rollout.step or claim.served.is_set() or rollout.place[0].pruned):
                rollout.step = self._steps.get(rollout.place) or self._start(rollout.place, rollout.sampling)
                started += 1
            written = max(claim.used, rollout.written + (rollout.step.claim.used if rollout.step else 0))
            left -= min(claim.cap, self.lengths.expect(written, self.step_tokens)) if rollout.place else written
        return started

    def _advance(self, claim: Claim, rollout: _Rollout, step: _Early) -> None:
        rollout.step, rollout.place = None, None
        if step.task.cancelled() or step.task.exception() or step.sampling != rollout.sampling:
            return
        node = step.task.result()
        if rollout.written and node.parent:  # as a rollout does
            self.policy.evict(node.parent)
        rollout.written += len(node.tokens)
        if node.terminal:
            self.budget.lower(claim, rollout.written + CUE_TOKENS + 1)
        else:
            rollout.place = node, 0

    def _start_guesses(self, idle: int) -> int:
        """The likeliest first, until the tokens that are expected to be taken exceed the rest of the budget."""
        root, ahead = self.root, sum(early.claim.used * self._chance(*place) for place, early in self._steps.items())
        for index in range(root.requested, root.requested + 8 * self._width):
            self._guesses.setdefault((root, index), self.sampling)
        self._guesses = {
            (node, index): sampling
            for (node, index), sampling in self._guesses.items()
            if index >= node.requested and (node, index) not in self._steps and not node.pruned
        }
        if ahead >= self.budget.remaining:
            return 0
        chances = {place: self._chance(*place) for place in reversed(self._guesses)}
        likely = [
            place for place in sorted(chances, key=chances.__getitem__, reverse=True) if chances[place] >= _LEAST_CHANCE
        ]
        for place in likely[:idle]:
            self._start(place, self._guesses.pop(place), guessed=True)
        return len(likely[:idle])

    def _chance(self, parent: Node, index: int) -> float:
        """Each level that is yet to be asked for must be, and a node with a low score is the less likely."""
        chance, expands = 1.0, min(1.0, (self._expanded + 1) / (self._opened + 1))
        while index >= parent.requested and chance >= _LEAST_CHANCE:
            if parent.parent is None:
                again = _REPEATED_RESTART_CHANCE if self._restarted else _RESTART_CHANCE
                return chance * again ** ((index - parent.requested) // self._width + 1)
            chance *= expands if parent.score is None else expands * (1 + parent.score) / 1.5
            parent, index = parent.parent, parent.path[-1]
        return chance

    def _guess_below(self, node: Node, sampling: Sampling) -> None:
        if not node.terminal:
            self._guesses |= {(node, index): sampling for index in range(self._width)}
        self._changed = True

    def _start(self, place: Place, sampling: Sampling, guessed: bool = False) -> _Early:
        def ended(task: "asyncio.Task[Node]") -> None:
            self._changed = True
            if not (task.cancelled() or task.exception()) and guessed:
                self._guess_below(task.result(), sampling)

        usage, claim = TreeUsage(self.usage.taps), Claim(_NO_LIMIT, _NO_LIMIT)
        task = asyncio.create_task(self.write(*place, sampling, claim, usage))
        task.add_done_callback(ended)
        self._usages.append(usage)
        self._steps[place] = _Early(sampling, usage, claim, task)
        return self._steps[place]

    def _drop(self, early: _Early) -> None:
        task = early.task
        if not (task.cancel() or task.cancelled() or task.exception()):
            self.policy.release(task.result())


def _distinct_tokens(root: Node) -> int:
    """The size of the trie of all the tokens that the tree's steps have fed."""
    total, pending = 0, [[root]]
    while pending:
        alike: dict[tuple[int, ...], list[Node]] = defaultdict(list)
        for child in (child for duplicate in pending.pop() for child in duplicate.children):
            alike[child.tokens[: child.pooled]].append(child)
        total += sum(map(len, alike)) - sum(common_length(*pair) for pair in pairwise(sorted(alike)))
        pending += alike.values()
    return total
