"""What a worker records of a search, and how feedback on a reply labels the other solutions of its tree."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from branchwise.engine.data.columns.targets import base_task, interprets_gold, read_target
from branchwise.engine.data.readers import make_row
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.search.result import Result
from branchwise.engine.search.tree import Tree
from branchwise.engine.tasks.choice import Choice, chosen_letters
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import grade
from branchwise.engine.tasks.task import Task


def record_of(tree: Tree, result: Result, choices: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    ends = [{"path": node.path, "reply": node.reply} for node in tree.root.walk() if node.finished]
    paths = [choice["path"] for choice in choices]
    return {"question": tree.root.text, "nodes": list(map(vars, result.tree)), "solutions": ends, "choices": paths}


async def verdicts_from(
    task: Task, question: str, replies: Sequence[str], served: int | None, correct: bool | None, answer: str | None
) -> list[bool | None]:
    """Returns a verdict on each finished reply, or None where the feedback says nothing of it.

    `served` is the place of the one that the feedback is on, unless that was unfinished.
    """
    if answer is not None:
        if isinstance(base_task(task), Code):
            raise InputError("The answer to a program is its tests, and the gateway runs none. Send `correct`.")
        if isinstance(base_task(task), Choice) and chosen_letters(answer) is None:
            raise InputError("The answer to a multiple-choice question is its option's letter.")
        row = {"question": question, "answer": answer}
        gold = read_target(make_row("The feedback", row), "answer", task).answer  # as in a data file
        problem = Problem("feedback", question, gold, row=row)
        graded = await grade(task, problem, replies)
        return [graded[reply] for reply in replies]
    if served is None:
        return [None] * len(replies)

    def verdict(reply: str) -> bool | None:
        theirs, ours = task.extract(reply), task.extract(replies[served])
        if reply == replies[served] or (theirs is not None and ours is not None and task.same(ours, theirs)):
            return correct
        # Only mathematics and multiple choice have one right answer.
        return False if correct and ours is not None and interprets_gold(task) else None

    return await asyncio.to_thread(lambda: list(map(verdict, replies)))
