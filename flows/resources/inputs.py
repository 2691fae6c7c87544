"""What the settings only point to: the problems, and the user's own code. A run is tied to their digests."""

import json
from collections.abc import Sequence

from branchwise.engine.data.dataset import Split
from branchwise.engine.files import short_digest
from branchwise.engine.problem import Problem
from branchwise.engine.search.decision import name_of
from branchwise.engine.tasks.grading import OwnTask, WithGrader
from branchwise.flows.config.plugins import digest
from branchwise.flows.config.settings import Settings


def load_problems(settings: Settings, split: Split | None = None, limit: int | None = None) -> list[Problem]:
    """Reads the problems as the task needs them: by default, those to evaluate on."""
    (task := settings.active_task).check()
    return settings.data.load(split or settings.data.evaluation_split, limit, task=task)


def plugin_digest(settings: Settings, *sections: str) -> str:
    """Digests the user's code in these sections, the task and the verifier. Math adds nothing, as in stored runs."""
    more = [{"task": settings.task}, settings.task] if name_of(settings.task) != "math" else []
    more += [{"times": settings.verifier.times}] if settings.verifier.times else []
    return digest(*(getattr(settings, section) for section in sections), *more, *settings.verifier.own_sections)


def rows_digest(settings: Settings, problems: Sequence[Problem]) -> str | None:
    """Digests the whole rows, if the user's own code grades them and so may read any column."""
    if not isinstance(settings.active_task, WithGrader | OwnTask):
        return None
    return short_digest(json.dumps([problem.row for problem in problems]).encode())
