"""The API of search algorithms. They know no pages and no batches: batching comes from awaiting together."""

import asyncio
import bisect
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random
from typing import Protocol

from branchwise.engine.errors import InputError, PrunedError, TooLongError
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.budget import Budget, Claim
from branchwise.engine.search.forecast import History
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.steps import CUE_TOKENS, Cued, Prefilled, seed_of
from branchwise.engine.search.verifier import Verifier, path_score
from branchwise.engine.search.voting import Ballot, certainty, consensus, lead
from branchwise.engine.tasks.task import Task

Algorithm = Callable[["Tree"], Awaitable[None]]


@dataclass(frozen=True)
class SearchSettings(Protocol):
    """The fields of a `Strategy`."""

    search: Algorithm
    verifier: Verifier | None
    budget: int | None
    vote: str
    aggregation: str | None
    sampling: Sampling
    seed: int
    task: Task


class Tree:
    """One problem's search, open inside `async with`.

    The tree is a pure function of the seed and of the order of the calls. An algorithm keeps it so by acting on
    results in a fixed order, as `asyncio.gather` returns them, and not as they arrive.
    """

    def __init__(
        self,
        policy: Policy,
        prompt: Prompt,
        strategy: SearchSettings,
        question: str,
        public: str | None = None,
        history: History | None = None,
    ) -> None:
        self.policy, self.prompt, self.strategy = policy, prompt, strategy
        self.budget = Budget(
            strategy.budget or prompt.budget, prompt.max_step_tokens, history or History(), policy.is_crowded
        )
        self.task = strategy.task.given(question)
        self.root = Node(
            None,
            (),
            question.encode(),
            policy.root,
            public=public,
            thought=policy.thought,
            constraints=policy.constraints,
        )
        self.random = Random(seed_of(strategy.seed, question))  # for an algorithm's own draws
        self.unscored = 0  # nodes that lay beyond the verifier's context
        self.weights: dict[Node, float] = {}  # of solutions in the vote, where an algorithm has its own
        self._cues = (self.task.is_cued if prompt.cue is None else prompt.cue) and prompt.json_schema is None
        # A claim has room for a cue, and for one token more, so that a step's own limit is not taken for the budget's.
        self._spare = 1 + (CUE_TOKENS if self._cues else 0)
        self._answers: dict[Node, str | None] = {}  # of the finished solutions
        self._growing: set[asyncio.Task[Node | None]] = set()

    async def __aenter__(self) -> "Tree":
        try:
            await self.policy.open()
        except BaseException:
            self.prune(self.root)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.prune(self.root)
        await self.halt()
        self.budget.close()

    async def halt(self) -> None:
        """Drops the steps that are still being written. Those that the budget had granted count as spent."""
        for task in self._growing:
            task.cancel()
        await asyncio.gather(*self._growing, return_exceptions=True)

    @property
    def remaining(self) -> int:
        """Tokens left in the budget. Read it while nothing is being written."""
        return self.budget.remaining

    @property
    def solved(self) -> bool:
        """Whether any solution has been finished. Read it while nothing is being written."""
        return bool(self._answers)

    @property
    def is_open(self) -> bool:
        """Whether the solutions so far show that the question has no short answer, so that more would not help."""
        return self.task.is_open([answer for node, answer in self._answers.items() if not node.pruned])

    async def expand(self, node: Node, k: int, *, temperature: float | None = None) -> list[Node]:
        """Samples and scores `k` next steps. Returns fewer, then none, as the budget runs out."""
        tasks = [self._start(node, temperature, to_end=False) for _ in range(k)]
        return [child for child in await asyncio.gather(*tasks) if child is not None]

    async def rollout(self, node: Node, *, temperature: float | None = None) -> Node | None:
        """Samples one way from `node` to a terminal node, and returns that. None if nothing could be sampled."""
        return await self._start(node, temperature, to_end=True)

    async def expand_from(self, node: Node, text: str) -> Node | None:
        """Samples one next step that starts with `text`."""
        return await self._start(node, None, to_end=False, text=text)

    def score(self, node: Node) -> float:
        """Returns the score of the path to `node`, from 0 to 1."""
        verifier = self.strategy.verifier
        if verifier is None:
            raise InputError("This search ranks by score, and there is no verifier. Set verifier=confidence.")
        return path_score(node, verifier, self.strategy.aggregation) or 0.0

    def soundness(self, node: Node) -> float:
        """Returns the lowest soundness of a step on the path to `node`, or with none, the path's score."""
        known = [step.soundness for step in node.lineage() if step.soundness is not None]
        return min(known) if known else self.score(node)

    def ballots(self) -> dict[Node, Ballot]:
        """Returns the ballots of the finished solutions that give an answer and are not pruned, in path order."""
        voters = sorted(self._answers.items(), key=lambda voter: voter[0].path)
        return {
            node: Ballot(answer, self.weights.get(node, self.score(node) if self.strategy.verifier else 1.0))
            for node, answer in voters
            if answer is not None and not node.pruned
        }

    async def certainty(self) -> float:
        """Returns the chance that the answer which now leads the vote would stay ahead of the second."""
        return await asyncio.to_thread(certainty, list(self.ballots().values()), self.strategy.vote, self.task)

    async def consensus(self) -> float:
        """Returns the leading answer's share of the vote."""
        return await asyncio.to_thread(consensus, list(self.ballots().values()), self.strategy.vote, self.task)

    async def lead(self) -> float:
        """Returns the leading answer's support in a weighted vote, less the second's."""
        return await asyncio.to_thread(lead, list(self.ballots().values()), self.task)

    def room(self, node: Node) -> int:
        """Returns the most tokens that it can take to reach the end of a solution from `node`."""
        return self.policy.room(node)

    def remember(self) -> None:
        """From now on, a sample that repeats the start of an earlier one costs nothing until they part.

        It keeps a hidden state for each token, and pays most while the earlier steps are neither evicted nor pruned.
        A rollout then waits until the budget is sure to cover it.
        """
        self.policy.remember()
        self.budget.optimistic = False  # an optimistic rollout shares nothing with the others

    def evict(self, node: Node) -> None:
        """Frees the pages that only this node holds. It can still grow, at the cost of computing them again."""
        self.policy.evict(node)
        if self.strategy.verifier:
            self.strategy.verifier.evict(node)

    def prune(self, node: Node) -> None:
        """Frees the node's subtree at once. Nothing in it can grow or vote any more."""
        self.policy.release(node)
        if self.strategy.verifier:
            self.strategy.verifier.release(node)

    def _start(
        self, parent: Node, temperature: float | None, to_end: bool, text: str = ""
    ) -> "asyncio.Task[Node | None]":
        """Takes the child's index and its place in the budget's queue now, before timing can have a say."""
        sampling = self.strategy.sampling
        if temperature is not None:
            sampling = replace(sampling, temperature=temperature)
        if text:
            sampling = Prefilled(**vars(sampling), text=text)
        room = 0 if parent.terminal else self.room(parent)
        claim = self.budget.claim(room if to_end else min(room, self.prompt.max_step_tokens + self._spare), to_end)
        task = asyncio.create_task(self._grow(parent, self._next_index(parent), sampling, claim))
        self._growing.add(task)
        task.add_done_callback(self._growing.discard)
        task.add_done_callback(lambda _: self.budget.settle(claim))
        return task

    async def _grow(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node | None:
        written = deque(await self._write_ahead(parent, index, sampling, claim) if claim.optimistic else ())
        await claim.served.wait()
        if not claim.granted:
            return None
        node = parent
        with suppress(PrunedError):
            while True:
                passed, node = node, written.popleft() if written else await self._write(node, index, sampling, claim)
                await self._attach(passed, node, claim)
                if passed is not parent:
                    self.policy.evict(passed)  # seldom wanted again, and its full pages stay in the index
                if node.terminal or not claim.rollout:
                    return node
                index = self._next_index(node)
        return None

    async def _write_ahead(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> list[Node]:
        """Writes a rollout's steps until its claim is served, and returns those that the grant leaves as they are.

        A step depends only on its path, so one that is written now is the one that would be written then.
        """
        steps: list[Node] = []
        kept: list[Node] = []
        try:
            with suppress(Exception):  # if the step is needed, it is written again and raises then
                node = parent
                while not node.terminal and await self.budget.admit(claim):
                    steps.append(node := await self._write(node, 0 if steps else index, sampling, claim))
            await claim.served.wait()
            kept = [step for step in steps if _is_unchanged_by_limit(step, claim.granted + parent.path_tokens)]
        finally:
            for step in steps[len(kept) :]:
                self.policy.discard(step)
            self.budget.keep(claim, sum(len(step.tokens) for step in kept))
        return kept

    async def _write(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        node = await self.policy.step(parent, index, sampling, claim)
        if claim.rollout:
            self.budget.wrote(claim, len(node.tokens))
            if node.terminal and node.stop != Stop.BUDGET:
                self.budget.end(claim, self._spare)
        return node

    async def _attach(self, parent: Node, node: Node, claim: Claim) -> None:
        """Cues and scores a step that the budget has paid for, and makes it part of the tree."""
        try:
            if node.pruned:
                raise PrunedError
            if node.stop == Stop.END_OF_TEXT and self._cues:
                await self._cue(node, claim)
            if node.terminal:
                self.policy.evict(node)
            if node.stop != Stop.BUDGET:  # a fragment that can neither vote nor grow
                await self._verify(node)
        except BaseException:
            self.policy.release(node)
            raise
        node.times = node.times[0], time.time()
        if node.finished:
            self._answers[node] = self.task.extract(node.answered)
        bisect.insort(parent.children, node, key=lambda child: child.path)

    async def _cue(self, node: Node, claim: Claim) -> None:
        """Has the generator state the answer of a solution that does not, from the pages that it still holds."""
        if claim.used < claim.granted and self.room(node) and (cue := self.task.cue(node.reply)):
            separator = self.prompt.step_separator if self.prompt.step_separator.isspace() else "\n"
            text = cue.text if node.continuation.endswith("\n") else separator + cue.text
            sampling = Cued(temperature=0, text=text, choices=cue.choices if self.policy.masks else ())
            node.cue = await self.policy.step(node, 0, sampling, claim)
            self.policy.release(node.cue)

    async def _verify(self, node: Node) -> None:
        if verifier := self.strategy.verifier:
            try:
                node.score, node.soundness = await verifier.score(node), verifier.soundness(node)
            except TooLongError:
                self.unscored += 1

    @staticmethod
    def _next_index(parent: Node) -> int:
        parent.requested += 1
        return parent.requested - 1


def _is_unchanged_by_limit(step: Node, limit: int) -> bool:
    """Returns whether a step would have been the same had its path been held to `limit` tokens from the start."""
    at_limit = step.path_tokens == limit and step.stop in (Stop.BUDGET, Stop.LENGTH_LIMIT)
    return (step.path_tokens < limit or at_limit) and not step.pruned
