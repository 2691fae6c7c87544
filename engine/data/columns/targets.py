"""What a row is graded against, which depends on the task."""

from branchwise.engine.data.columns.answers import AnswerLists, read_answers
from branchwise.engine.data.columns.choices import read_options, shuffled_options
from branchwise.engine.data.columns.columns import Cell, require, text, verbatim
from branchwise.engine.data.columns.gold import Gold, read_gold
from branchwise.engine.data.columns.programs import read_tests
from branchwise.engine.data.columns.tools import read_gold_calls
from branchwise.engine.data.readers import Row
from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.calls import Calls
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import OwnTask, WithGrader
from branchwise.engine.tasks.label import Label
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task


def base_task(task: Task) -> Task:
    while isinstance(task, WithGrader | OwnTask):
        task = task.task
    return task


def interprets_gold(task: Task) -> bool:
    return isinstance(base_task(task), Math | Choice | Auto)


def is_users_own(task: Task) -> bool:
    return isinstance(task, WithGrader | OwnTask)


def needs_gold(task: Task) -> bool:
    """The user's own code gets the whole row, and may want no answer from it."""
    return interprets_gold(task) or not is_users_own(task)


def read_target(
    row: Row, column: str | None, task: Task, seed: str | None = None, lists: AnswerLists | None = None
) -> Gold:
    """`seed` shuffles options that come as right and wrong ones. With none, they are not read as options."""
    if interprets_gold(task):
        return read_gold(row, column, seed, lists)
    if isinstance(code := base_task(task), Code):
        tests = read_tests(row, column, code.public_tests)
        return Gold(row.where, ", ".join(tests.columns), (tests.hidden.dumps(),), None, tests)
    if isinstance(task, Calls):
        name, calls = read_gold_calls(row, column)
        return Gold(row.where, name, (calls,) if calls else (), None)
    read = text if isinstance(base_task(task), Label) else verbatim
    cell = read_answers(row, "answer", column, read, lists or (None if needs_gold(task) else "whole"))
    name, answers = cell or (require(row, "answer", column) if column or needs_gold(task) else Cell("", ()))
    options = read_options(row) or (shuffled_options(row, column, seed) if seed is not None else None)
    return Gold(row.where, name, answers, options)
