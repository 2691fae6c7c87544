import pytest

from branchwise.engine.problem import Problem
from branchwise.engine.tasks.choice import Choice
from branchwise.engine.tasks.code import Code
from branchwise.engine.tasks.constant import constant_outcomes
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
        (Code(), ["assert f()", "assert f()"], [0, 0]),
    ],
)
def test_the_constant_answer_is_the_commonest_gold_answer_however_it_is_written(task, golds, outcomes):
    problems = [Problem("id", "?", first, aliases=rest) for first, *rest in (gold.split("|") for gold in golds)]
    assert constant_outcomes(problems, task) == outcomes
