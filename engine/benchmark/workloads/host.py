"""`host`: the host overhead that a GPU would wait for, and its batch occupancy. A null model replaces the real one."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any, cast

from branchwise.engine.benchmark.config import OURS, BenchConfig, Measurement, now, spread
from branchwise.engine.benchmark.null_model import NullModel, null_runtime
from branchwise.engine.concurrency import Progress, no_progress, run_sync
from branchwise.engine.engine import Engine
from branchwise.engine.generators.local import LocalGenerator
from branchwise.engine.runtime.executor import DeviceExecutor
from branchwise.engine.runtime.requests import Plan
from branchwise.engine.search.algorithms import MCTS, Adaptive, Beam, BestOfN
from branchwise.engine.search.generator import Generator
from branchwise.engine.search.node import Node
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import MAX_BUDGET, Strategy
from branchwise.engine.search.tree import Algorithm, Tree
from branchwise.engine.verifiers.formats import FORMATS
from branchwise.engine.verifiers.reward_model import RewardModel

_QUESTION = "Why?"
_ENDLESS = range(2**23, 2**23 + 1)
_PROMPT = Prompt(max_step_tokens=256, max_steps=2**20, max_tokens=2**15)
_SEEDS = 4  # per search in `full_passes`
# Each entry is an algorithm, its solution lengths and `prompt.max_tokens`.
_SEARCHES: dict[str, tuple[Algorithm, range, int]] = {
    "best-of-64, max_tokens=64": (BestOfN(64), range(48, 63), 64),
    "best-of-64, max_tokens=10000": (BestOfN(64), range(48, 63), 10000),
    "best-of-64, beyond the budget": (BestOfN(64), range(200, 600), 10000),
    "beam": (Beam(), range(200, 600), 2048),
    "mcts": (MCTS(), range(200, 600), 2048),
    "adaptive": (Adaptive(), range(200, 600), 2048),
}


class _MeasuredError(Exception):
    """Ends a search that has been timed."""


def measure_host(generator: Generator, config: BenchConfig, progress: Progress = no_progress) -> list[Measurement]:
    rows: list[Measurement] = []
    for part in (ticks, verifier_steps, full_passes):
        progress(len(rows), 2 * len(config.host_rows) + 2 + len(_SEARCHES))
        rows += part(generator, config)
    return rows


def ticks(generator: Generator, config: BenchConfig) -> Iterator[Measurement]:
    """Times endless rollouts at each context length. Each row has its own pages, and a step ends every 50 tokens."""
    for rows in config.host_rows:
        rounds = [tick_seconds(generator, rows, config.host_contexts) for _ in range(config.repeats)]
        for context, seconds in zip(config.host_contexts, zip(*rounds, strict=True), strict=True):
            figures = spread("microseconds_per_row", [1e6 * each / rows for each in seconds])
            figures |= spread("growth", [each / first for each, (first, *_) in zip(seconds, rounds, strict=True)])
            yield Measurement(OURS, rows, 0, figures | spread("seconds", seconds), f"tick at {context} tokens")


def tick_seconds(generator: Generator, rows: int, contexts: Sequence[int]) -> list[float]:
    """Returns the mean tick time around each context length, within a fifth of the shortest length on either side."""
    engine, times, reach = _engine(generator, _ENDLESS, _PROMPT), [], max(1, min(contexts) // 5)
    executor: Any = engine.generator.runtime.executor

    def forward(plan: Plan, run: Callable[..., Any] = executor.forward) -> Any:
        times.append(now())
        if len(times) > max(contexts) + reach:
            raise _MeasuredError
        return run(plan)

    executor.forward = forward
    with suppress(_MeasuredError):
        engine.solve(_QUESTION, Strategy(_rollouts(rows), budget=MAX_BUDGET))
    return [(times[context + reach] - times[context - reach]) / (2 * reach) for context in contexts]


def verifier_steps(generator: Generator, config: BenchConfig) -> Iterator[Measurement]:
    """Times a separate reward model's scoring of one step, early and late in one long solution."""
    rounds = [verifier_seconds(generator, config.host_steps) for _ in range(config.repeats)]
    for step, seconds in zip(config.host_steps, zip(*rounds, strict=True), strict=True):
        figures = spread("microseconds_per_node", [1e6 * each for each in seconds])
        figures |= spread("growth", [each / first for each, (first, *_) in zip(seconds, rounds, strict=True)])
        yield Measurement(OURS, 1, 0, figures | spread("seconds", seconds), f"verifier at step {step}")


def verifier_seconds(generator: Generator, steps: Sequence[int]) -> list[float]:
    """Returns the median scoring time around each of `steps`, within a fifth of the earliest on either side."""
    reach = max(1, min(steps) // 5)
    engine = _engine(generator, _ENDLESS, replace(_PROMPT, max_steps=max(steps) + reach, max_tokens=2**22))
    verifier = _reward_model(generator)

    async def timed(node: Node) -> float:
        start = now()
        await verifier.score(node)
        return now() - start

    async def grow() -> list[float]:
        async with engine.tree(_QUESTION, Strategy(BestOfN(), None, 2**22)) as tree:
            end = await tree.rollout(tree.root)
            assert end is not None
            return [await timed(node) for node in end.lineage()]

    times = run_sync(grow())
    return [median(times[step - reach : step + reach]) for step in steps]


def full_passes(generator: Generator, config: BenchConfig) -> Iterator[Measurement]:
    """Counts the rows in a pass of one search at a time, and the tokens that it discards."""
    for name, (search, lengths, max_tokens) in _SEARCHES.items():
        start, engine = now(), _engine(generator, lengths, replace(_PROMPT, max_steps=40, max_tokens=max_tokens))
        results = [
            engine.solve(_QUESTION, Strategy(search, budget=config.host_budget, seed=seed)) for seed in range(_SEEDS)
        ]
        executor = cast(DeviceExecutor, engine.generator.runtime.executor)
        figures = {
            "mean_rows": executor.rows / executor.passes,
            "discarded_share": max(result.usage.discarded_tokens for result in results) / config.host_budget,
        }
        yield Measurement(OURS, 0, 0, figures | {"seconds": now() - start}, name)


def _rollouts(count: int) -> Algorithm:
    async def search(tree: Tree) -> None:
        await asyncio.gather(*(tree.rollout(tree.root) for _ in range(count)))

    return search


def _engine(generator: Generator, lengths: range, prompt: Prompt) -> Engine:
    before = len(generator.tokenizer.encode_chat(prompt.messages(_QUESTION))) - 1
    null_model = NullModel(generator.tokenizer, range(before + lengths.start, before + lengths.stop))
    return Engine(LocalGenerator(replace(generator.model, runtime=null_runtime(null_model), context=2**23)), prompt)


def _reward_model(generator: Generator) -> RewardModel:
    tokenizer, form = generator.tokenizer, FORMATS["trl"]
    return RewardModel(
        null_runtime(NullModel(tokenizer, _ENDLESS), scores=True),
        encode=lambda question, steps: form.layout(tokenizer, question, steps, "\n"),
        encode_step=lambda number, step: form.continuation(tokenizer, number, step, "\n"),
        context=2**23,
        parameters=0,
    )
