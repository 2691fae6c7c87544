"""Whether two answers are the same: exactly for plain numbers, and by math-verify for everything else."""

import atexit
import json
import logging
import re
import select
import subprocess
import sys
import threading
from fractions import Fraction
from functools import lru_cache

from branchwise.engine.answers.extraction import final_answer
from branchwise.engine.answers.numbers import is_rounded, parse_number

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5.0
_START_SECONDS = 120.0
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def is_correct(gold: str, response: str) -> bool:
    answer = final_answer(response)
    return answer is not None and equivalent(gold, answer)


@lru_cache(maxsize=2**14)
def equivalent(gold: str, answer: str) -> bool:
    """Safe on any thread. A comparison that takes over 5 seconds counts as a difference."""
    plain = [_TEXT_COMMAND.sub(r"\1", text).strip().removesuffix(".") for text in (gold, answer)]
    first, second = map(parse_number, plain)
    if first is not None and second is not None:
        rounded = is_rounded(gold) or is_rounded(answer)
        return first == second or (rounded and abs(first - second) <= min(abs(first) * 10, Fraction(1)) / 10**6)
    if plain[0].casefold() == plain[1].casefold():
        return True
    if all(re.fullmatch(r"[^\W\d_]{3,}(?: [^\W\d_]+)*", text) for text in plain):
        return False  # algebra would read each word as a product of letters, and find anagrams equal
    return _algebra.compare(gold, answer)


class _Algebra:
    """math-verify in a process of its own: it needs a main thread, and only a kill stops a tower of powers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare(self, gold: str, answer: str) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process
            assert self._process.stdin
            print(json.dumps([gold, answer]), file=self._process.stdin, flush=True)
            verdict = self._reply(_TIMEOUT_SECONDS)
            if not verdict:
                log.warning("Gave up comparing %.60r with %.60r; they count as different.", gold, answer)
                self.stop()
            return verdict == "true"

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "branchwise.engine.answers.worker"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if self._reply(_START_SECONDS) != "ready":
            self.stop()
            raise RuntimeError("The grading process did not start. Is math-verify installed?")

    def _reply(self, seconds: float) -> str:
        assert self._process
        assert self._process.stdout
        readable, _, _ = select.select([self._process.stdout], [], [], seconds)
        return self._process.stdout.readline().strip() if readable else ""


_algebra = _Algebra()
atexit.register(_algebra.stop)
