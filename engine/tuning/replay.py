"""Runs a real search on a pool's solutions, with no model. Each solution is one step, as it is through a chat API."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from branchwise.engine.cascade import deciding_score
from branchwise.engine.kv.cache import common_length
from branchwise.engine.problem import Problem
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.algorithms import BestOfN
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.remote_policy import RemotePolicy
from branchwise.engine.search.run import search
from branchwise.engine.search.thinking import Phase, Thought
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.verifier import Verifier
from branchwise.engine.tasks.task import Task
from branchwise.engine.tuning.candidates import Candidate
from branchwise.engine.tuning.pool import Pool
from branchwise.engine.tuning.sampler import GIVEN, NONE, Sampled, Solution

ORDERS = 3  # of the samples, which a search's results are averaged over. The first is the one that they came in


class Replayed(NamedTuple):
    right: float
    score: float  # by which a cascade decides
    tokens: float
    flops: float  # NaN if unknown
    seconds: float  # an estimate


class Replayer:
    """Replays searches of one problem."""

    def __init__(self, pool: Pool, at: int) -> None:
        self._pool, self._question, self._greedy = pool, pool.problems[at].question, pool.greedy[at]
        self._samples = pool.samples[at] if at < len(pool.samples) else Sampled()
        self._solutions = [*self._greedy.solutions, *self._samples.solutions]
        self._task = _Graded(pool.setup.strategy.task.given(self._question), self._solutions)
        longest = pool.setup.prompt.max_tokens
        self._prompt = replace(pool.setup.prompt, max_step_tokens=longest)

    async def replay(self, candidate: Candidate, order: int = 0) -> Replayed:
        if not self._greedy.solutions:
            return Replayed(0, -math.inf, 0, 0, 0)
        algorithm, name, shared = candidate.algorithm, candidate.verifier, self._pool.setup.strategy
        if is_parallel := isinstance(algorithm, BestOfN):  # it would queue hundreds of rollouts
            algorithm = BestOfN(min(algorithm.n or len(self._solutions), len(self._solutions)))
        verifier = None if name == NONE else _Scored(self._solutions, name, self._pool.is_calibrated(name))
        voting = {"vote": shared.vote if verifier else "majority", "aggregation": None, "task": self._task}
        strategy = replace(shared, search=algorithm, verifier=verifier, budget=candidate.budget, **voting)  # type: ignore[arg-type]
        policy = _PoolPolicy(self._solutions, order, self._prompt.max_tokens)
        tree = Tree(policy, replace(self._prompt, cue=False), strategy, self._question)
        tree.budget.optimistic = False
        result = await search(tree)
        right, tokens = result.finished and self._solutions[int(result.response)].correct, tree.budget.spent
        flops = self._flops(policy.computed, tokens * (name == GIVEN))
        score = deciding_score(result.answer, result.score, result.consensus)
        return Replayed(right, score, tokens, flops, self._seconds(tokens, is_parallel))

    def _flops(self, computed: int, scored: int) -> float:
        own = self._greedy
        scoring = own.scoring_flops if scored else 0
        if own.prompt_flops is None or own.token_flops is None or scoring is None:
            return math.nan
        return own.prompt_flops + own.token_flops * computed + scoring * scored

    def _seconds(self, tokens: int, is_parallel: bool) -> float:
        """Solutions in turn go at the greedy one's pace. Those at once take between its time and the whole pool's."""
        one, many = self._greedy, self._samples
        if is_parallel and many.tokens > one.tokens:
            return one.seconds + max(0, many.seconds - one.seconds) * max(0, tokens - one.tokens) / (
                many.tokens - one.tokens
            )
        return one.seconds * tokens / one.tokens


class _PoolPolicy(RemotePolicy):
    """A node's text is the index of its solution: 0 for the greedy one, and then the samples."""

    def __init__(self, solutions: Sequence[Solution], order: int, longest: int) -> None:
        super().__init__(b"", prompt_tokens=0)
        self.thought, self.constraints = Thought(Phase.REPLY), None
        self._solutions, self._order, self._longest = solutions, order, longest
        self._queue: deque[int] | None = None
        self._written: list[Sequence[int]] | None = None  # once it remembers
        self.computed = 0  # tokens that the model would have run

    async def step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        number, left = self._next_sample(index) if sampling.temperature else 0, claim.granted - claim.used
        solution = self._solutions[number or 0]
        if number is None or solution.length > left:
            tokens, used, stop = solution.tokens[:left], left, Stop.BUDGET
        else:
            tokens, used = solution.tokens, solution.length
            stop = Stop.ANSWER if solution.finished else Stop(solution.steps[-1][1])
        claim.used += used
        self.computed += used - 1 - self._remembered(tokens)  # the last token is never fed
        return Node(parent, (index,), str(number or 0).encode(), self._new_handle(parent), tuple(tokens), stop=stop)

    def room(self, node: Node) -> int:
        return self._longest - node.path_tokens

    def remember(self) -> None:
        self._written = []

    def _next_sample(self, index: int) -> int | None:
        """The last sample stays last in any order, since the pool's budget has cut it."""
        if self._queue is None:
            self._queue = deque(range(1, len(self._solutions) - 1))
            self._queue.rotate(-index - self._order * len(self._queue) // ORDERS)
            self._queue.extend(range(1, len(self._solutions))[-1:])
        return self._queue.popleft() if self._queue else None

    def _remembered(self, tokens: Sequence[int]) -> int:
        if self._written is None:
            return 0
        known = max((common_length(tokens[:-1], earlier[:-1]) for earlier in self._written), default=0)
        self._written.append(tokens)
        return known


class _Scored(Verifier):
    def __init__(self, solutions: Sequence[Solution], name: str, calibrated: bool) -> None:
        self._solutions, self._name, self.calibrated = solutions, name, calibrated

    async def score(self, node: Node) -> float:
        return self._solutions[int(node.text)].scores[self._name]


class _Graded(Task):
    """Knows each solution's answer already, and compares each pair of answers once."""

    def __init__(self, task: Task, solutions: Sequence[Solution]) -> None:
        self._task, self._solutions = task, solutions
        self._same: Callable[[str, str], bool] = cache(task.same)

    def extract(self, response: str) -> str | None:
        return self._solutions[int(response)].answer

    def same(self, first: str, second: str) -> bool:
        return self._same(first, second)

    def is_open(self, answers: Sequence[str | None]) -> bool:
        return self._task.is_open(answers)

    def is_correct(self, problem: Problem, response: str) -> bool:
        return self._solutions[int(response)].correct
