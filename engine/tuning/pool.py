"""The solutions of one model under one prompt, kept in journals from which a stopped run resumes."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from branchwise.engine.concurrency import MapTasks
from branchwise.engine.evaluation.comparison import FLOPS
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem
from branchwise.engine.search.node import Node
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.tuning.sampler import GIVEN, HEAD, Sampled
from branchwise.engine.verifiers.head_training import CrossFit
from branchwise.engine.verifiers.labels.labelled import LabelSource

_GREEDY, _SAMPLES = "greedy.db", "samples.db"


@dataclass(frozen=True)
class Setup:
    """A model with a prompt."""

    name: str  # of its folder
    label: str
    prompt: Prompt
    strategy: Strategy  # whose task, vote and seed the candidates share. Its budget is the greedy solution's
    sample_all: MapTasks  # each item as `Sampler.sample` does
    verifiers: tuple[str, ...]  # to try
    given: str = ""  # what to call the given verifier
    fit: Callable[[LabelSource, Sequence[str], Sequence[int]], CrossFit] | None = None  # takes families and layers

    @property
    def greedy_budget(self) -> int:
        return self.strategy.budget or self.prompt.budget

    @property
    def longest(self) -> int:
        """The most tokens that the greedy solution can take."""
        return min(self.greedy_budget, self.prompt.max_tokens)


class Pool:
    """Has the greedy solution to the first problems, and for some of those, as many samples as `budget` pays for."""

    def __init__(self, setup: Setup, problems: Sequence[Problem], folder: Path) -> None:
        self.setup, self.problems, self.folder = setup, problems, folder
        self.greedy: list[Sampled] = []
        self.samples: list[Sampled] = []
        self.budget = 0

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in (*self.greedy, *self.samples))

    @property
    def length(self) -> float:
        """The mean tokens of a greedy solution."""
        return max(1.0, fmean(each.tokens for each in self.greedy))

    @property
    def verifiers(self) -> list[str]:
        """Those to try that have scored its solutions. A server may give no confidence, and a head may be refused."""
        solutions = [solution for each in self.greedy[: len(self.samples) or None] for solution in each.solutions]
        return [name for name in self.setup.verifiers if solutions and all(name in s.scores for s in solutions)]

    def tokens_for(self, gflop: float | None) -> float | None:
        """Returns the tokens that so much compute samples for a problem, after its prompt. None for a server."""
        if gflop is None or not (each := max(search.token_flops or 0 for search in self.greedy)):
            return None
        return (gflop * FLOPS.size - fmean(search.prompt_flops or 0 for search in self.greedy)) / each

    def is_calibrated(self, verifier: str) -> bool:
        return verifier == HEAD or (verifier == GIVEN and any(each.calibrated for each in self.greedy))

    def add_greedy(self, problems: int, allowance: int) -> None:
        """Goes on towards so many problems, while the longest possible solutions fit in `allowance` tokens."""
        limit = self.tokens + allowance
        while (more := min(problems - len(self.greedy), (limit - self.tokens) // self.setup.longest)) > 0:
            self._add(self.greedy, _GREEDY, more, self.setup.greedy_budget)

    def add_samples(self, problems: int) -> None:
        """Takes `budget` tokens for each problem that has no samples yet."""
        self._add(self.samples, _SAMPLES, problems - len(self.samples), self.budget)

    def with_features(self) -> Iterator[tuple[Problem, list[tuple[Sampled, list[Node]]]]]:
        """Yields each problem with its two searches, and their solutions as nodes. One problem is held at a time."""
        with Journal(self.folder / _GREEDY) as greedy, Journal(self.folder / _SAMPLES) as samples:
            for at, problem in enumerate(self.problems[: len(self.samples)]):
                both = (self.greedy[at], greedy), (self.samples[at], samples)
                yield problem, [(each, each.ends(problem.question, journal.data(at))) for each, journal in both]

    def _add(self, searches: list[Sampled], file: str, count: int, budget: int) -> None:
        wanted = range(len(searches), len(searches) + count)
        with Journal(self.folder / file) as journal:

            def item(at: int) -> tuple[int, dict[str, Any]]:
                problem, after = vars(self.problems[at]), self.problems[at - 1].question if at else ""
                return at, {"problem": problem, "after": after, "budget": budget, "greedy": file == _GREEDY}

            def save(at: int, _: int, entry: dict[str, Any]) -> None:
                journal.put(at, entry["sampled"], base64.b64decode(entry["features"]))

            if missing := sorted(set(wanted) - journal.positions()):
                self.setup.sample_all(list(map(item, missing)), save)
            searches += (Sampled.of(journal.get(at)) for at in wanted)
