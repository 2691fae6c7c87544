import gzip
import json

import pandas
import pytest

from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.flows.cli import main
from support.labels import learnable, write_rows


@pytest.fixture
def call(tmp_path, capsys):
    """Runs a command on a file with this content, and returns the printed rows and standard error."""

    def run(command, content, *overrides):
        path = tmp_path / "file"
        write_rows(path, content) if isinstance(content, list) else path.write_bytes(content)
        main([command, str(path), *overrides])
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()], err

    return run


def test_inspect_prints_problems_and_says_how_it_read_them(call):
    table = "Text;Key;Level\nTwo?;2,5;hard\nOne?;1;\n".encode("utf-16")
    rows, err = call("inspect", gzip.compress(table), "data.columns.question=text", "data.columns.answer=Key")
    assert rows == [
        {"id": "0", "question": "Two?", "answer": "2.5", "difficulty": "hard"},
        {"id": "1", "question": "One?", "answer": "1"},
    ]
    assert "Format: CSV, gzipped, utf-16, delimiter ';'\nColumns: 'Text', 'Key', 'Level'\n" in err
    assert "question from text, answer from key, difficulty from level" in err


def test_inspect_tells_labels_from_problems_that_have_a_label_column(call):
    rows, err = call("inspect", [{"problem": "Two?", "steps": ["3"], "label": 0}])
    assert (rows[0]["labels"], "ProcessBench" in err) == ([False], True)
    for name in ("question", "input"):
        assert call("inspect", [{name: "Two?", "answer": 2, "label": "easy"}])[0][0]["answer"] == "2"


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_json"])
def test_labels_come_in_the_same_containers_as_problems(tmp_path, writer):
    labels = list(read_labels(write_rows(tmp_path / "plain", learnable(2))))
    getattr(pandas.read_json(tmp_path / "plain", lines=True), writer)(tmp_path / "saved")
    assert list(read_labels(tmp_path / "saved")) == labels


def test_grade_prints_each_row_again_with_its_verdict(call):
    rows = [{"ID": 5, "answer": "So 2.\n#### 2", "response": "It is 2."}, {"answer": 2, "response": None}]
    printed, err = call("grade", [rows[0] | {"Correct": False}, rows[1]])
    assert printed == [rows[0] | {"correct": True}, rows[1] | {"correct": False}]
    assert "Correct: 1 of 2" in err


def test_grade_reads_named_columns_and_decimal_commas(call):
    table = b"Key;Said\n1,5;It is 1.5\n2,5;2,5\n5;2,5\n1.200;1200"
    rows, _ = call("grade", table, "data.columns.answer=key", "data.columns.response=said")
    assert [row["correct"] for row in rows] == [True, True, False, True]


def test_grade_takes_an_option_by_its_letter_or_its_text(call):
    responses = ["The answer is B.", "The answer is 12.", "The answer is 7.", "The answer is A."]
    rows, _ = call("grade", [{"choices": [7, 12], "answer": "B", "response": text} for text in responses])
    assert [row["correct"] for row in rows] == [True, True, False, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["grade", b"answer,response\n1,1\n,2"], "line 3 has no answer"),
        (["grade", b"answer,said\n1,1"], "line 2 has no response column.*data.columns.response=NAME"),
        (["inspect", b"question,answer\na,1", "data.limit=1"], "not one of data.columns.question=NAME"),
    ],
)
def test_a_fault_ends_the_command_before_any_row_is_printed(call, capsys, arguments, message):
    with pytest.raises(SystemExit, match=message):
        call(*arguments)
    assert capsys.readouterr().out == ""


def test_inspect_shows_letters_as_they_are_and_escapes_what_is_invisible(tmp_path, capsys):
    question = "Zoë: 梨子\x9b\u202e\u2028\x7f?"
    write_rows(tmp_path / "file", [{"question": question, "answer": 1}])
    main(["inspect", str(tmp_path / "file")])
    out = capsys.readouterr().out
    assert question[:7] + r"\u009b\u202e\u2028\u007f?" in out
    assert json.loads(out)["question"] == question
