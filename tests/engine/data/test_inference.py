"""The task, the labels and the columns that a file shows by itself."""

import csv
import json
from unittest.mock import Mock

import pytest

from branchwise.engine import InputError
from branchwise.engine.data import dataset
from branchwise.engine.data.columns import regrade
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.data.readers import make_row
from branchwise.engine.tasks.label import Label

SUM = "Ann has 3 pears and buys {} more. How many has she?"
FACT = "Who or what is the subject of card {}?"
REVIEW = "I bought it in week {}, and it still works."
TEAMS = ["billing", "Billing ", "shipping", "log_in", "Log in", "billing", "returns", "shipping", "log_in", "billing"]


@pytest.fixture
def table(tmp_path):
    def write(header, rows, name="rows.csv", **settings):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return DataConfig(str(tmp_path / name), **settings)

    return write


def asked(question, answers):
    return [(question.format(number), answer) for number, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("column", "question", "answers", "task"),
    [
        ("answer", SUM, "4 5 6 7 8 9", "math"),
        ("answer", SUM, "1 2 1 2 3 3 1 2", "math"),
        ("label", SUM, "1 2 1 2 3 3 1 2", "math"),
        ("answer", SUM, "1200 1999 2000 1500", "math"),
        ("answer", SUM, r"\frac{1}{2} x^2 (3,4) 5% $12 3cm Evelyn", "math"),
        ("answer", SUM, "7 Ann 12 Bo", "math"),
        ("answer", SUM, "7 n/a #DIV/0! 2-Jan", "math"),
        ("answer", "How many legs has animal {}?", "2 4 4 6 2 8 4 2", "math"),
        ("answer", FACT, "Paris 1969 Mars 8 Tolstoy 1066 Nile 206 Au Paris", "text"),
        ("answer", FACT, "1969 1066 1492 1789", "text"),
        ("answer", FACT, "1969-07-20 1989-11-09 04/07/1776", "text"),
        ("answer", FACT, "Paris", "text"),
        ("answer", SUM, "yes No", "label"),
        ("answer", REVIEW, "0 1 1 0", "label"),
        ("answer", REVIEW, "1 5 3 5 4 2 1 5 4 3", "label"),
        ("category", REVIEW, "404 500 404 404", "label"),
        ("stars", REVIEW, "1 5 3", "label"),
        ("answer", REVIEW, "good bad good good", "label"),
        ("category", REVIEW, "billing shipping returns", "label"),
        ("label", REVIEW, "A B A C", "label"),
        ("label", "Which is {}? (A) red (B) blue", "A B A A", "choice"),
        ("answer", "Which is {}?\nA. red\nB. blue", "(B) (A)", "choice"),
    ],
)
def test_the_gold_answers_show_the_task(table, column, question, answers, task):
    assert table(f"question,{column}", asked(question, answers.split())).infer_task().name == task


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"question": "q", "choices": ["x", "y"], "label": 0}, "choice"),
        ({"text": "Write f.", "test_list": ["assert f() == 1", "assert f()"]}, "code"),
        ({"question": "q", "answer": "She has three and gets four.\n#### 7"}, "math"),
        ({"question": "Which? (A) red (B) blue", "answer": "(B) blue"}, "choice"),
        ({"question": "q", "answer": {"age": 34}}, "text"),
    ],
)
def test_the_layout_shows_the_task(row, task):
    assert DataConfig().infer_task([make_row("row", row)]).name == task


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("gsm8k/test.jsonl", "math"),
        ("math500/test.jsonl", "math"),
        ("mawps/test.jsonl", "math"),
        ("mbpp/mbpp.jsonl", "code"),
    ],
)
def test_published_sets_show_their_task(public_data, name, task):
    assert DataConfig(str(public_data / name)).infer_task().name == task


def test_the_built_in_problems_are_math():
    assert DataConfig().infer_task().name == "math"


