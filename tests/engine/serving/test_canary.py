import asyncio
from random import Random

import pytest

from branchwise.engine import InputError, Math, Problem, Task, TooLongError
from branchwise.engine.search.node import Stop
from branchwise.engine.search.result import Step, Usage
from branchwise.engine.serving.canary import find_fault, try_candidate
from branchwise.engine.serving.config import DeployConfig
from branchwise.engine.serving.messages import Outcome, SearchReport, Solution
from branchwise.engine.tasks.grading import WithGrader


class Exact(Task):
    def extract(self, response):
        return response

    def same(self, first, second):
        return first == second

    def is_correct(self, problem, response):
        return response == problem.answer


def found(answer, score=None, **fields):
    tree = [step(n, str(n), n / 10 if score is None else score) for n in (1, 2)]
    search = {"finished": True, "deadline_reached": False, "verifier": "models:/a/1", "unscored_steps": 0, "path": (1,)}
    search = SearchReport.model_construct(**search | {"tree": tree, "usage": Usage(generated_tokens=4)} | fields)
    return Outcome(solutions=[Solution.model_construct(text=answer, reasoning=None)], search=search)


def step(index, text, score, cue=""):
    return Step((index,), text, 1, score, Stop.END_OF_TEXT, False, cue)


def tried(golds, new, old=None, min_accuracy=0.0, task=None):
    """`new` and `old` take a problem's number, and give a reply's text, a whole outcome or an error."""

    async def search(question, candidate):
        release = new if candidate else old
        if isinstance(reply := release and release(int(question) if golds else question), Exception):
            raise reply
        return found(reply) if isinstance(reply, str) else reply

    problems = [Problem(str(number), str(number), str(gold)) for number, gold in enumerate(golds)]
    return asyncio.run(try_candidate(search, problems, DeployConfig(16, min_accuracy, 1, False), task or Exact()))


def solves(wanted):
    return lambda number: str(number) if wanted(number) else "wrong"


@pytest.mark.parametrize(
    ("problems", "new", "old", "passed", "canaries", "reason"),
    [
        (4, solves(lambda n: False), None, False, 4, "no better than a constant"),
        (999, solves(lambda n: False), None, False, 32, "no better than a constant"),
        (16, solves(lambda n: False), solves(lambda n: n < 4), False, 16, "loses 4 canaries"),
        (16, solves(lambda n: n < 4), solves(lambda n: n < 8), False, 16, "loses 4 canaries"),
        (4, solves(lambda n: n < 2), None, False, 4, "more problems would tell"),
        (2, str, None, True, 2, "solves 2 of 2"),
        (999, str, None, True, 16, "solves 16 of 16"),
        (999, str, str, True, 32, "loses 0 canaries"),
        (30, solves(lambda n: n), str, True, 30, "loses 1 canaries"),
        (999, str, solves(lambda n: n % 2), True, 16, "solves 16 of 16"),
        (8, lambda n: str(n) if n else TooLongError("Too long."), None, True, 7, "solves 7 of 7"),
        (8, str, lambda n: InputError("It is down."), True, 8, "solves 8 of 8"),
    ],
)
def test_canaries_are_drawn_until_the_outcome_is_clear(problems, new, old, passed, canaries, reason):
    verdict = tried(range(problems), new, old)
    assert (verdict.passed, verdict.figures["problems"], reason in verdict.reason) == (passed, canaries, True)


@pytest.mark.parametrize("seed", range(10))
def test_a_release_that_always_gives_one_answer_never_passes(seed):
    random = Random(seed)
    golds = sorted(random.choices("ABCD", [1, 3, 1, 1], k=random.randrange(4, 300)))
    assert not any(tried(golds, lambda _, letter=letter: letter).passed for letter in "ABCD")
    assert tried(golds, golds.__getitem__).passed


def test_a_loss_that_the_first_canaries_hide_is_found_and_an_equal_release_passes():
    def passes(new, old, seed):
        random = Random(seed)
        return tried(
            range(256), *(solves(lambda _, share=share: random.random() < share) for share in (new, old))
        ).passed

    assert sum(passes(0.6, 0.8, seed) for seed in range(20)) <= 2
    assert sum(passes(0.8, 0.8, seed) for seed in range(20)) >= 17


def test_min_accuracy_is_a_further_bar():
    verdicts = [tried(range(64), solves(lambda n: n % 2), min_accuracy=least) for least in (0.5, 0.55)]
    assert [verdict.passed for verdict in verdicts] == [True, False]
    assert "under deploy.min_accuracy" in verdicts[1].reason


def test_with_no_problems_a_release_only_has_to_answer():
    verdict = tried([], lambda _: "billing", lambda _: pytest.fail("There is nothing to compare."))
    assert (verdict.passed, "only that it answers" in verdict.reason, "accuracy" in verdict.figures) == (
        True,
        True,
        False,
    )
    assert not tried([], lambda _: "").passed
    assert not tried([], lambda _: InputError("The score is NaN.")).passed


@pytest.mark.parametrize(
    ("outcomes", "fault"),
    [
        ([found("1", score=0.5)], "the same score"),
        ([found("1", tree=[], unscored_steps=1)], "verifier's context"),
        ([found("1", deadline_reached=True)], "serve.deadline"),
        ([found("1"), InputError("The score is NaN.")], "NaN"),
        ([TooLongError("Too long.")], "Too long"),
    ],
)
def test_a_broken_candidate_is_found_out(outcomes, fault):
    assert fault in find_fault(outcomes)


def test_canaries_are_graded_by_the_users_own_grader():
    verdict = tried(range(8), lambda _: "yes", str, task=WithGrader(Exact(), lambda problem, reply: reply == "yes"))
    assert (verdict.passed, verdict.figures["gained"]) == (True, 8)


def test_a_cued_answer_is_graded():
    def cued(number):
        steps = [step(1, "So it", None, f"The answer is {number}.")]
        return found("So it", tree=steps)

    assert tried(range(4), cued, task=Math()).figures["accuracy"] == 1
