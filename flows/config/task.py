"""The task that a config names or its problems show, with the user's grader in it."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.readers import Row
from branchwise.engine.problem import Problem
from branchwise.engine.search.decision import Input, Shown
from branchwise.engine.tasks.grading import Grader, OwnTask, WithGrader
from branchwise.engine.tasks.task import Task
from branchwise.flows.config.grader_process import grader_in_process
from branchwise.flows.config.plugins import digest, instantiate, instantiate_subclass


@dataclass(frozen=True)
class Problems(Input):
    """The problems that show a task: those of the `data` section, or else `rows` that have been read already."""

    data: DataConfig
    own_grader: bool = False
    rows: Sequence[Row] | None = None
    response: str | None = None  # as for `DataConfig.infer_task`

    def task(self) -> Shown:
        found = self.data.infer_task(self.rows, response=self.response, own_grader=self.own_grader)
        return Shown(found.name, found.reason)

    def labels(self) -> Sequence[str]:
        return self.data.labels(self.rows, response=self.response)

    def problems(self, task: Task) -> Sequence[Problem]:
        return () if self.own_grader else self.data.load("all", 1000, task=task)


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
