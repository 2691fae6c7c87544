import asyncio

import pytest

from branchwise.engine import InputError, Math, Problem, TooLongError
from branchwise.engine.serving.canary import judge
from branchwise.engine.tasks.grading import WithGrader

PROBLEMS = [Problem(str(number), "Toss?", "1") for number in range(8)]


def found(answer, score=None, **fields):
    tree = [{"text": digit, "score": int(digit) / 10 if score is None else score} for digit in "12"]
    search = {"finished": True, "deadline_reached": False, "verifier": "models:/a/1", "unscored_steps": 0}
    return {"text": answer, "search": search | {"tree": tree, "usage": {"generated_tokens": 4}} | fields}


@pytest.mark.parametrize(
    ("new", "passed", "reason"),
    [
        ([found("1")] * 4 + [found("2")] * 4, True, "solves 4 of 8"),  # within noise
        ([found("1")] * 7 + [TooLongError("Too long.")], True, "solves 7 of 7"),
        ([found("1")] * 3 + [found("2")] * 5, False, "loses 5 canaries"),
        ([found("2")] * 8, False, "under deploy.min_accuracy"),
        ([found("1", score=0.5)] * 8, False, "the same score"),
        ([found("1", tree=[], unscored_steps=1)] * 8, False, "verifier's context"),
        ([found("1", deadline_reached=True)] * 8, False, "serve.deadline"),
        ([found("1")] * 7 + [InputError("The score is NaN.")], False, "NaN"),
        ([TooLongError("Too long.")] * 8, False, "Too long"),
    ],
)
def test_a_candidate_is_refused_if_it_is_broken_or_significantly_worse(new, passed, reason):
    verdict = asyncio.run(judge(PROBLEMS, new, [found("1")] * 8, 0.25, Math()))
    assert (verdict.passed, reason in verdict.reason) == (passed, True)


def test_canaries_are_graded_by_the_users_own_grader():
    verdict = asyncio.run(
        judge(
            PROBLEMS,
            [found("2")] * 8,
            [found("1")] * 8,
            0.25,
            WithGrader(Math(), lambda problem, response: response == "2"),
        )
    )
    assert (verdict.passed, verdict.figures["gained"]) == (True, 8)
