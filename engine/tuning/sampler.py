"""Samples whole solutions to one problem, with all that a replay or a head will need to know of them."""

import base64
import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError, naming_problem
from branchwise.engine.evaluation.prediction import unshared_tokens
from branchwise.engine.problem import Problem
from branchwise.engine.search.algorithms import BestOfN, Greedy
from branchwise.engine.search.generator import Capability
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Tree
from branchwise.engine.search.verifier import Confidence, Verifier, path_score
from branchwise.engine.tasks.grading import grade
from branchwise.engine.verifiers.head import Tap

# What can score a solution: nothing, the generator, a head that is fitted to the pool, or a verifier that exists.
NONE, CONFIDENCE, HEAD, GIVEN = "none", "confidence", "head", "given"


@dataclass(frozen=True)
class Solution:
    steps: Sequence[tuple[str, Stop, int]]  # the text, the stop and `Node.pooled` of each
    tokens: Sequence[int]
    cue: str
    cue_tokens: int
    finished: bool
    answer: str | None
    correct: bool
    scores: dict[str, float]  # by verifier

    @property
    def length(self) -> int:
        """The tokens that it takes from a budget."""
        return len(self.tokens) + self.cue_tokens


@dataclass(frozen=True)
class Sampled:
    """One search of one problem. It has no solutions if the question is too long for the context."""

    solutions: Sequence[Solution] = ()
    seconds: float = 0.0
    prompt_flops: float | None = 0  # None where a server does the work, as for the next two
    token_flops: float | None = 0
    scoring_flops: float | None = 0  # of the given verifier, for each sampled token
    calibrated: bool = False  # whether that verifier is
    layers: Sequence[int] = field(default_factory=tuple)  # whose features were kept

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Sampled":
        """Makes one from its fields, as JSON holds them."""
        return cls(**{**fields, "solutions": [Solution(**each) for each in fields["solutions"]]})

    @property
    def tokens(self) -> int:
        return sum(each.length for each in self.solutions)

    def ends(self, question: str, features: bytes) -> list[Node]:
        """Builds each solution's nodes again, with their features, and returns the last of each."""
        tensors, root, ends = load(features), Node(None, (), question.encode()), []
        for index, solution in enumerate(self.solutions):
            node = root
            for depth, (text, stop, pooled) in enumerate(solution.steps):
                path, own = (index, *[0] * depth), tensors.get(f"{index}.{depth}")
                node = Node(node, path, text.encode(), stop=Stop(stop), features=own, pooled=pooled)
            ends.append(node)
        return ends


class Sampler:
    """Serves one pass over problems, in this process or in a worker."""

    def __init__(self, engine: Engine, strategy: Strategy, layers: tuple[int, ...] = ()) -> None:
        """The strategy's verifier is the given one. With `layers`, features are kept: of its own layers, if any."""
        self._engine, self._given, self._keeps_features = engine, strategy.verifier, bool(layers)
        verifier = strategy.verifier
        if layers and not strategy.taps:
            verifier = copy(verifier) if verifier else Tap(layers)
            verifier.taps = layers
        self.strategy = replace(strategy, verifier=verifier)

    async def sample(self, problem: Mapping[str, Any], after: str, budget: int, greedy: bool) -> dict[str, Any]:
        """Returns the fields of a `Sampled`, and its features. `after` is the question before this one."""
        asked, features = Problem(**problem), {}
        strategy = replace(self.strategy, search=Greedy() if greedy else BestOfN(), budget=budget)
        try:
            tokens, started = self._engine.encode(asked.question), time.perf_counter()
            with naming_problem(asked.id):
                async with self._engine.tree(asked.question, strategy, tokens, asked.public) as tree:
                    await strategy.search(tree)
                    costs = self._costs(tree, unshared_tokens(self._engine, tokens, after))
            seconds = time.perf_counter() - started
        except TooLongError:
            sampled = Sampled()
        else:
            ends = [node for node in tree.root.walk() if node.parent and not node.children]
            verdicts = await grade(strategy.task, asked, (end.answered for end in ends if end.finished))
            solutions = [await self._solution(tree, end, verdicts) for end in ends]
            sampled = Sampled(solutions, seconds, *costs, bool(self._given and self._given.calibrated), strategy.taps)
            features = _features(ends) if self._keeps_features else {}
        return {"sampled": asdict(sampled), "features": base64.b64encode(save(features)).decode()}

    def _costs(self, tree: Tree, prompt_tokens: int) -> tuple[float | None, float | None, float | None]:
        scoring = self._given.cost(tree.root)[1] if self._given else 0
        if not (parameters := self._engine.generator.parameters):
            return None, None, None
        return 2 * parameters * prompt_tokens, 2 * parameters, scoring and scoring / tree.budget.spent

    async def _solution(self, tree: Tree, end: Node, verdicts: Mapping[str, bool]) -> Solution:
        scores, aggregation = {}, self.strategy.aggregation
        if self._given:
            scores[GIVEN] = path_score(end, self._given, aggregation) or 0.0
        if Capability.LOGPROBS in self._engine.generator.for_question(tree.prompt, tree.root.text).capabilities:
            scores[CONFIDENCE] = await rescore(end, Confidence(), aggregation)
        return Solution(
            steps=[(node.text, node.stop, node.pooled) for node in end.lineage()],
            tokens=[token for node in end.lineage() for token in node.tokens],
            cue=end.stated.strip(),
            cue_tokens=len(end.cue.tokens) if end.cue else 0,
            finished=end.finished,
            answer=tree.task.extract(end.answered) if end.finished else None,
            correct=end.finished and verdicts[end.answered],
            scores=scores,
        )


async def rescore(end: Node, verifier: Verifier, aggregation: str | None) -> float:
    """Gives a solution's nodes this verifier's scores, and returns the solution's."""
    for node in end.lineage():
        node.score, node.soundness = await verifier.score(node), verifier.soundness(node)
    return path_score(end, verifier, aggregation) or 0.0


def _features(ends: Sequence[Node]) -> dict[str, Any]:
    return {
        f"{index}.{depth}": np.ascontiguousarray(node.features)
        for index, end in enumerate(ends)
        for depth, node in enumerate(end.lineage())
        if node.features is not None
    }
