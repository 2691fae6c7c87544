"""Sums up an evaluation, one problem at a time."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from statistics import median_low
from typing import Any

import numpy as np

from branchwise.engine.problem import Problem
from branchwise.engine.search.result import Usage, total
from branchwise.engine.statistics import proportion
from branchwise.engine.tasks.constant import constant_accuracy, guessing_pass_at
from branchwise.engine.tasks.task import Task

MAX_DIFFICULTIES = 50  # a column with more values than this is not a set of levels


@dataclass(frozen=True)
class Summary:
    """`docs/formats.md` says what each field means."""

    problems: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    constant_accuracy: float
    pass_at: dict[str, float]
    guessing_pass_at: dict[str, float]
    by_difficulty: dict[str, dict[str, float | None]]
    unanswered_problems: int
    unfinished_problems: int
    unfinished_share: float
    failed_problems: int
    resumed_problems: int
    reused_problems: int
    partly_scored_problems: int
    problems_seen_in_training: int | None
    left_out_problems: int
    prompt_tokens: int
    cached_tokens: int | None
    generated_tokens: int
    cue_tokens: int
    recomputed_tokens: int | None
    discarded_tokens: int
    scored_tokens: int
    flops: int | None
    seconds: float
    latency_p50: float | None
    latency_p90: float | None
    latency_p99: float | None
    peak_pages: int | None
    unshared_pages: int | None
    page_size: int | None
    kv_heads_per_rank: list[int]
    data_digest: str


@dataclass(frozen=True)
class Description:
    """What was evaluated."""

    strategy: str
    verifier: str | None
    setup: dict[str, str | None]  # every setting that decides a result, but for the budget and the seed
    budget: int
    seed: int


@dataclass(frozen=True)
class RunSummary(Summary, Description):
    """An evaluation's `summary.json`."""

    concurrency: int | None = None  # at which the latency was measured
    cut_short_problems: int = 0  # by a gateway's deadline, since the run was last resumed


class Tally:
    """Sums up rows of `predictions.jsonl`."""

    def __init__(self, task: Task) -> None:
        self._task, self._usage, self._counts = task, Usage(), Counter[str]()
        self._golds: list[Problem] = []
        self._seen: int | None = 0
        self._solutions = Counter[tuple[int, int]]()  # problems, by their attempts and the right ones
        self._levels: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, row: Mapping[str, Any]) -> None:
        self._usage += Usage(**{field.name: row[field.name] for field in fields(Usage) if field.name in row})
        first, *others = row.get("answers", [row["answer"]])
        self._golds.append(Problem("", "", first, aliases=others))
        self._seen = total([self._seen, row.get("seen_in_training")])
        self._solutions[row["attempts"], row["correct_solutions"]] += 1
        self._counts.update([_outcome(row)], partly_scored=row["unscored_steps"] > 0, cue=row.get("cue_tokens", 0))
        if row["difficulty"] is not None:
            self._levels[row["difficulty"]].update(problems=1, correct=row["correct"], flops=row["flops"] or 0)

    def figures(self) -> dict[str, Any]:
        """Returns the fields of a `Summary` that follow from the rows alone."""
        problems, counts = len(self._golds), self._counts
        usual = median_low(attempts for attempts, _ in self._solutions.elements())
        ks = [2**power for power in range(usual.bit_length())]
        levels = sorted(self._levels.items()) if len(self._levels) <= MAX_DIFFICULTIES else []
        return {
            "problems": problems,
            **_accuracy(counts["right"], problems),
            "constant_accuracy": constant_accuracy(self._golds, self._task),
            "pass_at": {
                str(k): sum(count * pass_at(k, *outcome) for outcome, count in self._solutions.items()) / problems
                for k in ks
            },
            "guessing_pass_at": dict(zip(map(str, ks), guessing_pass_at(ks, self._golds, self._task), strict=True)),
            "by_difficulty": {
                name: {
                    "problems": n["problems"],
                    "flops": self._usage.flops and n["flops"],
                    **_accuracy(n["correct"], n["problems"]),
                }
                for name, n in levels
            },
            **{f"{kind}_problems": counts[kind] for kind in ("unanswered", "unfinished", "failed", "partly_scored")},
            "unfinished_share": counts["unfinished"] / problems,
            "problems_seen_in_training": self._seen,
            "cue_tokens": counts["cue"],
            **asdict(self._usage),
        }


class Load:
    """Sums up the time and the pages that the searches took."""

    def __init__(self) -> None:
        self._latencies: list[float] = []
        self._seconds, self._pages, self._reused = 0.0, (0, 0), 0

    def add(self, latency: float | None, seconds: float, pages: tuple[int, int], reused: bool) -> None:
        """`seconds` is the problem's share of the run, and `pages` the peak so far."""
        self._seconds, self._pages = self._seconds + seconds, max(self._pages, pages)
        self._reused += reused
        if latency is not None:
            self._latencies.append(latency)

    def figures(self) -> dict[str, Any]:
        timed = self._latencies and not self._reused  # the problems that a replay leaves over are the slow ones
        p50, p90, p99 = np.percentile(self._latencies, [50, 90, 99]).tolist() if timed else [None] * 3
        return {
            "reused_problems": self._reused,
            "seconds": self._seconds,
            "peak_pages": self._pages[0] or None,  # a gateway's pool is shared, and is not reported
            "unshared_pages": self._pages[1] or None,
            "latency_p50": p50,
            "latency_p90": p90,
            "latency_p99": p99,
        }


def _outcome(row: Mapping[str, Any]) -> str:
    if row["correct"]:
        return "right"
    if row["error"]:
        return "failed"
    if not row["finished"]:
        return "unfinished"
    return "unanswered" if row["predicted"] is None else "wrong"


def pass_at(k: int, solutions: int, right: int) -> float:
    """The chance that k of the solutions, or all if there are fewer, hold a right one (Chen et al. 2021)."""
    k = min(k, solutions)
    return 1 - math.comb(solutions - right, k) / math.comb(solutions, k)


def _accuracy(correct: int, problems: int) -> dict[str, Any]:
    return dict(zip(("accuracy", "accuracy_low", "accuracy_high"), proportion(correct, problems), strict=True))
