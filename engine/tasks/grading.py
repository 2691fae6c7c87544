"""Grades responses to a problem, by the user's own grader if there is one."""

import asyncio
from collections.abc import Callable, Iterable

from branchwise.engine.errors import InputError, first_line
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.math.equivalence import is_correct

Grader = Callable[[Problem, str], bool]  # whether a finished response is right


def grade(problem: Problem, responses: Iterable[str], grader: Grader | None) -> dict[str, bool]:
    distinct = dict.fromkeys(responses)
    if grader is None:
        return {response: is_correct(problem.answer, response) for response in distinct}
    try:
        verdicts = {response: grader(problem, response) for response in distinct}
    except Exception as error:  # the user's code can raise anything
        raise InputError(f"The grader failed on problem {problem.id}: {first_line(error)}") from error
    if odd := [verdict for verdict in verdicts.values() if verdict not in (True, False)]:
        raise InputError(f"The grader gave {odd[0]!r:.80} on problem {problem.id}. Make it return True or False.")
    return {response: bool(verdict) for response, verdict in verdicts.items()}


async def grade_aside(problem: Problem, responses: Iterable[str], grader: Grader | None) -> dict[str, bool]:
    """The built-in grader may wait for another process, and so gets a thread. A user's stays on this one, one call at
    a time: it may keep state, or use signals as math-verify does."""
    return grade(problem, responses, grader) if grader else await asyncio.to_thread(grade, problem, responses, None)
