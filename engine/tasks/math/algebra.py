"""Asks math-verify, in a process of its own: it needs a main thread, and only a kill stops a tower of powers."""

import atexit
import json
import logging
import subprocess
import sys
import threading
from multiprocessing.connection import wait

log = logging.getLogger(__name__)

_STALLED_SECONDS = 120.0  # the process limits its own processor time


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare(self, gold: str, answer: str) -> bool:
        with self._lock:
            verdict = ""
            try:
                verdict = self._ask(json.dumps([gold, answer]))
            finally:
                if not verdict:  # after an interruption too, or the late reply would answer the next question
                    self.stop()
        if not verdict:
            log.warning("Gave up comparing %.60r with %.60r; they count as different.", gold, answer)
        return verdict == "true"

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _ask(self, line: str) -> str:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", "branchwise.engine.tasks.math.worker"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if _reply(self._process) != "ready":
                raise RuntimeError("The grading process did not start. Is math-verify installed?")
        print(line, file=self._process.stdin, flush=True)
        return _reply(self._process)


def _reply(process: "subprocess.Popen[str]") -> str:
    """Empty if none comes in time. `select` would refuse the pipe of a process with over 1,024 files open."""
    assert process.stdout
    return process.stdout.readline().strip() if wait([process.stdout.fileno()], _STALLED_SECONDS) else ""


_worker = _Worker()
atexit.register(_worker.stop)
same_by_algebra = _worker.compare
