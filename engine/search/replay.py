"""Searches a problem again on the steps that an earlier search sampled, with no model.

A step depends only on its path and its temperature, so a smaller budget often asks for nothing new. The real scheduler
and cache still run, and so count the tokens and pages that the model would have needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from branchwise.engine.kv import TreeCache
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.requests import Drawn, Executor, Plan, Sampling, State
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.node import Node
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.runtime_policy import RuntimePolicy
from branchwise.engine.search.steps import StepBuilder, seed_of
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.tree import Tree


class NotRecordedError(Exception):
    """The search wants a token that the earlier one did not sample."""


class Recorded(NamedTuple):
    path: Sequence[int]
    temperature: float
    tokens: Sequence[int]
    logprob: float
    score: float | None
    soundness: float | None = None


def record(tree: Tree) -> list[Recorded]:
    nodes = (each for node in tree.root.walk() for each in (node, node.cue) if each and each.parent)
    return [Recorded(n.path, n.temperature, n.tokens, n.logprob, n.score, n.soundness) for n in nodes]


def shadow(model: LoadedModel) -> LoadedModel:
    """Stands in for `model` under a `Replay`, with a pool of the same size that holds nothing."""
    real = model.runtime
    cache = TreeCache(real.cache.pool.size, real.cache.page_size)
    return replace(model, runtime=Runtime(_ReplayExecutor(), cache, real.batch_tokens))


class Replay(Tree):
    """The recording must come from the same model, prompt, sampling and seed.

    A verifier that reads hidden states must be the same too, since its recorded scores are used. Any other one runs.
    """

    def __init__(
        self,
        recording: Sequence[Recorded],
        model: LoadedModel,
        prompt: Prompt,
        strategy: Strategy,
        question: str,
        tokens: Sequence[int],
        public: str | None = None,
    ) -> None:
        self._reads_states = bool(strategy.taps)
        self._steps = {tuple(step.path): step for step in recording}
        seed = seed_of(strategy.seed, question)
        policy = _ReplayPolicy(self._steps, model, prompt, question, tokens, seed, strategy.taps)
        super().__init__(policy, prompt, strategy, question, public)

    async def _verify(self, node: Node) -> None:
        if not self._reads_states:
            return await super()._verify(node)
        node.score, node.soundness = self._steps[node.path].score, self._steps[node.path].soundness
        if node.score is None and node.is_step and node.pooled:  # it ended on the earlier budget's last token
            raise NotRecordedError
        return None


class _ReplayPolicy(RuntimePolicy):
    def __init__(self, steps: Mapping[tuple[int, ...], Recorded], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps = steps

    def _builder(self, parent: Node, path: tuple[int, ...], sampling: Sampling, claim: Claim) -> StepBuilder:
        step = self._steps.get(path)
        if step is None or step.temperature != sampling.temperature:
            raise NotRecordedError
        arguments = parent, self.prompt, self.model.tokenizer, sampling, b""
        # Tried first on a copy of the claim, since an error inside a batch would fail every search in it.
        trial = StepBuilder(*arguments, replace(claim), self.room(parent))
        for token in step.tokens:
            trial.accept(token, 0.0)
            if trial.stop:
                return _ReplayBuilder(*arguments, claim, self.room(parent), logprob=step.logprob, script=step.tokens)
        raise NotRecordedError


@dataclass(slots=True)
class _ReplayBuilder(StepBuilder):
    """Gives each recorded token as its key, which `_ReplayExecutor` hands back."""

    script: Sequence[int] = field(default_factory=tuple)

    def next_key(self, ahead: int = 0) -> int:
        return self.script[len(self.tokens)]

    def steer(self, token: int, logprob: float) -> tuple[int, float]:
        return token, logprob  # the recording has the forced tokens


class _ReplayExecutor(Executor):
    def forward(self, plan: Plan) -> list[State]:
        return [()] * len(plan)

    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        return lambda: (keys, [0.0] * len(keys), ())
