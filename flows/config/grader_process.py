"""Runs a user's blocking grader on the main thread of its own process: one JSON line a call.

There it cannot hold up the event loop, and it can keep state and use signals, as math-verify does.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from branchwise.engine.errors import PluginError, first_line
from branchwise.engine.problem import Problem
from branchwise.flows.config.plugins import instantiate


class GraderProcess:
    """Starts on the first call, and takes one at a time."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._start = json.dumps({"config": config, "path": sys.path, "folder": os.getcwd()})  # noqa: PTH109
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def __call__(self, problem: Problem, response: str) -> Any:
        with self._lock:
            reply = json.loads(self._ask(json.dumps([vars(problem), response])) or '{"error": "Its process ended."}')
        if "error" in reply:
            raise PluginError("grader", reply["error"])
        return reply["verdict"]

    def _ask(self, line: str) -> str:
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            atexit.register(self._process.kill)
            line = f"{self._start}\n{line}"
        assert self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when this process ends
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for what the grader prints
    start = json.loads(sys.stdin.readline())
    sys.path[:] = start["path"]
    os.chdir(start["folder"])
    grader = instantiate("grader", start["config"], arguments=2)
    for problem, response in map(json.loads, sys.stdin):
        try:
            verdict = grader(Problem(**problem), response)
            reply: dict[str, Any] = {"verdict": bool(verdict) if verdict in (True, False) else verdict}
        except Exception as error:  # the user's code can raise anything
            reply = {"error": first_line(error)}
        sys.stdout.flush()
        print(json.dumps(reply, default=repr), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
