import json
import logging

import pytest

from branchwise.engine import InputError
from branchwise.engine.data.columns import Columns
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.problem import Problem

PROBLEM = Problem("0", "Zoë has 2\u2028more?", "12")
CHOICE = Problem("0", "Which?\nA. red\nB. pale blue\nC. green\nAnswer with the letter of the right option.", "B")
COLOURS = ["red", "pale blue", "green"]


@pytest.fixture
def load(tmp_path):
    def call(content, **columns):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "problems").write_text(text, encoding="utf-8")
        return DataConfig(path=str(tmp_path / "problems"), columns=Columns(**columns)).load("all")

    return call


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("branchwise"), "propagate", True)  # the command line turns it off
    return caplog


def answers(load, cells, delimiter=","):
    return [p.answer for p in load("\n".join([f"question{delimiter}answer", *(f'q{delimiter}"{c}"' for c in cells)]))]


@pytest.mark.parametrize(
    "row",
    [
        {"question": PROBLEM.question, "answer": "So 12.\n#### 12"},
        {"question": PROBLEM.question + "\0", "answer": "\x1b[32m12\x1b[0m"},
        {" Problem": PROBLEM.question, "Final Answer": 12.0, "solution": "Count them."},
        {"INPUT": " Zoe\u0308 has 2\u2028more?\n", "target": "\uff11\uff12"},
        {"query": PROBLEM.question, "solution": "#### Step 1\nSo $\\boxed{12}$."},
        {"question": PROBLEM.question, "prompt": "Solve: ...", "answer": "6 + 6\nA: 12", "ground_truth": ["12"]},
        {"question": PROBLEM.question, "solution": "Twice 6. The answer is 12."},
        {
            "prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROBLEM.question}],
            "reward_model": {"ground_truth": "12"},
        },
    ],
)
def test_the_usual_columns_are_found(load, row):
    assert load([row]) == [PROBLEM]


def test_columns_can_be_named_and_then_mark_the_header(load):
    table = "Maths,Year 4\nNo.,Task text,Key\n7,a,2.0"
    assert load(table, question="task text", answer="KEY", id="No.") == [Problem("7", "a", "2")]


def test_a_name_can_be_a_path_into_a_nested_value(load):
    row = {"turns": [{"Text": "a"}], "meta": {"key": 2}}
    assert load([row], question="turns[0].text", answer="meta.key") == [Problem("0", "a", "2")]


def test_latex_that_was_typed_into_json_keeps_its_backslashes(load):
    (problem,) = load(r'{"question": "2 \times 3?", "answer": "\frac{12}{2}"}')
    assert (problem.question, problem.answer) == (r"2 \times 3?", r"\frac{12}{2}")


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["1,200", "1.5", "1.200E+03", "\u22122", "(3,4)"], ["1,200", "1.5", "1200", "-2", "(3,4)"]),
        (";", ["1,5", "1.200", "12\u00a0345,67", "1,200", "(3,4)"], ["1.5", "1200", "12345.67", "1.200", "(3,4)"]),
        (";", ["1.5", "1.200", "1,200"], ["1.5", "1.200", "1,200"]),
        (",", ["1,5", "0,05", "1.200"], ["1.5", "0.05", "1200"]),
        (",", ["1,5", "2.5"], ["1,5", "2.5"]),
        (",", ["1,5", "1,2,3"], ["1,5", "1,2,3"]),
    ],
)
def test_a_column_has_one_decimal_mark(load, delimiter, cells, expected):
    assert answers(load, cells, delimiter) == expected


