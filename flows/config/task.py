"""The task that a config names, with the user's grader in it."""

import inspect
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from branchwise.engine.tasks.grading import Grader, OwnTask, WithGrader
from branchwise.engine.tasks.task import Task
from branchwise.flows.config.grader_process import grader_in_process
from branchwise.flows.config.plugins import digest, instantiate, instantiate_subclass


def make_task(task: Mapping[str, Any], grader: Mapping[str, Any], vote: str) -> Task:
    made: Task = instantiate_subclass("task", task, Task)
    if not type(made).__module__.startswith("branchwise."):
        made = OwnTask(made)
    if not grader.get("_target_"):
        return made
    call = instantiate("grader", grader, arguments=2)
    if not (inspect.iscoroutinefunction(call) or inspect.iscoroutinefunction(type(call).__call__)):
        call = _in_process(json.dumps(grader), digest(grader))
    return WithGrader(made, call, all_vote=vote == "best")


@lru_cache(maxsize=1)
def _in_process(config: str, source_digest: str) -> Grader:
    return grader_in_process(json.loads(config))
