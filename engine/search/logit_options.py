"""Penalties on repeated tokens, and the log-probabilities of single tokens, for the requests that ask for them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from branchwise.engine.runtime.requests import AdjustedSampling, Likeliest, MaskedSampling, NextAction, Sampling
from branchwise.engine.search.node import TokenLogprob
from branchwise.engine.search.steps import StepBuilder


@dataclass(frozen=True)
class LogitOptions:
    """The first two penalties are OpenAI's, on a solution's tokens. The third is transformers', on the prompt's too."""

    frequency_penalty: float = 0  # is taken from a token's logit for each time that it has come
    presence_penalty: float = 0  # is taken from it once
    repetition_penalty: float = 1  # divides a positive logit, and multiplies a negative one
    top_logprobs: int | None = None  # alternatives to report at each token. None: no log-probabilities at all


class AdjustedStep:
    """Stands between the runtime and a step, so that steps with no options pay nothing for them."""

    steering = masks = True

    def __init__(self, step: StepBuilder, options: LogitOptions, prompt_tokens: Sequence[int]) -> None:
        self._step, self._options, self.sampling = step, options, step.sampling
        self._is_penalized = options != LogitOptions(top_logprobs=options.top_logprobs)
        self._counts = Counter(dict.fromkeys(prompt_tokens if options.repetition_penalty != 1 else (), 0))
        if self._is_penalized:
            self._counts.update(token for node in step.parent.lineage() for token in node.tokens)
        self.logprobs: list[TokenLogprob] = []
        self.likeliest: Likeliest = ()

    def next_sampling(self) -> Sampling:
        own, options = self._step.next_sampling(), self._options
        counts = np.fromiter(self._counts.values(), np.float32)
        return AdjustedSampling(
            own.temperature,
            own.top_k,
            own.top_p,
            allowed=own.allowed if isinstance(own, MaskedSampling) else b"",
            seen=np.fromiter(self._counts, np.int64),
            scale=options.repetition_penalty,
            offsets=options.frequency_penalty * counts + options.presence_penalty * np.sign(counts),
            top=options.top_logprobs or 0,
        )

    def steer(self, token: int, logprob: float) -> tuple[int, float]:
        return self._step.steer(token, logprob)

    def next_key(self, ahead: int = 0) -> int:
        return self._step.next_key(ahead)

    def accept(self, token: int, logprob: float) -> NextAction:
        if self._is_penalized:
            self._counts[token] += 1
        if self._options.top_logprobs is not None:
            self.logprobs.append(TokenLogprob(token, logprob, self.likeliest))
        return self._step.accept(token, logprob)
