"""Runs a user's blocking grader on the main thread of its own process.

There it cannot hold up the event loop, and it can keep state and use signals, as math-verify does.
"""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.ipc.child import Helper, serve
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.grading import Grader
from branchwise.flows.config.plugins import instantiate


def grader_in_process(config: Mapping[str, Any]) -> Grader:
    helper = Helper("grader", __name__, config=config, path=list(sys.path), folder=os.getcwd())  # noqa: PTH109
    return lambda problem, response: helper.call("grade", problem=vars(problem), response=response)


class _Host:
    def load(self, config: Mapping[str, Any], path: list[str], folder: str) -> None:
        sys.path[:] = path
        os.chdir(folder)
        self._grader = instantiate("grader", config, arguments=2)

    def grade(self, problem: Mapping[str, Any], response: str) -> Any:
        try:
            verdict = self._grader(Problem(**problem), response)
            return bool(verdict) if verdict in (True, False) else json.loads(json.dumps(verdict, default=repr))
        except Exception as error:  # the user's code can raise anything
            raise InputError(first_line(error)) from None
        finally:
            sys.stdout.flush()


if __name__ == "__main__":
    serve((host := _Host()).load, host.grade)
