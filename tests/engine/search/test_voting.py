import pytest

from branchwise.engine import Math
from branchwise.engine.search.voting import Ballot, vote


def test_equivalent_answers_count_together():
    answers = ["3", "3", "3", "0.5", "0.5", "1/2", r"\frac{1}{2}"]
    assert answers[vote([Ballot(answer, 1) for answer in answers], "majority", Math())] == "0.5"


@pytest.mark.parametrize(("rule", "winner"), [("majority", 2), ("weighted", 4), ("best", 5)])
def test_each_rule_returns_the_best_ballot_of_its_winner(rule, winner):
    ballots = [("1", 0.1), ("1", 0.2), ("1", 0.3), ("2", 0.7), ("2", 0.8), ("3", 0.9)]
    assert vote([Ballot(*ballot) for ballot in ballots], rule, Math()) == winner
