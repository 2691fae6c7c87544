"""Tries a question on cheap stages first, and goes on to a dearer one only when the verifier is unsure."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
from branchwise.engine.search.result import Result, Usage
from branchwise.engine.search.strategy import Strategy
from branchwise.engine.search.verifier import Verifier


@dataclass(frozen=True)
class Stage:
    name: str
    engine: Engine
    strategy: Strategy
    threshold: float | None = None  # the last stage has none


def deciding_score(answer: str | None, score: float | None, consensus: float) -> float:
    """Returns what a threshold is compared with: the score, with its odds multiplied by the answer's share of the vote.

    So a stage whose solutions disagree is less sure than its best one is. One with no answer reaches no threshold.
    """
    if answer is None or score is None:
        return -math.inf
    return score if 1 in (score, consensus) else score * consensus / (score * consensus + 1 - score)


def require_calibrated(stage: str, verifier: Verifier | None) -> None:
    if not (verifier and verifier.calibrated):
        raise InputError(
            f"The cascade's stage {stage} has no calibrated verifier, so no score says that its answer is right. "
            "Give it verifier=head, prm or orm."
        )


async def search_stages(
    stages: Sequence[Stage],
    search: Callable[[Stage, Usage], Awaitable[Result]],
    must_stop: Callable[[Usage], bool] = lambda _: False,
) -> tuple[Stage, Result]:
    """Returns the stage that has answered, and its result with the usage of all that ran. Callbacks get that so far."""
    spent = Usage()
    for stage in stages:
        result = await search(stage, spent)
        spent += result.usage
        score = deciding_score(result.answer, result.score, result.consensus)
        if stage.threshold is None or score >= stage.threshold or must_stop(spent):
            break
    return stage, replace(result, usage=spent)