@pytest.mark.parametrize(
    "header", ["text,label", "ticket,category", "Message,Intent", "Anfrage,Abteilung", "Ticket Text,Assigned Team"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_tickets_are_read_with_no_settings(table, header, order):
    data = table(",".join(header.split(",")[::order]), [row[::order] for row in asked(REVIEW, TEAMS)])
    name, _, labels = data.infer_task()
    assert (name, labels) == ("label", ("billing", "log_in", "returns", "shipping"))
    problems = data.load("all", task=Label(labels))
    assert problems[1].question == REVIEW.format(1)
    assert [problem.answer for problem in problems[:5]] == ["billing", "billing", "shipping", "log_in", "log_in"]


def test_a_ticket_keeps_its_subject(table):
    data = table("ticket_id,created,subject,body,category", [(7, "2026-01-02", "Twice", "I paid twice.", "billing")])
    assert data.load("all", task=Label(("billing", "other")))[0].question == "Twice\n\nI paid twice."


def test_a_number_is_not_the_text_and_one_of_two_texts_is_not_the_question(table):
    task, rows = Label(("yes", "no")), [("T-17", "I paid twice for it.", "yes")]
    assert table("ticket,summary,label", rows).load("all", task=task)[0].question == "I paid twice for it."
    with pytest.raises(InputError, match=r"no question column.*data\.columns\.question"):
        table("claim,evidence,label", [("It is red.", REVIEW, "yes")]).load("all", task=task)


def test_labels_come_from_both_whole_files_whatever_the_split_and_limit(table):
    train = table("text,label", asked(REVIEW, ["fraud", "billing"]), "train.csv")
    data = table("text,label", asked(REVIEW, TEAMS), train_path=train.path, limit=1, split="test")
    assert data.labels() == data.infer_task().labels == ("billing", "fraud", "log_in", "returns", "shipping")
    assert table("question,answer", asked(SUM, [10, 9, 100])).labels() == ("9", "10", "100")


def test_a_gold_answer_outside_the_labels_is_refused_by_its_row(table):
    with pytest.raises(InputError, match=r"line 4: the answer 'shipping' is not one of task\.labels"):
        table("text,label", asked(REVIEW, TEAMS)).load("all", task=Label(("billing", "returns")))


def test_a_file_is_read_once_until_it_changes(table, monkeypatch):
    monkeypatch.setattr(dataset, "read_rows", reads := Mock(wraps=dataset.read_rows))
    data = table("question,answer", asked(SUM, [4, 5]))
    assert (data.infer_task().name, data.infer_task().name, reads.call_count) == ("math", "math", 1)
    assert table("question,answer", asked(FACT, ["Paris", "Mars"])).infer_task().name == "text"


def test_long_prose_needs_a_grader_which_needs_no_answer(table):
    data = table("question,answer", asked(FACT, ["It is a long story. " * 9]))
    with pytest.raises(InputError, match=r"line 2: answer is a long text.*task=text"):
        data.infer_task()
    assert data.infer_task(own_grader=True).name == "text"
    assert table("question,topic", asked(FACT, TEAMS)).infer_task(own_grader=True).name == "text"


@pytest.mark.parametrize(("answers", "task"), [("1 2 1 2 1200", "math"), ("A B D", "choice"), ("Oslo Mars", "text")])
def test_responses_with_no_question_show_their_task(answers, task):
    rows = [make_row("row", {"answer": answer, "response": "?"}) for answer in answers.split()]
    assert DataConfig().infer_task(rows, response="").name == task


def test_a_label_beside_a_response_is_its_gold_answer_unless_it_is_a_verdict(tmp_path):
    data, lines = DataConfig(), ['{"label": "spam", "prediction": "Spam."}', '{"label": "ham", "prediction": "spam"}']
    rows = [make_row("row", json.loads(line)) for line in lines]
    schema = data.schema(Label(data.infer_task(rows, response="").labels))
    assert [verdict for _, verdict in regrade(rows, schema)] == [True, False]
    with pytest.raises(InputError, match="has no answer column"):
        regrade([make_row("row", {"question": "2 + 2?", "response": "It is 4.", "label": True})])
