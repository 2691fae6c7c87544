import pytest

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.constant import constant_outcomes, guessing_pass_at
from branchwise.engine.tasks.grading import WithGrader
from branchwise.engine.tasks.math import Math
from branchwise.engine.tasks.text import Text


@pytest.mark.parametrize(
    ("task", "golds", "outcomes"),
    [
        (Choice(), ["A", "B", "C", "B"], [0, 1, 0, 1]),
        (Math(), ["7", "1000", "1,000", "1000"], [0, 1, 1, 1]),
        (Text(), ["bug", "bug", "Billing", "billing", "BILLING"], [0, 0, 1, 1, 1]),
        (Text(), ["Paris", "US|USA|usa", "America|USA"], [0, 1, 1]),
        (Text(), ["", ""], [0, 0]),
        (WithGrader(Math(), print), ["see row", "see row"], [0, 0]),
        (WithGrader(Math(), print), ["yes", "no", "Yes"], [1, 0, 1]),
        (Code(), ["assert f()", "assert f()"], [0, 0]),
    ],
)
def test_the_constant_answer_is_the_commonest_gold_answer_however_it_is_written(task, golds, outcomes):
    problems = [Problem("id", "?", first, aliases=rest) for first, *rest in (gold.split("|") for gold in golds)]
    assert constant_outcomes(problems, task) == outcomes


def test_guessing_among_four_options_soon_passes_and_among_distinct_numbers_never():
    options, numbers = ([Problem("id", "?", gold) for gold in golds] for golds in ("ABCD" * 250, "123456789"))
    assert guessing_pass_at([1, 4], options, Choice()) == pytest.approx([1 / 4, 1 - (3 / 4) ** 4], abs=2e-3)
    assert guessing_pass_at([1, 4], numbers, Math()) == [0, 0]