@pytest.mark.parametrize(
    "content",
    [
        [{"question": "Which?", "choices": COLOURS, "answer": "b"}],
        [{"question": "Which?", "answers": COLOURS, "correct": "B"}],
        [{"question": "Which?", "options": COLOURS, "label": "Pale blue"}],
        [{"question": "Which?", "options": dict(zip("ABC", COLOURS, strict=True)), "answer": "(B) pale blue"}],
        [{"question": "Which?", "choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "2"}],
        [{"question": "Which?", "options": ["A)red", "B)pale blue", "C)green"], "correct": "B"}],
        "Question,A,B,C,D,Answer\nWhich?,red,pale blue,green,,B",
        "question,Option 1,Option 2,Option 3,answer\nWhich?,red,pale blue,green,(b)",
        "question,choices,answer\nWhich?,['red' 'pale blue' 'green'],B",
        "question,choices,answer\nWhich?,red | pale blue | green,B",
        'question,choices,answer\nWhich?,"A) red, B) pale blue, C) green",B',
    ],
    ids=range(11),
)
def test_options_join_the_question_and_the_answer_is_their_letter(load, content):
    assert load(content) == [CHOICE]


@pytest.mark.parametrize(("given", "letters"), [("0 1", "AB"), ("1 3", "AC"), ("5 2", "CB")])
def test_numbers_are_positions_or_options_as_the_whole_file_shows(load, given, letters):
    problems = load("question,choices,answer\n" + "\n".join(f"q,9|2|5,{answer}" for answer in given.split()))
    assert "".join(problem.answer for problem in problems) == letters


def test_a_rare_row_with_no_answer_is_left_out_by_name_and_shifts_no_id(load, warnings):
    problems = load("question,answer\nq,\n" + "q,1\n" * 999)
    assert (len(problems), problems[0].id) == (999, "1")
    assert "line 2 has no answer under answer, and is left out" in warnings.text


def test_a_title_is_not_skipped_silently(load, warnings):
    load("Week 3,\nquestion,answer\nq,1")
    assert "header is on line 2" in warnings.text
    assert "Week 3" in warnings.text


@pytest.mark.parametrize(
    ("content", "setting", "readings"),
    [
        ('question,answer\nq,"1,5"', "decimal_mark", {"comma": "1.5", "point": "1,5"}),
        ("question;answer\nq;1,5\nq;2.5", "decimal_mark", {"comma": "1.5", "point": "1,5"}),
        ("question;answer\nq;1.200", "decimal_mark", {"comma": "1200", "point": "1.200"}),
        ('{"question": "q", "choices": ["x", "y", "z"], "answer": 1}', "options_by", {"from_0": "B", "from_1": "A"}),
        ("question,choices,answer\nq,9|2|0,0", "options_by", {"from_0": "A", "text": "C"}),
        ('question,answer\nq,"[2, 5]"', "answer_lists", {"any": "2", "whole": "[2, 5]"}),
    ],
)
def test_what_a_column_leaves_open_is_refused_with_the_setting_that_settles_it(tmp_path, content, setting, readings):
    (path := tmp_path / "problems").write_text(content)
    for value, answer in readings.items():
        with pytest.raises(InputError, match=f"problems, line .*data.{setting}={value}"):
            DataConfig(str(path)).load("all")
        assert DataConfig(str(path), **{setting: value}).load("all")[0].answer == answer


FAULTS = [
    ([{"question": "a", "answer": 1}, {"question": "a"}], "line 2 has no answer column.*data.columns.answer"),
    ([{"question": "a", "answer": None}], "line 1 has no answer under answer"),
    ([{"question": "a", "answer": "So\n####"}], "line 1 has no answer"),
    ([{"question": "a", "answer": [[1, 2], [3]]}], "line 1: answer must be text or a number"),
    ([{"question": "q", "solution": "Add them all up. " * 9}], "line 1: solution is a long text with no final answer"),
    ("a,1\nb,2\nquestion,answer\nr,3", "line 3 is the header, and the lines above it look like rows"),
    ("Refund please,billing\nI was charged twice for it,billing", "no question column.*add a header line"),
    ("Capital of France,Paris\nCapital of Spain,Madrid", "no question column.*add a header line"),
    ("question,result,topic\nWhat is 2 + 2?,4,sums", "no answer column"),
    ("Task,Key,Topic\nWhat is 2 + 2?,4,sums", "no answer column"),
    ("text,category,priority\nRefund please,billing,low", "each of category, priority could be the answer"),
    ([{"question": "a", "problem": "b", "answer": 1}], "both question and problem could be the question"),
    ([{"question": "a", "answer": 1, "target": 2}], "both answer and target.*data.columns.answer"),
    ([{"problem": "a", "steps": ["b"], "label": 0}], "has no answer column"),
    ([{"question": "a", "choices": ["x", "y"], "answer": "C"}], "line 1: .*does not name one of the options"),
    ([{"question": "a", "choices": ["x", ""], "answer": "A"}], "line 1: choices must hold 2 to 26 options"),
    ("question,choices,answer\na,x|y|z,1", "line 2: .*ambiguous.*from 0 and as positions from 1"),
    ("id,question,answer\n1,a,1\n2,a,1\n1.0,b,2", "line 4: the id '1' is used twice, first at line 2"),
    ("id,question,answer\n,a,1", "line 2 has nothing under id"),
    ("What is 2 + 2?,4\nAnd 3?,3", "no question column.*add a header line"),
    ("question,answer\n,1", "line 2 has nothing under question"),
    ("question,answer\na,1\nTotal,1", "line 3 is a line of totals"),
    ("question,answer\na,n/a\nb,NaN", "line 2 has no answer under answer, nor have 1 more"),
    ("question,answer\na,#DIV/0!", "line 2: .*a spreadsheet's error"),
    ("question,answer\na,2-Jan", "line 2: .*took for a date"),
    ("question,answer\na,(2)", "line 2: .*may be a negative number"),
    ("question;answer\na;1.200", "line 2: .*1.200 could be 1200 or a decimal"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_bad_row_is_refused_with_the_file_the_line_and_the_cause(load, content, message):
    with pytest.raises(InputError, match=f"problems, .*{message}"):
        load(content)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("cell", ["A. x" + " " * 10**5 + "y", "['" + "\\'" * 10**5], ids=["spaces", "quotes"])
def test_a_long_cell_of_broken_options_is_refused_quickly(load, cell):
    with pytest.raises(InputError, match="2 to 26 options"):
        load([{"question": "q", "choices": cell, "answer": "A"}])


def test_a_file_of_too_many_rows_is_refused(load, monkeypatch):
    monkeypatch.setattr("branchwise.engine.data.columns.problems.MAX_PROBLEMS", 2)
    with pytest.raises(InputError, match="line 4: a file can hold at most 2 rows"):
        answers(load, "123")
