"""`gateway`: the gateway's overhead, from the same searches through it and directly on the engine."""

from collections.abc import Awaitable, Callable, Sequence

from branchwise.engine.benchmark.config import OURS, Measurement, now, spread
from branchwise.engine.concurrency import Progress, for_each
from branchwise.engine.search.result import Result

Solver = Callable[[str], Awaitable[Result]]


def measure_gateway(
    alone: Solver, served: Solver, questions: Sequence[str], clients: int, bits: int, repeats: int, progress: Progress
) -> list[Measurement]:
    """Alternates the two solvers, after a round that warms both prefix caches."""
    rounds = []
    for number in range(repeats + 1):
        progress(number, repeats + 1)
        rounds.append([_tokens_per_second(solve, questions, clients) for solve in (alone, served)])
    own, through = zip(*rounds[1:], strict=True)
    kept = spread("share_of_engine", [second / first for first, second in rounds[1:]])
    return [
        Measurement(OURS, clients, bits, spread("tokens_per_second", own), "engine"),
        Measurement(OURS, clients, bits, spread("tokens_per_second", through) | kept, "gateway"),
    ]


def _tokens_per_second(solve: Solver, questions: Sequence[str], clients: int) -> float:
    tokens = []

    async def work(question: str) -> None:
        tokens.append((await solve(question)).usage.generated_tokens)

    started = now()
    for_each(questions, work, clients)
    return sum(tokens) / (now() - started)
