"""`solve`: the latency of one problem at a time, with and without speculative decoding."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import cast

from branchwise.engine.benchmark.config import OURS, BenchConfig, Measurement, now, spread
from branchwise.engine.concurrency import Progress, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.generators.local import LocalGenerator
from branchwise.engine.runtime.executor import DeviceExecutor
from branchwise.engine.runtime.loader import MOST_DRAFTS
from branchwise.engine.runtime.requests import Sampling
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.runtime.speculation import Drafter
from branchwise.engine.search.algorithms import Adaptive, BestOfN, Greedy
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import Strategy

_NOISE = Sampling(temperature=2, top_k=None)  # keeps a model's text from repeating
_NOISE_TOKENS = 64


def measure_solving(
    engine: Engine, strategy: Strategy, questions: Sequence[str], config: BenchConfig, progress: Progress = no_progress
) -> list[Measurement]:
    """Times greedy and adaptive search, and random prompts, which show what speculation costs when drafts fail."""
    tokenizer, rng = engine.generator.tokenizer, Random(0)
    noise = [tokenizer.hf.decode(rng.choices(range(len(tokenizer.hf)), k=_NOISE_TOKENS)) for _ in questions]
    bare = Engine(engine.generator, Prompt(max_steps=_NOISE_TOKENS, max_tokens=_NOISE_TOKENS))
    cases = {
        "greedy": (engine, replace(strategy, search=Greedy()), questions),
        "adaptive": (engine, replace(strategy, search=Adaptive()), questions),
        "random prompts": (bare, Strategy(BestOfN(1), sampling=_NOISE), noise),
    }
    rows: list[Measurement] = []
    for done, (case, work) in enumerate(cases.items()):
        progress(done, len(cases))
        rows.append(Measurement(OURS, 1, engine.generator.weight_bits, _compare(*work, config.repeats), case))
    return rows


def _compare(engine: Engine, strategy: Strategy, questions: Sequence[str], repeats: int) -> dict[str, float]:
    """Solves each problem with and without speculation, in alternating order, with only the examples cached."""
    runtime = engine.generator.runtime
    executor, cache = cast(DeviceExecutor, runtime.executor), runtime.cache
    drafters = None, Drafter(cache, runtime.drafter.most if runtime.drafter else MOST_DRAFTS)
    runtimes = [Runtime(executor, cache, runtime.batch_tokens, drafter=drafter) for drafter in drafters]
    engines = [
        Engine(LocalGenerator(replace(engine.generator.model, runtime=each)), engine.prompt) for each in runtimes
    ]
    seconds, passes, tokens = [[0.0] * repeats for _ in engines], [0, 0], 0
    for repeat in range(repeats):
        for number, question in enumerate(questions):
            trees = set()
            for side in (0, 1) if (number + repeat) % 2 else (1, 0):
                runtime.clear()
                engine.solve("?", Strategy(Greedy(), budget=1))
                first, start = executor.passes, now()
                result = engines[side].solve(question, strategy)
                seconds[side][repeat] += now() - start
                passes[side] += executor.passes - first
                trees.add(tuple((step.path, step.text, step.pruned) for step in result.tree))
            if len(trees) > 1:
                raise RuntimeError(f"Speculation changed the tree of {question!r}.")
            tokens += result.usage.generated_tokens
    figures = spread("seconds", [each / len(questions) for each in seconds[1]])
    figures |= spread("speculation_gain", [plain / drafted for plain, drafted in zip(*seconds, strict=True)])
    return figures | {"fewer_passes": passes[0] / passes[1], "tokens_per_second": tokens / sum(seconds[1])}
