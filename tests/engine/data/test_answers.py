import json

from branchwise.engine.data.dataset import digest
from branchwise.engine.problem import Problem


def test_several_answers_reach_a_worker_and_a_stored_row():
    sent = Problem("1", "Who wrote Hamlet?", "Shakespeare", aliases=["the Bard"])
    received = Problem(**json.loads(json.dumps(vars(sent))))
    assert received.answers == ("Shakespeare", "the Bard")
    assert received.to_row()["answers"] == ["Shakespeare", "the Bard"]
    assert "answers" not in Problem("1", "Who wrote Hamlet?", "Shakespeare").to_row()


def test_only_further_answers_change_a_digest():
    assert digest([Problem("1", "q", "a")]) == "ca8f5156c312f812"
    assert digest([Problem("1", "q", "a", aliases=["b"])]) != "ca8f5156c312f812"
