"""The policy that writes steps on our own runtime: a node is a branch of the KV cache, with its last hidden state."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from branchwise.engine.errors import PrunedError
from branchwise.engine.kv import Branch
from branchwise.engine.runtime.model import LoadedModel
from branchwise.engine.runtime.requests import Sampling, State, TreeUsage
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.logit_options import AdjustedStep, LogitOptions
from branchwise.engine.search.node import Node
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.result import Usage
from branchwise.engine.search.steps import StepBuilder
from branchwise.engine.search.thinking import Thought

_FREE_SHARE = 0.5  # of the pool, which optimistic rollouts leave for the others to grow into


@dataclass(slots=True)
class RuntimeHandle:
    branch: Branch
    state: State = None

    @property
    def pruned(self) -> bool:
        return self.branch.pruned


def handle_of(node: Node) -> RuntimeHandle:
    assert isinstance(node.handle, RuntimeHandle)
    return node.handle


class RuntimePolicy(Policy):
    root: RuntimeHandle
    masks = True
    _options: LogitOptions | None = None

    def __init__(
        self,
        model: LoadedModel,
        prompt: Prompt,
        question: str,
        tokens: Sequence[int],
        seed: bytes,
        taps: tuple[int, ...],
    ) -> None:
        self.model, self.prompt, self._runtime = model, prompt, model.runtime
        self.usage, self._taps = TreeUsage(), taps
        self.constraints = Constraints.of(prompt, model.tokenizer, question)
        has_grammar = self.constraints and self.constraints.matcher
        self.thought = Thought.after(tokens, model.tokenizer, prompt if has_grammar else None)
        self.root = RuntimeHandle(self._runtime.cache.add(tokens))
        self._longest = min(len(tokens) + prompt.max_tokens, model.context)
        self._seed, self._discarded = seed, 0
        self._apart: dict[Claim, TreeUsage] = {}  # of the optimistic rollouts
        self._tokens = tokens

    async def open(self) -> None:
        self.root.state = (await self._runtime.prefill(self.root.branch, self.usage, taps=self._taps)).state

    async def step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        if parent.pruned:
            raise PrunedError
        started, path, above, cache = time.time(), (*parent.path, index), handle_of(parent), self._runtime.cache
        step, usage = self._builder(parent, path, sampling, claim), self._usage_of(claim)
        adjusted = AdjustedStep(step, self._options, self._tokens) if self._options and not parent.finished else None
        if parent.finished:
            cache.truncate(above.branch, above.branch.size - 1)
        branch, before = cache.fork(above.branch), usage.computed
        try:
            output = await self._runtime.decode(branch, usage, above.state, adjusted or step, self._taps)
        except BaseException:
            cache.prune(branch)
            if claim.provisional:
                self._discarded += usage.computed - before
            raise
        assert step.stop is not None
        handle, pooled = RuntimeHandle(branch, output.state), len(step.tokens) - step.stop.terminal
        logprobs = adjusted.logprobs if adjusted else ()
        return step.node(path, handle, started, features=output.features, pooled=pooled, logprobs=logprobs)

    def room(self, node: Node) -> int:
        return self._longest - handle_of(node).branch.size

    def evict(self, node: Node) -> None:
        self._runtime.cache.evict(handle_of(node).branch)

    def release(self, node: Node) -> None:
        self._runtime.cache.prune(handle_of(node).branch)
        if node.parent is None:
            self._runtime.state_cache.forget(self.usage)

    def discard(self, node: Node) -> None:
        self.release(node)
        self._discarded += node.pooled

    def cost(self) -> Usage:
        usages = [self.usage, *self._apart.values()]
        return Usage(
            prompt_tokens=self.root.branch.size,
            cached_tokens=sum(usage.cached for usage in usages),
            recomputed_tokens=sum(usage.recomputed for usage in usages),
            flops=2 * self.model.parameters * (sum(usage.computed for usage in usages) - self._discarded),
            discarded_tokens=sum(usage.discarded for usage in usages) + self._discarded,
        )

    def adjust(self, options: LogitOptions) -> None:
        self._options = options

    def is_crowded(self) -> bool:
        pool = self._runtime.cache.pool
        return pool.free < _FREE_SHARE * pool.size

    def remember(self) -> None:
        self._runtime.state_cache.remember(self.usage)

    def _usage_of(self, claim: Claim) -> TreeUsage:
        """Keeps an optimistic rollout from sharing rows. Timing decides when it starts, and must not decide `flops`."""
        if claim.optimistic and claim not in self._apart:
            self._apart[claim] = TreeUsage(part_of=self.usage)
        return self._apart.get(claim, self.usage)

    def _builder(self, parent: Node, path: tuple[int, ...], sampling: Sampling, claim: Claim) -> StepBuilder:
        stream = self._seed + repr(path).encode()
        tokenizer, room = self.model.tokenizer, self.room(parent)
        return StepBuilder(parent, self.prompt, tokenizer, sampling, stream, claim, room, self.listener)
