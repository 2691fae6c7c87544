import json

import pytest

from branchwise.engine import Choice, Text
from branchwise.engine.data.columns import regrade
from branchwise.engine.data.dataset import DataConfig, digest
from branchwise.engine.data.readers import make_row
from branchwise.engine.problem import Problem
from branchwise.engine.tasks.grading import WithGrader


def test_several_answers_reach_a_worker_and_a_stored_row():
    sent = Problem("1", "Who wrote Hamlet?", "Shakespeare", aliases=["the Bard"])
    received = Problem(**json.loads(json.dumps(vars(sent))))
    assert received.answers == ("Shakespeare", "the Bard")
    assert received.to_row()["answers"] == ["Shakespeare", "the Bard"]
    assert "answers" not in Problem("1", "Who wrote Hamlet?", "Shakespeare").to_row()


def test_only_further_answers_change_a_digest():
    assert digest([Problem("1", "q", "a")]) == "ca8f5156c312f812"
    assert digest([Problem("1", "q", "a", aliases=["b"])]) != "ca8f5156c312f812"


def answers(folder, content, task=None, **settings):
    (folder / "rows").write_text(content if isinstance(content, str) else json.dumps({"question": "q"} | content))
    return [problem.answers for problem in DataConfig(str(folder / "rows"), **settings).load("all", task=task)]


@pytest.mark.parametrize("task", [None, Text()], ids=["math", "text"])
@pytest.mark.parametrize(
    "content",
    [
        {"answer": ["Oslo", "Christiania", "Oslo", ""]},
        {"golden_answers": ["Oslo", "Christiania"]},
        {"possible_answers": '["Oslo", "Christiania"]'},
        {"answers": {"text": ["Oslo", "Christiania"], "answer_start": [3, 9]}},
        {"answers": [{"text": "Oslo", "answer_start": 3}, {"text": "Christiania", "answer_start": 9}]},
        {"answer": {"value": "Oslo", "aliases": ["Christiania", "Oslo"], "type": "entity"}},
        {"answer": "Oslo", "answer_aliases": ["Christiania"]},
        'question,answer\nq,"[""Oslo"", ""Christiania""]"',
        "question;Answers\nq;['Oslo', 'Christiania']",
        "question,answers.text\nq,['Oslo' 'Christiania']",
        "question\tanswers\nq\t{'text': array(['Oslo', 'Christiania'], dtype=object), 'answer_start': array([3, 9])}",
    ],
    ids=range(11),
)
def test_a_list_of_gold_answers_is_read_as_it_is_saved(tmp_path, content, task):
    assert answers(tmp_path, content, task) == [("Oslo", "Christiania")]


def test_a_table_shows_whether_numbers_in_brackets_are_a_list_or_an_interval(tmp_path):
    assert answers(tmp_path, 'question,answer\nq,"[2, 5]"\nq,[3]') == [("2", "5"), ("3",)]
    assert answers(tmp_path, 'question,answer\nq,"[2, 5]"\nq,3') == [("[2, 5]",), ("3",)]
    assert answers(tmp_path, {"answer": "[2, 5]"}) == [("[2, 5]",)]
    assert answers(tmp_path, {"answer": [2, 5]}) == [("2", "5")]


def test_a_list_stays_whole_when_asked_and_for_the_users_grader(tmp_path):
    assert answers(tmp_path, {"answer": ["a", "b"]}, Text(), answer_lists="whole") == [('["a", "b"]',)]
    assert answers(tmp_path, {"answer": ["a", "b"]}, WithGrader(Text(), print)) == [('["a", "b"]',)]


def test_each_of_several_right_options_becomes_its_letter(tmp_path):
    assert answers(tmp_path, {"choices": ["x", "y", "z"], "answer": ["z", "x"]}, Choice()) == [("C", "A")]


def test_a_saved_response_may_give_any_of_the_answers():
    rows = [make_row("row", {"answer": [2, 5], "response": f"The answer is {number}."}) for number in (2, 5, 7)]
    assert [verdict for _, verdict in regrade(rows)] == [True, True, False]
