"""Whether given solutions are of the task that a verifier has learned. A label file has no gold answers to tell by."""

import re
from collections import Counter
from collections.abc import Sequence

from branchwise.engine.calls import Conversation
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import base_task
from branchwise.engine.tasks.label import Label
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task
from branchwise.engine.verifiers.labels.labelled import Labelled

_OPTION = re.compile(r"(?<!\S)\(?([A-Ca-c])[.):] ")
_NUMBER_OR_FORMULA = re.compile(r"[\d\\]")
_SAMPLE = 500


def misfit(rows: Sequence[Labelled], task: Task) -> str | None:
    """Returns what most of the finished solutions have that the task's do not, or None if they fit it."""
    finished = [row for row in rows if row.finished]
    found = Counter(_misfit(row, base_task(task)) for row in finished[:: 1 + len(finished) // _SAMPLE])
    fitting = found.pop(None, 0)
    return found.most_common(1)[0][0] if found.total() > fitting else None


def _misfit(row: Labelled, task: Task) -> str | None:
    has_options = {"A", "B"} <= {letter.upper() for letter in _OPTION.findall(row.question)}
    has_code = any("```" in step or step.startswith("def ") for step in row.steps)
    if isinstance(task, Code):
        return None if has_code else "have no code"
    if isinstance(task, Calls):
        return None if Conversation.loads(row.question) else "are to questions with no tools"
    if isinstance(task, Choice):
        return None if has_options else "are to questions with no options"
    if isinstance(task, Label):
        return None if row.answer(task) else "give none of its labels"
    if not isinstance(task, Math):
        return None
    if has_options or has_code:
        return "are to multiple-choice questions" if has_options else "are programs"
    return None if _NUMBER_OR_FORMULA.search(row.answer(task) or "") else "do not end in a number or a formula"
