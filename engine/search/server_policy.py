"""The policy that has an outside server write steps. The server's prefix cache does the sharing."""

import time
from collections.abc import Sequence
from itertools import takewhile

from branchwise.engine.errors import PrunedError
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.remote.replies import continues_character
from branchwise.engine.remote.server import Server
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.search.budget import Claim
from branchwise.engine.search.constraints import Constraints
from branchwise.engine.search.node import Node, Stop
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.remote_policy import SEEDS, RemotePolicy
from branchwise.engine.search.steps import Cued, StepBuilder
from branchwise.engine.search.thinking import Thought

_CHARACTER_TOKENS = 4  # the most that one character takes

Scored = list[tuple[int, float]]  # tokens with their log-probabilities


class ServerPolicy(RemotePolicy):
    """The server's tokens go through the same `StepBuilder` as our own, so steps and thoughts end by the same rules."""

    def __init__(
        self,
        server: Server,
        tokenizer: Tokenizer,
        context: int,
        prompt: Prompt,
        tokens: Sequence[int],
        seed: bytes,
    ) -> None:
        super().__init__(seed, len(tokens))
        self._server, self._tokenizer, self._prompt = server, tokenizer, prompt
        self._server.check_prompt(tokens)
        self.constraints = Constraints.of(prompt, tokenizer)
        self.thought = Thought.after(tokens, tokenizer)
        self._tokens, self._free = tokens, context - len(tokens)
        # The rest of a character that a step ends in. Children start with it, since llama.cpp fails on such a prompt.
        self._rests: dict[Node, Scored] = {}

    async def step(self, parent: Node, index: int, sampling: Sampling, claim: Claim) -> Node:
        started, path, handle = time.time(), (*parent.path, index), self._new_handle(parent)
        stream = self._seed + repr(path).encode()
        step = StepBuilder(
            parent, self._prompt, self._tokenizer, sampling, stream, claim, self.room(parent), self.listener
        )
        before = [*self._tokens, *(token for node in parent.lineage() for token in node.tokens)]
        if parent.finished:  # a cue takes the place of the end token
            before.pop()
        rest = self._take(step, self._rests.get(parent, []))
        while not (step.stop or handle.pruned):
            if step.thought.forced:
                step.accept(step.thought.forced[0], 0.0)
            else:
                rest = await self._extend(step, before)
        if handle.pruned:
            raise PrunedError
        self._rests[node := step.node(path, handle, started)] = rest
        return node

    def room(self, node: Node) -> int:
        return min(self._prompt.max_tokens, self._free) - node.path_tokens

    async def _extend(self, step: StepBuilder, before: Sequence[int]) -> Scored:
        """Takes the server's tokens up to the next separator, unless the step ends first or a token is forced."""
        tokens, sampled = await self._complete(step, before, step.left)
        if not tokens:  # it was cut inside a character
            free = self._free - step.parent.path_tokens - len(step.tokens)
            tokens, sampled = await self._complete(step, before, min(step.left + _CHARACTER_TOKENS, free))
        if not tokens:  # the server has no room for more. A token is still spent, so that the search comes to an end
            step.accept(min(self._tokenizer.end_tokens), 0.0)
            step.stop = Stop.LENGTH_LIMIT
            return []
        start = len(step.tokens)
        rest = self._take(step, tokens)
        self._discarded += max(0, sampled - (len(step.tokens) - start) - len(rest))
        return rest

    def _take(self, step: StepBuilder, tokens: Scored) -> Scored:
        """Returns those that finish the step's last character, if it ends inside one."""
        spelling = self._tokenizer.token_bytes
        for count, (token, logprob) in enumerate(tokens, 1):
            taken, logprob = step.steer(token, logprob) if step.steering else (token, logprob)
            step.accept(taken, logprob)
            if taken != token:
                break
            if step.stop:
                return list(takewhile(lambda each: continues_character(spelling(each[0])), tokens[count:]))
        return []

    async def _complete(self, step: StepBuilder, before: Sequence[int], most: int) -> tuple[Scored, int]:
        return await self._server.complete(
            [*before, *step.tokens],
            "\n" if isinstance(step.sampling, Cued) else self._prompt.step_separator,
            max_tokens=most,
            seed=step.next_key() % SEEDS,
            temperature=0 if step.sampling.top_k == 1 else step.sampling.temperature,  # SGLang may ignore it then
            top_k=step.sampling.top_k or len(self._tokenizer.hf),  # the servers' values for "all" differ
            top_p=step.sampling.top_p,
        )
