"""Searches many problems at once, and grades them."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from branchwise.engine.answers import is_correct
from branchwise.engine.concurrency import Progress, for_each, no_progress
from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError, TooLongError, first_line
from branchwise.engine.evaluation.data import digest
from branchwise.engine.evaluation.summary import Summary, Tally
from branchwise.engine.files import writing_lines
from branchwise.engine.journal import Journal
from branchwise.engine.problem import Problem, family
from branchwise.engine.search.node import Stop
from branchwise.engine.search.result import Usage
from branchwise.engine.search.strategy import Strategy

Grader = Callable[[Problem, str], bool]  # whether a finished response is right

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"
TREES = "trees.jsonl"
_PROBLEM_KEYS = ("format_version", "id", "question", "answer")


def evaluate(
    engine: Engine,
    problems: Sequence[Problem],
    strategy: Strategy,
    folder: Path,
    concurrency: int = 64,
    progress: Progress = no_progress,
    grader: Grader | None = None,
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
            start = time.perf_counter()
            row, nodes = await _predict(engine, problems[position], strategy, grader)
            before, clock = clock, time.perf_counter()
            journal.put(position, [row, nodes, clock - before, cache.peak_pages, cache.unshared_at_peak, clock - start])
            done += 1
            progress(done, len(problems))

        progress(done, len(problems))
        for_each((position for position in range(len(problems)) if position not in resumed), work, concurrency)

        tally, seconds, peak = Tally(), 0.0, (0, 0)
        with writing_lines(folder / PREDICTIONS) as write_prediction, writing_lines(folder / TREES) as write_tree:
            for (row, nodes, elapsed, pages, unshared, latency), _ in journal.entries():
                write_prediction(row)
                write_tree({**{key: row[key] for key in _PROBLEM_KEYS}, "generator": generator.name, "nodes": nodes})
                tally.add(row, latency)
                seconds, peak = seconds + elapsed, max(peak, (pages, unshared))

    return tally.summary(
        resumed_problems=len(resumed),
        problems_seen_in_training=seen_in_training(problems, strategy),
        seconds=seconds,
        peak_pages=peak[0],
        unshared_pages=peak[1],
        kv_heads_per_rank=[generator.kv_heads],
        data_digest=digest(problems),
    )


def seen_in_training(problems: Sequence[Problem], strategy: Strategy) -> int:
    """How many problems the verifier was trained on, up to names and numbers."""
    families = strategy.verifier.trained_on if strategy.verifier else frozenset()
    return sum(family(problem.question) in families for problem in problems) if families else 0


def read_predictions(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / PREDICTIONS).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


async def _predict(
    engine: Engine, problem: Problem, strategy: Strategy, grader: Grader | None
) -> tuple[dict[str, Any], list[Any]]:
    row = {"format_version": FORMAT_VERSION, **asdict(problem), "worker": 0}
    try:
        result = await engine.search(problem.question, strategy)
    except TooLongError as error:
        outcome = {"predicted": None, "response": "", "correct": False, "finished": False, "stop": None, "score": None}
        counts = dict.fromkeys(("solutions", "attempts", "correct_solutions", "unscored_steps"), 0)
        return {**row, **outcome, "steps": [], **counts, "error": str(error), **asdict(Usage())}, []
    # A user's grader runs on this thread, one call at a time: it may keep state, or use signals as math-verify does.
    responses = result.responses
    verdicts = (
        _own_verdicts(problem, responses, grader) if grader else await asyncio.to_thread(_verdicts, problem, responses)
    )
    row |= {
        "predicted": result.answer,
        "response": result.response,
        "correct": result.finished and verdicts.get(result.response, False),
        "finished": result.finished,
        "stop": result.stop,
        "score": result.score,
        "steps": [{"text": step.text, "score": step.score} for step in result.steps],
        "solutions": result.solutions,
        "attempts": sum(step.stop.terminal and step.stop != Stop.BUDGET and not step.pruned for step in result.tree),
        "correct_solutions": sum(map(verdicts.__getitem__, result.responses)),
        "unscored_steps": result.unscored_steps,
        "error": None,
        **asdict(result.usage),
    }
    return row, [asdict(step) for step in result.tree]


def _verdicts(problem: Problem, responses: Sequence[str]) -> dict[str, bool]:
    return {response: is_correct(problem.answer, response) for response in set(responses)}


def _own_verdicts(problem: Problem, responses: Sequence[str], grader: Grader) -> dict[str, bool]:
    try:
        verdicts = {response: grader(problem, response) for response in dict.fromkeys(responses)}
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"The grader failed on problem {problem.id}: {first_line(error)}") from error
    if odd := [verdict for verdict in verdicts.values() if verdict not in (True, False)]:
        raise InputError(f"The grader gave {odd[0]!r:.80} on problem {problem.id}. Make it return True or False.")
    return {response: bool(verdict) for response, verdict in verdicts.items()}
