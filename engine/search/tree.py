"""The API of search algorithms. They know no pages and no batches: batching comes from awaiting together."""

import asyncio
import bisect
import time
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from random import Random

from branchwise.engine.errors import InputError, TooLongError
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.runtime.requests import Sampling, TreeUsage
from branchwise.engine.runtime.runtime import PrunedError
from branchwise.engine.search.budget import Budget, Claim
from branchwise.engine.search.lookahead import Lengths, Lookahead
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.steps import StepBuilder
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.verifier import AGGREGATIONS
from branchwise.engine.search.voting import Ballot, certainty, lead
from branchwise.engine.tasks.math import final_answer


class Tree:
    """One problem's search, open inside `async with`.

    The tree is a pure function of the seed and of the order of the calls. An algorithm keeps it so by acting on
    results in a fixed order, as `asyncio.gather` returns them, and not as they arrive.
    """

    def __init__(
        self,
        generator: Generator,
        prompt: Prompt,
        strategy: Strategy,
        question: str,
        tokens: Sequence[int],
        lengths: Lengths | None = None,
    ) -> None:
        self.prompt = prompt
        self.usage = TreeUsage(strategy.verifier.taps if strategy.verifier else ())
        self.budget = Budget(strategy.budget)
        self.unscored = 0  # nodes that lay beyond the verifier's context
        self.generator, self.strategy, self._cache = generator, strategy, generator.runtime.cache
        self._longest = min(len(tokens) + prompt.max_tokens, generator.context)
        self._stream = blake2b(f"{strategy.seed}:{question}".encode()).digest()
        self.random = Random(self._stream)  # for an algorithm's own draws
        self._answers: dict[Node, str | None] = {}  # of the finished solutions
        self._growing: set[asyncio.Task[Node | None]] = set()
        self.root = Node(None, (), question.encode(), self._cache.add(tokens), state=None)
        self._prompt_cost = 0  # in tokens computed
        self._lookahead: Lookahead | None = None
        if (runtime := generator.runtime).fill_rows:
            known = self.budget, self.root, self.usage, strategy.sampling, lengths or Lengths()
            self._lookahead = Lookahead(runtime, *known, prompt.max_step_tokens, self._write)

    async def __aenter__(self) -> "Tree":
        try:
            self.root.state = (await self.generator.runtime.prefill(self.root.branch, self.usage)).state
        except BaseException:
            self.prune(self.root)
            raise
        self._prompt_cost = self.usage.computed
        if self._lookahead:
            self._lookahead.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.prune(self.root)
        self.generator.runtime.state_cache.forget(self.usage)
        await self.halt()

    async def halt(self) -> None:
        """Drops the steps that are still being written. Their tokens count as spent."""
        for task in self._growing:
            task.cancel()
        await asyncio.gather(*self._growing, self.stop_early_work(), return_exceptions=True)

    async def stop_early_work(self) -> None:
        """Drops the steps that were begun in idle rows and not taken. `usage` is then complete."""
        if self._lookahead:
            await self._lookahead.close()
            self._lookahead.charge(self._prompt_cost)

    @property
    def remaining(self) -> int:
        """Tokens left in the budget. Read it while nothing is being written."""
        return self.budget.remaining

    @property
    def solved(self) -> bool:
        """Whether any solution has been finished. Read it while nothing is being written."""
        return bool(self._answers)

    async def expand(self, node: Node, k: int, *, temperature: float | None = None) -> list[Node]:
        """Samples and scores `k` next steps. Returns fewer, then none, as the budget runs out."""
        if self._lookahead:
            self._lookahead.expanding(node, k)
        tasks = [self._start(node, temperature, to_end=False) for _ in range(k)]
        return [child for child in await asyncio.gather(*tasks) if child is not None]

    async def rollout(self, node: Node, *, temperature: float | None = None) -> Node | None:
        """Samples one way from `node` to a terminal node, and returns that. None if nothing could be sampled."""
        return await self._start(node, temperature, to_end=True)

    def score(self, node: Node) -> float:
        """The score of the path to `node`, from 0 to 1."""
        verifier = self.strategy.verifier
        if verifier is None:
            raise InputError("This search ranks by score, and there is no verifier. Set verifier=confidence.")
        scores = [step.score for step in node.lineage() if step.score is not None]
        return AGGREGATIONS[self.strategy.aggregation or verifier.aggregation](scores) if scores else 0.0

    def ballots(self) -> dict[Node, Ballot]:
        """Of the finished solutions that give an answer and are not pruned, in path order."""
        voters = sorted(self._answers.items(), key=lambda voter: voter[0].path)
        return {
            node: Ballot(answer, self.score(node) if self.strategy.verifier else 1.0)
            for node, answer in voters
            if answer is not None and not node.pruned
        }

    async def certainty(self) -> float:
        """The chance that the answer which now leads the vote would stay ahead of the second."""
        return await asyncio.to_thread(certainty, list(self.ballots().values()), self.strategy.vote)

    async def lead(self) -> float:
        """By how much the leading answer's scores add up to more than the second's."""
        return await asyncio.to_thread(lead, list(self.ballots().values()))

    def room(self, node: Node) -> int:
        """The most tokens that it can take to reach the end of a solution from `node`."""
        return self._longest - node.branch.size

    def remember(self) -> None:
        """From now on, a sample that repeats the start of an earlier one costs nothing until they part.

        It keeps a hidden state for each token, and pays most while the earlier steps are neither evicted nor pruned.
        """
        self.usage.known = self.usage.known or {}

    def evict(self, node: Node) -> None:
        """Frees the pages that only this node holds. It can still grow, at the cost of computing them again."""
        self._cache.evict(node.branch)
        if self.strategy.verifier:
            self.strategy.verifier.evict(node)

    def prune(self, node: Node) -> None:
        """Frees the node's subtree at once. Nothing in it can grow or vote any more."""
        self._cache.prune(node.branch)
        if self.strategy.verifier:
            self.strategy.verifier.release(node)

    def _start(self, parent: Node, temperature: float | None, to_end: bool) -> "asyncio.Task[Node | None]":
        """Takes the child's index and its place in the budget's queue now, before timing can have a say."""
        sampling = self.strategy.sampling
        if temperature is not None:
            sampling = replace(sampling, temperature=temperature)
        room = 0 if parent.terminal else self.room(parent)
        # One more than a step can use, so that a step which hits its own limit is not taken for the budget's end.
        claim = self.budget.claim(room if to_end else min(room, self.prompt.max_step_tokens + 1))
        index = self._next_index(parent)
        task = asyncio.create_task(self._grow(parent, index, sampling, claim, to_end))
        self._growing.add(task)
        task.add_done_callback(self._growing.discard)
        task.add_done_callback(lambda _: self.budget.settle(claim))
        if lookahead := self._lookahead:
            task.add_done_callback(lambda _: lookahead.settled(claim))
            if to_end and room:
                lookahead.rolling_out(claim, (parent, index), sampling)
        return task

    async def _grow(self, parent: Node, index: int, sampling: Sampling, claim: Claim, to_end: bool) -> Node | None:
        await claim.served.wait()
        if not claim.granted:
            return None
        try:
            node = await self._step(parent, index, sampling, claim)
            while to_end and not node.terminal:
                passed, node = node, await self._step(node, self._next_index(node), sampling, claim)
                self._cache.evict(passed.branch)  # seldom wanted again, and its full pages stay in the index
        except PrunedError:
            return None
        if self._lookahead and not to_end:
            self._lookahead.expanded(node, sampling)
        return node

    async def _step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        early = self._lookahead and await self._lookahead.take((parent, index), sampling, claim)
        node = early or await self._write(parent, index, sampling, claim, self.usage)
        try:
            if node.pruned:
                raise PrunedError
            if node.stop != Stop.BUDGET:  # a fragment that can neither vote nor grow
                await self._verify(node)
        except BaseException:
            self._cache.prune(node.branch)
            raise
        node.times = node.times[0], time.time()
        if node.finished:
            self._answers[node] = final_answer(node.response)
        bisect.insort(parent.children, node, key=lambda child: child.path)
        return node

    async def _write(self, parent: Node, index: int, sampling: Sampling, claim: Claim, usage: TreeUsage) -> Node:
        """Samples one child, which is not yet in the tree."""
        if parent.pruned:
            raise PrunedError
        started, path = time.time(), (*parent.path, index)
        checker, branch = self._builder(parent, path, sampling, claim), self._cache.fork(parent.branch)
        try:
            output = await self.generator.runtime.decode(branch, usage, parent.state, checker)
        except BaseException:
            self._cache.prune(branch)
            raise
        assert checker.stop is not None
        if checker.stop.terminal:
            self._cache.evict(branch)
        return Node(
            *(parent, path, checker.data, branch, output.state, tuple(checker.tokens), checker.logprob),
            temperature=sampling.temperature,
            times=(started, started),
            stop=checker.stop,
            features=output.features,
            pooled=len(checker.tokens) - checker.stop.terminal,
        )

    def _builder(self, parent: Node, path: tuple[int, ...], sampling: Sampling, claim: Claim) -> StepBuilder:
        stream = self._stream + repr(path).encode()
        return StepBuilder(parent, self.prompt, self.generator.tokenizer, sampling, stream, claim, self.room(parent))

    async def _verify(self, node: Node) -> None:
        if verifier := self.strategy.verifier:
            try:
                node.score = await verifier.score(node)
            except TooLongError:
                self.unscored += 1

    @staticmethod
    def _next_index(parent: Node) -> int:
        parent.requested += 1
        return parent.requested - 1
