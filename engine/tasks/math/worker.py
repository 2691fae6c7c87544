"""The program of the math-verify process."""

import logging
import signal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Expr, Float

from branchwise.engine.ipc.child import serve

_SECONDS = 5  # of processor time, so that a verdict is the same on a busy machine


def _read(answer: str) -> list[Any]:
    # Boxed, because bare LaTeX is misread without a word: 2\sqrt{2} as 2.
    return list(parse(f"$\\boxed{{{answer.strip('$')}}}$", [LatexExtractionConfig()], parsing_timeout=None))


def _same(gold: str, answer: str) -> bool:
    first, second = _read(gold), _read(answer)
    if not verify(first, second, timeout_seconds=None):
        return False
    # math-verify's tolerance is absolute, which makes all tiny numbers equal.
    exact = [x for x in (first[0], second[0]) if isinstance(x, Expr) and x.is_number and not x.has(Float)]
    if len(exact) == 2 and abs(exact[0].evalf()) < 1e-6:
        return bool((exact[0] - exact[1]).equals(0))
    return True


def load() -> None:
    logging.disable(logging.CRITICAL)
    _same("1", "x")  # builds the parser before any deadline runs


def compare(gold: str, answer: str) -> bool:
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)  # its signal ends the process, even inside one long power
    try:
        return _same(gold, answer)
    except Exception:  # SymPy fails in many ways on what models write
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    serve(load, compare)
