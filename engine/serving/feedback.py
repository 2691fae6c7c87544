"""What a worker records of a search, and how feedback on a reply labels the other solutions of its tree."""

import asyncio
import json
import re
from collections.abc import Sequence
from typing import Any

from branchwise.engine.calls import Conversation
from branchwise.engine.data.columns import Schema
from branchwise.engine.data.readers import make_row
from branchwise.engine.errors import InputError
from branchwise.engine.problem import Problem
from branchwise.engine.search.decision import section_of
from branchwise.engine.search.result import Result
from branchwise.engine.search.tree import Tree
from branchwise.engine.serving.messages import Query, Solution
from branchwise.engine.tasks.auto import Auto
from branchwise.engine.tasks.calls import NO_CALL, Calls
from branchwise.engine.tasks.choice import Choice, chosen_letters
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.grading import OwnTask, base_task, grade
from branchwise.engine.tasks.label import Label
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.task import Task
from branchwise.engine.tasks.text import Text
from branchwise.engine.verifiers.labels.record import is_placeholder


def record_of(query: Query, tree: Tree, result: Result, choices: Sequence[Solution]) -> dict[str, Any]:
    ends = [{"path": node.path, "reply": node.answered} for node in tree.root.walk() if node.finished]
    paths = [choice.path for choice in choices]
    record = {"question": tree.root.text, "nodes": list(map(vars, result.tree)), "solutions": ends, "choices": paths}
    request = {"raw": query.raw, "stop": tree.prompt.stop, "template_args": tree.prompt.template_args}
    return (
        record
        | {"request": request}
        | ({"task": section_of(tree.strategy.task), "calls": True} if tree.prompt.calls else {})
    )


async def verdicts_from(
    task: Task, question: str, replies: Sequence[str], served: int | None, correct: bool | None, answer: str | None
) -> list[bool | None]:
    """Returns a verdict on each finished reply, or None where the feedback says nothing of it.

    `served` is the place of the one that the feedback is on, unless that was unfinished.
    """
    if (conversation := Conversation.loads(question)) and conversation.may_call and not isinstance(task, OwnTask):
        task = Calls()
    if answer is not None:
        if isinstance(base_task(task), Code):
            raise InputError("The answer to a program is its tests, and the gateway runs none. Send `correct`.")
        if isinstance(base_task(task), Choice) and chosen_letters(answer) is None:
            raise InputError("The answer to a multiple-choice question is its option's letter.")
        if isinstance(label := base_task(task), Label) and label.named(answer) is None:
            raise InputError("The answer must be one of the task's labels.")
        row = {"question": question, "answer": answer}
        gold = Schema(task=task).gold(make_row("The feedback", row))  # as in a data file
        problem = Problem("feedback", question, gold.answer, row=row, aliases=gold.answers[1:])
        graded = await grade(task, problem, replies)
        is_empty = is_placeholder(answer) and not isinstance(task, Calls)
        if not any(graded.values()) and (is_empty or not _could_be_right(gold.answer, task)):
            raise InputError("That is no answer to the question. If the right one is not known, send `correct`.")
        return [graded[reply] for reply in replies]
    if served is None:
        return [None] * len(replies)

    if replies[served].startswith(("{", "[")) and not isinstance(task, OwnTask | Text | Calls):
        task = Auto()  # JSON has voted by its value
    own = task.given(question)
    ours = await asyncio.to_thread(own.extract, replies[served])

    def verdict(reply: str) -> bool | None:
        theirs = own.extract(reply)
        if isinstance(own, Calls) and ours == theirs == NO_CALL:  # plain replies vote together, and may not agree
            return correct if reply == replies[served] else None
        if reply == replies[served] or (theirs is not None and ours is not None and own.same(ours, theirs)):
            return correct
        return False if correct and ours is not None and _excludes(ours, theirs, base_task(own)) else None

    return await asyncio.to_thread(lambda: list(map(verdict, replies)))


def _excludes(right: str, other: str | None, task: Task) -> bool:
    """Says whether one answer's being right makes another wrong. Where no task is known, only two numbers do that.

    Other arguments may be as right, so a call excludes only the replies that call other functions, or none.
    """
    if isinstance(task, Calls):
        ours, theirs = (sorted(call["name"] for call in json.loads(each or NO_CALL)) for each in (right, other))
        return ours != theirs
    if isinstance(task, Auto):
        return all(re.fullmatch(r"-?[\d.,/]+", answer or "") for answer in (right, other))
    return isinstance(task, Math | Choice | Label)


def _could_be_right(gold: str, task: Task) -> bool:
    """Words that no solution gives are not taken for the answer to a problem in mathematics."""
    return not (isinstance(task, Math) and re.fullmatch(r"(?:[^\W\d]|[\s'.,!?])*", gold) and len(gold) != 1)
