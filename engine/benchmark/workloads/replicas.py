"""`replicas`: throughput scaling, from the same evaluation on one worker and on several."""

from collections.abc import Mapping, Sequence

from branchwise.engine.benchmark.config import OURS, Measurement, now, spread
from branchwise.engine.concurrency import MapTasks, Progress
from branchwise.engine.problem import Problem


def measure_replicas(
    pools: Mapping[int, MapTasks],
    problems: Sequence[Problem],
    max_in_flight: int,
    bits: int,
    repeats: int,
    progress: Progress,
) -> list[Measurement]:
    """Alternates the `pools`, keyed by size, after a few problems that warm every worker's kernels and grader."""
    for size, pool in pools.items():
        _tokens_per_second(pool, problems[: 2 * size])
    rounds = []
    for number in range(repeats):
        progress(number, repeats)
        rounds.append({size: _tokens_per_second(pool, problems) for size, pool in pools.items()})
    rows = []
    for size in pools:
        figures = spread("tokens_per_second", [each[size] for each in rounds])
        figures |= spread("times_one_worker", [each[size] / each[1] for each in rounds])
        rows.append(Measurement(OURS, max_in_flight, bits, figures, f"{size} worker{'s' * (size > 1)}"))
    return rows


def _tokens_per_second(pool: MapTasks, problems: Sequence[Problem]) -> float:
    tokens, started = [], now()
    tasks = enumerate({"problem": vars(problem)} for problem in problems)
    pool(tasks, lambda _, __, found: tokens.append(found["row"]["generated_tokens"]))
    return float(sum(tokens) / (now() - started))
