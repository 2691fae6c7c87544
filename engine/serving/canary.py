"""Tries a candidate on a few problems, beside the release that it would replace."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import scipy

from branchwise.engine.errors import InputError, TooLongError, first_line
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.task import Task
from branchwise.engine.workers.rpc import RpcChannel

Found = Mapping[str, Any]  # the outcome of a search, as a running release gives it

_SIGNIFICANCE = 0.05
_LEAST_SPREAD = 1e-6


@dataclass(frozen=True)
class CanaryResult:
    passed: bool
    reason: str
    figures: dict[str, float]


async def try_candidate(
    channel: RpcChannel, problems: Sequence[Problem], concurrency: int, min_accuracy: float, task: Task
) -> CanaryResult:
    """`channel` leads to a gateway's control, which has prepared the candidate."""
    places = asyncio.Semaphore(concurrency)

    async def search(problem: Problem, candidate: bool) -> Found | Exception | None:
        async with places:
            try:
                found: Found | None = await channel.call("search", question=problem.question, candidate=candidate)
            except (InputError, RuntimeError) as error:
                return error
            return found

    started = time.monotonic()
    new = await asyncio.gather(*(search(problem, True) for problem in problems))
    seconds = time.monotonic() - started
    old = await asyncio.gather(*(search(problem, False) for problem in problems))
    verdict = await judge(problems, new, old, min_accuracy, task)
    return CanaryResult(verdict.passed, verdict.reason, verdict.figures | {"seconds": seconds})


async def judge(
    problems: Sequence[Problem],
    new: Sequence[Found | Exception | None],
    old: Sequence[Found | Exception | None],
    min_accuracy: float,
    task: Task,
) -> CanaryResult:
    """A problem that is too long for the candidate is left out, and one that the old release fails is not compared."""
    errors = [found for found in new if isinstance(found, Exception)]
    searches = [found["search"] for found in new if isinstance(found, Mapping)]
    if fatal := [error for error in errors if not (searches and isinstance(error, TooLongError))]:
        return CanaryResult(False, f"A canary failed: {first_line(fatal[0])}", {})
    ours, theirs = await _marks(problems, new, task), await _marks(problems, old, task)
    gained, lost = (sum(ours[at] - theirs[at] == change for at in ours.keys() & theirs.keys()) for change in (1, -1))
    accuracy = sum(ours.values()) / len(ours)
    figures = {"problems": len(ours), "accuracy": accuracy, "gained": gained, "lost": lost}
    figures["generated_tokens"] = sum(search["usage"]["generated_tokens"] for search in searches)
    scored = [step for search in searches for step in search["tree"] if step["score"] is not None]
    scores = [step["score"] for step in scored]
    trained = searches[0]["verifier"] not in ("none", "confidence")
    if any(search["deadline_reached"] for search in searches):
        return CanaryResult(False, "A canary did not end within serve.deadline.", figures)
    if trained and not scored and any(search["unscored_steps"] for search in searches):
        return CanaryResult(False, "No step of the canaries fits the verifier's context.", figures)
    if trained and len({step["text"].strip() for step in scored}) > 1 and max(scores) - min(scores) < _LEAST_SPREAD:
        return CanaryResult(False, "The verifier gives every step the same score.", figures)
    if accuracy < min_accuracy:
        return CanaryResult(
            False, f"Its accuracy on the canaries is {accuracy:.0%}, under deploy.min_accuracy.", figures
        )
    if lost and scipy.stats.binomtest(lost, lost + gained, alternative="greater").pvalue < _SIGNIFICANCE:
        return CanaryResult(
            False, f"It loses {lost} canaries that the served release solves, and gains {gained}.", figures
        )
    return CanaryResult(True, f"It solves {sum(ours.values())} of {len(ours)} canaries.", figures)


async def _marks(
    problems: Sequence[Problem], outcomes: Sequence[Found | Exception | None], task: Task
) -> dict[int, bool]:
    return {
        index: found["search"]["finished"] and all((await grade(task, problem, [found["text"]])).values())
        for index, (problem, found) in enumerate(zip(problems, outcomes, strict=True))
        if isinstance(found, Mapping)
    }
