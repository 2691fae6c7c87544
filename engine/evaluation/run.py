"""Searches many problems at once, grades them, and sums up."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from branchwise.engine.answers import equivalent
from branchwise.engine.concurrency import Progress, for_each, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.errors import TooLongError
from branchwise.engine.evaluation.data import digest
from branchwise.engine.files import writing_lines
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.result import Usage
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.statistics import Estimate, mean, proportion

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"
TREES = "trees.jsonl"
_PROBLEM_KEYS = ("format_version", "id", "question", "answer")


@dataclass(frozen=True)
class Summary:
    problems: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    unfinished_problems: int
    failed_problems: int
    resumed_problems: int
    partly_scored_problems: int
    problems_seen_in_training: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    recomputed_tokens: int
    scored_tokens: int
    flops: int
    seconds: float
    peak_pages: int
    unshared_pages: int
    kv_heads_per_rank: list[int]
    data_digest: str


def evaluate(
    engine: Engine,
    problems: Sequence[Problem],
    strategy: Strategy,
    folder: Path,
    concurrency: int = 64,
    progress: Progress = no_progress,
) -> Summary:
    """Leaves the predictions and the trees in `folder`. Problems already finished there are not searched again."""
    generator = engine.generator
    cache = generator.runtime.cache
    cache.clear()  # so that no run is cheaper for having followed another
    if strategy.verifier:
        strategy.verifier.forget()
    with Journal(folder / "progress.db") as journal:
        resumed = journal.positions()
        done, clock = len(resumed), time.perf_counter()

        async def work(position: int) -> None:
            nonlocal done, clock
            row, nodes = await _predict(engine, problems[position], strategy)
            before, clock = clock, time.perf_counter()
            journal.put(position, [row, nodes, clock - before, cache.peak_pages, cache.unshared_at_peak])
            done += 1
            progress(done, len(problems))

        progress(done, len(problems))
        for_each((position for position in range(len(problems)) if position not in resumed), work, concurrency)

        usage, counts, seconds, peak = Usage(), Counter[str](), 0.0, (0, 0)
        with writing_lines(folder / PREDICTIONS) as write_prediction, writing_lines(folder / TREES) as write_tree:
            for (row, nodes, elapsed, *pages), _ in journal.entries():
                write_prediction(row)
                write_tree({**{key: row[key] for key in _PROBLEM_KEYS}, "generator": generator.name, "nodes": nodes})
                usage += Usage(**{field.name: row[field.name] for field in fields(Usage)})
                counts["correct"] += row["correct"]
                counts["failed" if row["error"] else "finished" if row["finished"] else "unfinished"] += 1
                counts["partly_scored"] += row["unscored_steps"] > 0
                seconds, peak = seconds + elapsed, max(peak, (pages[0], pages[1]))

    accuracy = proportion(counts["correct"], len(problems))
    return Summary(
        problems=len(problems),
        accuracy=accuracy.value,
        accuracy_low=accuracy.low,
        accuracy_high=accuracy.high,
        unfinished_problems=counts["unfinished"],
        failed_problems=counts["failed"],
        partly_scored_problems=counts["partly_scored"],
        resumed_problems=len(resumed),
        problems_seen_in_training=seen_in_training(problems, strategy),
        seconds=seconds,
        peak_pages=peak[0],
        unshared_pages=peak[1],
        kv_heads_per_rank=[generator.kv_heads],
        data_digest=digest(problems),
        **asdict(usage),
    )


def seen_in_training(problems: Sequence[Problem], strategy: Strategy) -> int:
    """How many problems the verifier was trained on, up to names and numbers."""
    families = strategy.verifier.trained_on if strategy.verifier else frozenset()
    return sum(family(problem.question) in families for problem in problems) if families else 0


def difference(folder: Path, baseline: Path) -> Estimate:
    """How much more accurate one run is than another on the same problems, paired by problem."""
    pairs = zip(read_predictions(folder), read_predictions(baseline), strict=True)
    return mean([float(ours["correct"]) - theirs["correct"] for ours, theirs in pairs])


def read_predictions(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / PREDICTIONS).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


async def _predict(engine: Engine, problem: Problem, strategy: Strategy) -> tuple[dict[str, Any], list[Any]]:
    row = {"format_version": FORMAT_VERSION, **asdict(problem), "worker": 0}
    try:
        result = await engine.search(problem.question, strategy)
    except TooLongError as error:
        outcome = {"predicted": None, "response": "", "correct": False, "finished": False, "stop": None, "score": None}
        counts = {"steps": [], "solutions": 0, "unscored_steps": 0}
        return {**row, **outcome, **counts, "error": str(error), **asdict(Usage())}, []
    row |= {
        "predicted": result.answer,
        "response": result.response,
        "correct": result.answer is not None and await asyncio.to_thread(equivalent, problem.answer, result.answer),
        "finished": result.finished,
        "stop": result.stop,
        "score": result.score,
        "steps": [{"text": step.text, "score": step.score} for step in result.steps],
        "solutions": result.solutions,
        "unscored_steps": result.unscored_steps,
        "error": None,
        **asdict(result.usage),
    }
    return row, [asdict(step) for step in result.tree]
