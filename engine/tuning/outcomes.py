"""What candidates get right and cost on the training problems, alone and in cascades."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from branchwise.engine.concurrency import run_sync
from branchwise.engine.evaluation.cascade import answering, thresholds_among
from branchwise.engine.evaluation.comparison import FLOPS
from branchwise.engine.evaluation.decision import Limits
from branchwise.engine.tuning.candidates import Candidate
from branchwise.engine.tuning.pool import Pool
from branchwise.engine.tuning.replay import ORDERS, Replayed, Replayer
from branchwise.engine.verifiers.calibration import Array

_THRESHOLDS = 11  # tried for a cascade. More would mostly fit noise


@dataclass(frozen=True, eq=False)
class Outcome:
    """Each array has a row for each problem, and a column for each order of the samples."""

    stages: tuple[Candidate, ...]
    right: Array
    score: Array
    tokens: Array
    flops: Array
    seconds: Array

    @cached_property
    def by_problem(self) -> Array:
        """Each problem's chance of a right answer."""
        return np.asarray(self.right.mean(1))

    @cached_property
    def accuracy(self) -> float:
        return float(self.right.mean())

    @cached_property
    def costs(self) -> tuple[float | None, float, float]:
        """The mean GFLOP, if that is known, the p90 latency and the mean tokens."""
        gflop = float(self.flops.mean()) / FLOPS.size
        return None if np.isnan(gflop) else gflop, float(np.percentile(self.seconds, 90)), float(self.tokens.mean())

    def share(self, limits: Limits) -> float:
        return limits.share(*self.costs)


class Replays:
    """Replays each candidate on each problem once, however often its outcome is asked for."""

    def __init__(self) -> None:
        self._done: dict[Candidate, list[list[Replayed]]] = {}

    def outcomes(self, pool: Pool, candidates: Sequence[Candidate], problems: int) -> list[Outcome]:
        rows = [self._done.setdefault(each, []) for each in dict.fromkeys(candidates)]
        unique = dict(zip(dict.fromkeys(candidates), rows, strict=True))

        async def replay_missing() -> None:
            for at in range(min(map(len, rows), default=problems), problems):
                replayer = Replayer(pool, at)
                for candidate, done in unique.items():
                    if len(done) == at:
                        orders = 1 if candidate.search == "greedy" else ORDERS
                        done.append([await replayer.replay(candidate, n) for n in range(orders)] * (ORDERS // orders))

        run_sync(replay_missing())
        return [Outcome((each,), *np.array(done[:problems], float).transpose(2, 0, 1)) for each, done in unique.items()]


def cascades(first: Outcome, last: Outcome) -> Iterator[Outcome]:
    """Yields the cascade of the two at each of some thresholds."""
    scores = np.stack([first.score, last.score], axis=-1).reshape(-1, 2)
    for threshold in sorted({round(each, 3) for each in thresholds_among(first.score, _THRESHOLDS)}):
        goes_on = answering(scores, [threshold]).reshape(first.score.shape) == 1
        if not goes_on.all():
            yield Outcome(
                (replace(first.stages[0], threshold=threshold), *last.stages),
                np.where(goes_on, last.right, first.right),
                np.where(goes_on, last.score, first.score),
                first.tokens + goes_on * last.tokens,
                first.flops + goes_on * last.flops,
                first.seconds + goes_on * last.seconds,
            )
