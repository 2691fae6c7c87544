"""Tries a question on cheap stages first, and goes on to a dearer one only when the verifier is unsure."""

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


def is_final(answer: str | None, score: float | None, threshold: float) -> bool:
    return answer is not None and score is not None and score >= threshold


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
        if stage.threshold is None or is_final(result.answer, result.score, stage.threshold) or must_stop(spent):
            break
    return stage, replace(result, usage=spent)
