"""The policy that writes steps on our own runtime: a node is a branch of the KV cache, with its last hidden state."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from branchwise.engine.kv import Branch
from branchwise.engine.runtime.generator import Generator
from branchwise.engine.runtime.requests import Sampling, State, TreeUsage
from branchwise.engine.runtime.runtime import PrunedError
from branchwise.engine.search.budget import Budget, Claim
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.lookahead import Lengths, Lookahead
from branchwise.engine.search.node import Node
from branchwise.engine.search.policy import Policy
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.result import Usage
from branchwise.engine.search.steps import StepBuilder, seed_of
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.thinking import Thought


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

    def __init__(
        self,
        generator: Generator,
        prompt: Prompt,
        strategy: Strategy,
        question: str,
        tokens: Sequence[int],
        lengths: Lengths | None = None,
    ) -> None:
        self.generator, self.prompt, self._runtime = generator, prompt, generator.runtime
        self.usage = TreeUsage(strategy.verifier.taps if strategy.verifier else ())
        self.root = RuntimeHandle(self._runtime.cache.add(tokens))
        self.thought = Thought.after(tokens, generator.tokenizer, prompt)
        self.constraints = Constraints.of(prompt, generator.tokenizer)
        self._longest = min(len(tokens) + prompt.max_tokens, generator.context)
        self._seed, self._sampling = seed_of(strategy.seed, question), strategy.sampling
        self._lengths = lengths or Lengths()
        self._lookahead: Lookahead | None = None

    async def open(self, root: Node, budget: Budget) -> None:
        self.root.state = (await self._runtime.prefill(self.root.branch, self.usage)).state
        if self._runtime.fill_rows:
            known = budget, root, self.usage, self._sampling, self._lengths, self.prompt.max_step_tokens
            self._lookahead = Lookahead(self._runtime, self, self._decode, *known)
            self._lookahead.open()

    async def step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        early = self._lookahead and await self._lookahead.take((parent, index), sampling, claim)
        return early or await self._decode(parent, index, sampling, claim, self.usage)

    def room(self, node: Node) -> int:
        return self._longest - handle_of(node).branch.size

    def evict(self, node: Node) -> None:
        self._runtime.cache.evict(handle_of(node).branch)

    def release(self, node: Node) -> None:
        self._runtime.cache.prune(handle_of(node).branch)
        if node.parent is None:
            self._runtime.state_cache.forget(self.usage)

    def cost(self) -> Usage:
        return Usage(
            prompt_tokens=self.root.branch.size,
            cached_tokens=self.usage.cached,
            recomputed_tokens=self.usage.recomputed,
            flops=2 * self.generator.parameters * self.usage.computed,
            discarded_tokens=self.usage.discarded,
        )

    async def drain(self) -> None:
        if self._lookahead:
            await self._lookahead.close()

    def remember(self) -> None:
        self.usage.known = self.usage.known or {}

    def on_expand(self, node: Node, children: int) -> None:
        if self._lookahead:
            self._lookahead.expanding(node, children)

    def on_child(self, child: Node, sampling: Sampling) -> None:
        if self._lookahead:
            self._lookahead.expanded(child, sampling)

    def on_rollout(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> None:
        if self._lookahead:
            self._lookahead.rolling_out(claim, (parent, index), sampling)

    def on_settled(self, claim: Claim) -> None:
        if self._lookahead:
            self._lookahead.settled(claim)

    async def _decode(self, parent: Node, index: int, sampling: Sampling, claim: Claim, usage: TreeUsage) -> Node:
        if parent.pruned:
            raise PrunedError
        started, path, above, cache = time.time(), (*parent.path, index), handle_of(parent), self._runtime.cache
        step = self._builder(parent, path, sampling, claim)
        if parent.finished:
            cache.truncate(above.branch, above.branch.size - 1)
        branch = cache.fork(above.branch)
        try:
            output = await self._runtime.decode(branch, usage, above.state, step)
        except BaseException:
            cache.prune(branch)
            raise
        assert step.stop is not None
        handle, pooled = RuntimeHandle(branch, output.state), len(step.tokens) - step.stop.terminal
        return step.node(path, handle, started, features=output.features, pooled=pooled)

    def _builder(self, parent: Node, path: tuple[int, ...], sampling: Sampling, claim: Claim) -> StepBuilder:
        stream = self._seed + repr(path).encode()
        tokenizer, room = self.generator.tokenizer, self.room(parent)
        return StepBuilder(parent, self.prompt, tokenizer, sampling, stream, claim, room, self.listener)
