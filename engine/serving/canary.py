"""Tries a candidate beside the release that it would replace, on as many problems as it takes to decide."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from branchwise.engine.calls import join_calls
from branchwise.engine.errors import InputError, TooLongError, first_line
from branchwise.engine.problem import Problem
from branchwise.engine.search.node import with_stated
from branchwise.engine.serving.config import DeployConfig
from branchwise.engine.serving.messages import Outcome
from branchwise.engine.statistics import against_constant, paired_difference, proportion
from branchwise.engine.tasks.constant import constant_accuracy
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.task import Task

log = logging.getLogger(__name__)

Attempt = Outcome | Exception | None
Search = Callable[[str, bool], Awaitable[Outcome | None]]  # of a question, by the candidate or else by what is served

_MARGIN = 0.1  # of accuracy. More problems are drawn for as long as a difference this large is in doubt
_LEAST_SPREAD = 1e-6
_PROBES = "What is 2 + 3?", "What is the capital of France?"


@dataclass(frozen=True)
class CanaryResult:
    passed: bool
    reason: str
    figures: dict[str, float]


@dataclass(frozen=True)
class Tally:
    """The canaries so far."""

    marks: Sequence[bool]  # the candidate's
    changes: Sequence[int]  # its mark less the served release's, on those that both have answered
    constant: float  # the accuracy of a constant answer

    @property
    def figures(self) -> dict[str, float]:
        figures = {"problems": len(self.marks), "accuracy": sum(self.marks) / len(self.marks)}
        changes = {"gained": self.changes.count(1), "lost": self.changes.count(-1)}
        return figures | changes | {"constant_accuracy": self.constant}


async def try_candidate(search: Search, problems: Sequence[Problem], config: DeployConfig, task: Task) -> CanaryResult:
    """Doubles the number of canaries until the outcome is clear. With no `problems`, it only has to answer."""
    if not problems:
        return await _check_that_it_answers(search)
    # At random, since a file may be sorted by its answers or their difficulty.
    pool = random.Random(0).sample(problems, min(len(problems), max(config.canaries, config.max_canaries)))
    overall = await asyncio.to_thread(constant_accuracy, pool, task)
    new: list[Attempt] = []
    ours: dict[int, bool] = {}
    theirs: dict[int, bool] = {}
    while True:
        drawn = dict(enumerate(pool[len(new) : max(config.canaries, 2 * len(new))], len(new)))
        log.info("Trying it on %d %scanaries.", len(drawn), "more " * bool(new))
        questions = [problem.question for problem in drawn.values()]
        new += await _attempts(search, questions, candidate=True)
        if fault := find_fault(new):
            return CanaryResult(False, fault, {})
        ours |= await _marks(drawn, new[-len(drawn) :], task)
        theirs |= await _marks(drawn, await _attempts(search, questions, candidate=False), task)
        # With the larger of the two, no luck of the draw lets a release pass that always gives one answer.
        constant = max(overall, await asyncio.to_thread(constant_accuracy, [pool[at] for at in ours], task))
        tally = Tally(list(ours.values()), [ours[at] - theirs[at] for at in ours if at in theirs], constant)
        if verdict := decide(tally, config.min_accuracy, is_last=len(new) == len(pool)):
            return CanaryResult(*verdict, tally.figures | _cost(new))


def decide(tally: Tally, min_accuracy: float, is_last: bool) -> tuple[bool, str] | None:
    """Returns whether the candidate passes and why, or None if that takes more canaries and there are more."""
    right, tried, constant = sum(tally.marks), len(tally.marks), tally.constant
    accuracy, merit = proportion(right, tried), against_constant(right, tried, constant)
    score = f"It solves {right} of {tried} canaries, and a constant answer would solve {constant:.0%}."
    in_doubt = merit != "better" or accuracy.low < min_accuracy
    if tally.changes:
        change, lost, gained = paired_difference(tally.changes), tally.changes.count(-1), tally.changes.count(1)
        comparison = f"It loses {lost} canaries that the served release solves, and gains {gained}."
        in_doubt |= change.low <= -_MARGIN
        if change.high < 0 or (is_last and change.low <= -_MARGIN and change.value < -_MARGIN / 2):
            return False, f"{comparison} {score}"
        score += f" {comparison}"
    if merit == "no better" and (is_last or accuracy.high < constant + _MARGIN):
        return False, f"It is no better than a constant answer. {score}"
    if (accuracy.value if is_last else accuracy.high) < min_accuracy:
        return False, f"Its accuracy on the canaries is {accuracy.value:.0%}, under deploy.min_accuracy."
    if is_last and merit == "doubtful" and right < tried:
        return False, f"It may be no better than a constant answer: more problems would tell. {score}"
    return (True, score) if is_last or not in_doubt else None


def find_fault(attempts: Sequence[Attempt]) -> str | None:
    """Says what is broken in a candidate, whatever its answers. A problem that is too long for it is left out."""
    searches = [found.search for found in attempts if isinstance(found, Outcome)]
    for error in attempts:
        if isinstance(error, Exception) and not (searches and isinstance(error, TooLongError)):
            return f"A canary failed: {first_line(error)}"
    if any(search.deadline_reached for search in searches):
        return "A canary did not end within serve.deadline."
    if searches[0].verifier in ("none", "confidence"):
        return None
    scored = [(step.text, step.score) for search in searches for step in search.tree or () if step.score is not None]
    scores = [score for _, score in scored]
    if not scored and any(search.unscored_steps for search in searches):
        return "No step of the canaries fits the verifier's context."
    if len({text.strip() for text, _ in scored}) > 1 and max(scores) - min(scores) < _LEAST_SPREAD:
        return "The verifier gives every step the same score."
    return None


async def _check_that_it_answers(search: Search) -> CanaryResult:
    attempts = await _attempts(search, _PROBES, candidate=True)
    if fault := find_fault(attempts):
        return CanaryResult(False, fault, {})
    if not any(
        found.solutions[0].text or found.solutions[0].reasoning for found in attempts if isinstance(found, Outcome)
    ):
        return CanaryResult(False, "Its replies are empty.", {})
    reason = "Checked only that it answers, since no problems were given. To test its accuracy, set data.path."
    return CanaryResult(True, reason, _cost(attempts))


async def _attempts(search: Search, questions: Sequence[str], candidate: bool) -> list[Attempt]:
    async def attempt(question: str) -> Attempt:
        try:
            return await search(question, candidate)
        except (InputError, RuntimeError) as error:
            return error

    return await asyncio.gather(*map(attempt, questions))


async def _marks(problems: Mapping[int, Problem], attempts: Sequence[Attempt], task: Task) -> dict[int, bool]:
    return {
        at: found.search.finished and all((await grade(task, problem, [_answered(found)])).values())
        for (at, problem), found in zip(problems.items(), attempts, strict=True)
        if isinstance(found, Outcome)
    }


def _answered(found: Outcome) -> str:
    """Returns the reply as the task reads it, with any cued answer."""
    cue = "".join(step.cue for step in found.search.tree or () if step.path == found.search.path)
    return with_stated(join_calls(found.solutions[0].text, found.solutions[0].calls), cue)


def _cost(attempts: Sequence[Attempt]) -> dict[str, float]:
    usages = [found.search.usage for found in attempts if isinstance(found, Outcome)]
    return {"generated_tokens": sum(usage.generated_tokens for usage in usages)}
