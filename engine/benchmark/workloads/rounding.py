"""`rounding`: how far 8-bit weights move the model's predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from branchwise.engine.benchmark.config import OURS, Measurement, now
from branchwise.engine.concurrency import Progress, no_progress, run_sync
from branchwise.engine.engine import Engine
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.requests import Sampling, TreeUsage
from branchwise.engine.search.algorithms import BestOfN
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.runtime_policy import handle_of
from branchwise.engine.search.strategy import Strategy


def measure_rounding(
    exact: Engine, rounded: Generator, questions: Sequence[str], progress: Progress = no_progress
) -> list[Measurement]:
    """Measures KL(exact, rounded) at each token of one solution per question, sampled from the exact distribution."""
    strategy = Strategy(BestOfN(), None, exact.prompt.max_tokens, sampling=Sampling(1.0, None))

    async def compare(question: str) -> tuple[Tensor, Tensor]:
        async with exact.tree(question, strategy) as tree:
            end = await tree.rollout(tree.root)
        assert end is not None
        tokens, start = handle_of(end).branch.tokens[:-1], handle_of(tree.root).branch.size
        truth, found = [await _logprobs(generator, tokens, start) for generator in (exact.generator, rounded)]
        return (truth.exp() * (truth - found)).sum(-1), truth.argmax(-1) == found.argmax(-1)

    start, results = now(), []
    for done, question in enumerate(questions):
        progress(done, len(questions))
        results.append(run_sync(compare(question)))
    divergence, agreed = map(torch.cat, zip(*results, strict=True))
    figures = {"kl": float(divergence.mean()), "kl_high": float(divergence.max()), "tokens": len(divergence)}
    figures |= {"same_top_token": float(agreed.float().mean()), "seconds": now() - start}
    return [Measurement(OURS, 1, rounded.weight_bits, figures)]


async def _logprobs(generator: Generator, tokens: Sequence[int], start: int) -> Tensor:
    """Returns the next-token log-probabilities after each prefix of at least `start` tokens."""
    runtime, usage = generator.runtime, TreeUsage()
    assert isinstance(runtime.executor, ModelExecutor)
    branch = runtime.cache.add(tokens[:start])
    states = [(await runtime.prefill(branch, usage)).state]
    for token in tokens[start:]:
        runtime.cache.append(branch, [token])
        states.append((await runtime.prefill(branch, usage)).state)
    runtime.cache.prune(branch)
    return runtime.executor.logits(states).double().log_softmax(-1)
