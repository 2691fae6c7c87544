"""Locates the first wrong step of a solution that ends wrong: by rollouts, or by the numbers that it computes."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_RESULT = re.compile(rf"=[^\w=\n]*({_NUMBER})(?![\d,.]*%?\s*[-+*/x\u00d7\u00f7]\s*[$(\d])")
_RECOVERY = 0.1  # a rollout from a wrong step ends right this often, as a share of one from a sound step


def by_rollouts(steps: int, solve_rate: float, probes: Mapping[int, Sequence[bool]]) -> list[float | None]:
    """Returns soft labels up to the likeliest first error, by Bayes' rule from the rollouts of some steps.

    Rollouts from a sound step can all fail, above all where `solve_rate` is low, and those from a wrong one can
    recover. A label is the chance that its step is sound, given that the steps before it are.
    """
    likelihoods = [
        math.prod(
            _likelihood(solve_rate * (_RECOVERY if step >= error else 1), outcomes) for step, outcomes in probes.items()
        )
        for error in range(steps)
    ]
    # Steps that no probe tells apart tie, and the last of them is nearest to the wrong answer.
    first = max(range(steps), key=lambda error: (likelihoods[error], error))
    return [1 - likelihoods[step] / sum(likelihoods[step:]) if step <= first else None for step in range(steps)]


def by_reference(steps: Sequence[str], references: Iterable[str]) -> list[float | None]:
    """Blames the first step that computes a number found in no reference, or else the last step."""
    known = {_value(number) for text in references for number in re.findall(_NUMBER, text)}
    strays = (at for at, step in enumerate(steps) if any(_value(each) not in known for each in _RESULT.findall(step)))
    first = next(strays, len(steps) - 1)
    return [*[1.0] * first, 0.0, *[None] * (len(steps) - first - 1)]


def _likelihood(rate: float, outcomes: Sequence[bool]) -> float:
    return math.prod(rate if right else 1 - rate for right in outcomes)


def _value(number: str) -> float:
    return float(number.replace(",", ""))
