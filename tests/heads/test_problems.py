"""The heads that ship learn from these answers, which nobody checks by eye."""

import re
from pathlib import Path
from random import Random
from runpy import run_path

import pytest

renumber = run_path(str(Path(__file__).parents[2] / "heads/problems.py"))["renumber"]

QUESTION = "A mill packs 1,200 bags into crates of 15, and sells 23 crates. How many crates are left?"
SOLUTION = "It fills <<1200/15=80>>80 crates, and keeps <<80-23=57>>57.\n#### 57"


@pytest.mark.parametrize("seed", range(10))
def test_a_renumbered_problem_has_the_whole_positive_answer_of_its_own_numbers(seed):
    row = renumber(QUESTION, SOLUTION, Random(seed))
    bags, size, sold = (int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", row["question"]))
    assert 0 < int(row["answer"]) == bags / size - sold != 57


@pytest.mark.parametrize(
    ("question", "solution"),
    [
        (QUESTION.replace("15", "fifteen"), SOLUTION),
        (QUESTION, SOLUTION.replace("#### 57", "It then buys one.\n#### 58")),
        (QUESTION + " It has 80 workers.", SOLUTION),
        (QUESTION, SOLUTION.replace("<<1200/15=80>>", "")),
    ],
    ids=["a number in words", "a last step with no equation", "a result that is also given", "an unstated result"],
)
def test_a_problem_whose_numbers_cannot_be_traced_is_left_out(question, solution):
    assert renumber(question, solution, Random(0)) is None
