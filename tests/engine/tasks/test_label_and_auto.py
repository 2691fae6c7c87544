import pytest

from branchwise.engine import Auto, InputError, Label, Math, Problem
from branchwise.engine.concurrency import run_sync
from branchwise.engine.serving.feedback import verdicts_from

LABEL = Label(("billing", "billing_dispute", "Technical support", "spam", "not spam", "A", "A-", "退款"))


@pytest.mark.parametrize(
    ("reply", "label", "cued"),
    [
        ("Billing.", "billing", False),
        ("**Billing dispute**", "billing_dispute", False),
        ("Category: technical-support", "Technical support", False),
        ("- spam\n\nIt sells pills, and has no billing question.", "spam", False),
        ("It mentions billing.\nThe answer is not spam.", "not spam", False),
        ("<think>spam</think>退款。", "退款", False),
        ("A-", "A-", False),
        ("This is about billing", "billing", True),
        ("This is not billing", None, True),
        ("billing\nspam", None, True),
        ("Sorry to hear that!", None, True),
    ],
)
def test_a_label_is_read_where_it_is_clear_and_asked_for_where_it_is_not_stated(reply, label, cued):
    assert (LABEL.extract(reply), LABEL.cue(reply) is not None) == (label, cued)
    assert LABEL.is_correct(Problem("1", "?", (label or "spam").upper()), reply) == (label is not None)


@pytest.mark.parametrize("labels", [(), ("a",), ("New York", "new_york")])
def test_labels_that_cannot_classify_are_refused(labels):
    with pytest.raises(InputError):
        Label(labels)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("So the answer is 1/2.", r"We get \boxed{0.5}", True),
        (r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt{2}}", True),
        (r"\boxed{\frac{1}{2}}", "The answer is $0.50.", True),
        ("Shakespeare", "The answer is: William Shakespeare.", True),
        ("guilty", "Not guilty.", False),
        ("North Korea", "South Korea", False),
        ("Paris", "The answer is paris.", True),
        ("The answer is B.", "The answer is Rome.", True),
        ('{"a": 1, "b": [2]}', '```json\n{"b":[2.0],"a":1}\n```', True),
        ('{"name": "Al", "age": 34}', '{"name": "Bo", "age": 34}', False),
        ('{"a": true}', '{"a": 1}', False),
    ],
)
def test_with_no_task_replies_vote_on_what_they_give(first, second, same):
    task = Auto().given("Which one?\nA. Oslo\nB. Rome")
    answers = task.extract(first), task.extract(second)
    assert None not in answers
    assert task.same(*answers) == same


def test_with_no_task_a_number_in_prose_is_no_answer():
    assert Auto().extract("I am sorry that you were charged 2 times for the camera.") is None


def test_with_no_task_odd_short_replies_take_no_algebra(monkeypatch):
    monkeypatch.setattr("branchwise.engine.tasks.math.equivalence.same_by_algebra", pytest.fail)
    assert not Auto().same("x7(q", "2k+)z")


def test_feedback_on_json_goes_by_its_value_whatever_the_served_task():
    replies = ['{"name": "Ann", "age": 34}', '{"name": "Bob", "age": 34}']
    assert run_sync(verdicts_from(Math(), "Who?", replies, 0, True, None)) == [True, None]
