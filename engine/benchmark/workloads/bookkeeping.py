"""`bookkeeping`: the time spent outside the model, and how it grows with the tree."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from branchwise.engine.benchmark.config import OURS, BenchConfig, Measurement, now, spread
from branchwise.engine.concurrency import Progress, for_each, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.generators.local import LocalGenerator
from branchwise.engine.kv import TreeCache
from branchwise.engine.models.tokenizer import Tokenizer
from branchwise.engine.runtime.executor import ModelExecutor
from branchwise.engine.runtime.requests import Drawn, Executor, Plan, Sampling, State
from branchwise.engine.runtime.runtime import Runtime
from branchwise.engine.search.algorithms import MCTS, Beam, BestOfN
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.search.strategy import MAX_BUDGET, Strategy
from branchwise.engine.search.tree import Algorithm

_STEP_TOKENS = 8
_DEPTH = 8


class _RandomExecutor(Executor):
    """Replaces the model at no cost: it derives letters and log-probabilities from the sampling keys."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokens = [tokenizer.encode(letter)[-1] for letter in "abcdefghijklmnop"]

    def forward(self, plan: Plan) -> list[State]:
        return [()] * len(plan)

    def sample(
        self, states: Sequence[State], keys: Sequence[int], samplings: Sequence[Sampling]
    ) -> Callable[[], Drawn]:
        return lambda: (
            [self._tokens[key % len(self._tokens)] for key in keys],
            [-(key % 101) / 100 for key in keys],
            (),
        )


def measure_bookkeeping(
    engine: Engine, questions: Sequence[str], sampling: Sampling, config: BenchConfig, progress: Progress = no_progress
) -> list[Measurement]:
    rows = [_share(engine, questions, sampling, config)]
    for name in ("best_of_n", "beam", "mcts"):
        progress(len(rows), 1 + 3 * len(config.nodes))
        rounds = [[per_node(engine, name, nodes) for nodes in config.nodes] for _ in range(config.repeats)]
        for results in zip(*rounds, strict=True):
            nodes, seconds = results[0][0], [seconds for _, seconds in results]
            figures = {"nodes": nodes, **spread("microseconds_per_node", [1e6 * each / nodes for each in seconds])}
            rows.append(Measurement(OURS, 0, 0, figures | spread("seconds", seconds), f"{name}, {nodes} nodes"))
    return rows


def _share(engine: Engine, questions: Sequence[str], sampling: Sampling, config: BenchConfig) -> Measurement:
    """Measures the share of time outside the real model in beam searches, at `max(config.branches)` rows a pass."""
    rows, executor = max(config.branches), engine.generator.runtime.executor
    assert isinstance(executor, ModelExecutor)
    cache = engine.generator.runtime.cache
    generator = LocalGenerator(replace(engine.generator.model, runtime=Runtime(executor, cache, rows)))
    engine = Engine(generator, replace(engine.prompt, max_steps=config.depth))
    beam = Beam(-(-config.width // config.children), config.children, restart=False)
    strategy = Strategy(beam, budget=MAX_BUDGET, sampling=sampling)

    async def search(question: str) -> None:
        await engine.search(question, strategy)

    for_each(questions[:1], search, 1)  # warm-up
    cache.clear()
    executor.seconds, executor.passes, executor.rows, start = 0.0, 0, 0, now()
    for_each(questions, search, len(questions))
    seconds = now() - start
    figures = {
        "seconds": seconds,
        "share": 1 - executor.seconds / seconds,
        "mean_rows": executor.rows / executor.passes,
    }
    return Measurement(OURS, rows, generator.weight_bits, figures, "with the model")


def per_node(engine: Engine, name: str, nodes: int) -> tuple[int, float]:
    """Grows one tree of about `nodes` nodes. Returns its actual size and the seconds taken."""
    algorithms: dict[str, Algorithm] = {
        "best_of_n": BestOfN(),
        "beam": Beam(max(1, nodes // (4 * _DEPTH)), 4),
        "mcts": MCTS(4, parallel=16),
    }
    prompt = Prompt(max_step_tokens=_STEP_TOKENS, max_steps=_DEPTH, max_tokens=_STEP_TOKENS * _DEPTH)
    runtime = Runtime(_RandomExecutor(engine.generator.tokenizer), TreeCache(4 * nodes + 64))
    engine = Engine(LocalGenerator(replace(engine.generator.model, runtime=runtime)), prompt)
    start = now()
    result = engine.solve("Why?", Strategy(algorithms[name], budget=nodes * _STEP_TOKENS))
    return len(result.tree), now() - start
