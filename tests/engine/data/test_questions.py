"""The whole question, and gold answers by task."""

import datetime
import json
from contextlib import nullcontext
from unittest.mock import Mock

import openpyxl
import pytest

from branchwise.engine import Choice, InputError, Text
from branchwise.engine.data.columns import Columns
from branchwise.engine.data.dataset import DataConfig, digest


def load(folder, rows, task=None, **settings):
    (folder / "rows").write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    return DataConfig(str(folder / "rows"), **settings).load("all", task=task)


def test_published_layouts_keep_the_whole_question(public_data):
    folder = public_data.parent / "cases/files"
    if not folder.exists():
        pytest.skip("there is no cases folder beside BRANCHWISE_TEST_DATA")
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        for problem, expected in zip(DataConfig(str(folder / name)).load("all"), case["problems"], strict=True):
            assert [part for part in expected["question_contains"] if part not in problem.question] == [], name
            if right := expected.get("answer_is_letter_of"):
                assert f"\n{problem.answer}. {right}\n" in problem.question, name
            else:
                assert problem.answer == expected["answer"], name


def test_context_joins_the_question_unless_the_question_is_named_and_the_digest_tells(tmp_path):
    row = {"question": "How many?", "table": [["a", 1], ["b", 2]], "context": "Ann has 3.", "answer": 3}
    whole, alone = (load(tmp_path, [row], columns=Columns(name)) for name in (None, "question"))
    assert (whole[0].question, alone[0].question) == ("Ann has 3.\n\na | 1\nb | 2\n\nHow many?", "How many?")
    assert digest(whole) != digest(alone)
    assert (
        load(tmp_path, [{"body": "Ann has 3.", "question": "Ann has 3. So?", "answer": 3}])[0].question.count("Ann")
        == 1
    )


def test_a_list_or_a_template_builds_the_question_and_cells_stay_text(tmp_path):
    rows = 'Story Line,Ask,answer\n"{Ask} ${x} \\1",Why?,1\n'
    assert load(tmp_path, rows, columns=Columns(("Ask", "story line")))[0].question == "Why?\n\n{Ask} ${x} \\1"
    assert load(tmp_path, rows, template=r"{Story Line}\n{{{ask}}}")[0].question == "{Ask} ${x} \\1\n{Why?}"
    with pytest.raises(InputError, match=r"line 2 has no column 'Tale', which data\.template names"):
        load(tmp_path, rows, template="{Tale}")


def test_unused_columns_are_named_once(tmp_path, monkeypatch):
    monkeypatch.setattr("branchwise.engine.data.notices.log", log := Mock())
    rows = [{"question": "a", "answer": 1, "blank": None}, {"question": "b", "answer": 1, "Hint": "x"}]
    assert load(tmp_path, rows) == load(tmp_path, rows)
    assert ["not used: 'Hint'." in call.args[1] for call in log.warning.call_args_list] == [True]


def test_an_unused_column_of_long_text_is_refused_until_the_question_is_named(tmp_path):
    scenario = "A: I have three pears.\nB: Here are four more for you."
    row = {"Scenario": scenario, "question": "How many?", "answer": 7}
    with pytest.raises(
        InputError, match=r"'Scenario' holds long text.*question=\[scenario,question\].*question=question"
    ):
        load(tmp_path, [row])
    assert load(tmp_path, [row], columns=Columns(("scenario", "question")))[0].question == f"{scenario}\n\nHow many?"
    assert load(tmp_path, [row], columns=Columns("question"))[0].question == "How many?"
    harmless = {
        "rationale": scenario,
        "extra": {"copy": f"Solve this, and show all of your work. {scenario}"},
        "by": "Bo",
    }
    assert load(tmp_path, [{"question": scenario, "answer": 7, **harmless}])[0].question == scenario


def test_the_one_sheet_with_problems_is_read_and_several_are_refused(tmp_path):
    (book := openpyxl.Workbook()).active.append(["Read me", "first"])
    for title, error in {"Easy": None, "Hard": r"several sheets.*'Easy', 'Hard' with data\.sheet"}.items():
        book.create_sheet(title).append(["question", "answer"])
        book[title].append([title, 1])
        book.save(path := tmp_path / "book.xlsx")
        with pytest.raises(InputError, match=error) if error else nullcontext():
            assert DataConfig(str(path)).load("all")[0].question == "Easy"
    assert DataConfig(str(path), sheet="hard").load("all")[0].question == "Hard"


def test_right_and_wrong_columns_are_shuffled_by_the_seed(tmp_path):
    rows = [{"question": f"{n}?", "correct_answer": "yes", "distractor1": "no", "distractor2": "eh"} for n in range(30)]
    first, again, other = (load(tmp_path, rows, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert {problem.answer for problem in first} == set("ABC")
    assert all(f"\n{problem.answer}. yes\n" in problem.question for problem in first)


def test_a_null_column_does_not_hide_a_filled_one(tmp_path):
    (problem,) = load(tmp_path, [{"question": None, "prompt": "Why?", "answer": None, "expected": 4}])
    assert (problem.question, problem.answer) == ("Why?", "4")


def test_only_math_and_choice_reinterpret_a_gold_answer(tmp_path):
    golds = ["The answer is 5. #### 6", {"a": [1, None]}, "n/a", 2.0]
    problems = load(tmp_path, [{"question": "?", "answer": gold} for gold in golds], Text())
    assert [problem.answer for problem in problems] == [golds[0], '{"a": [1, null]}', "n/a", "2.0"]
    with pytest.raises(InputError, match="line 1: task=choice needs options"):
        load(tmp_path, [{"question": "?", "answer": "Paris"}], Choice())


def test_a_table_with_no_header_is_read_by_a_setting_that_the_refusal_names(tmp_path):
    rows = "Largest, by mass?;Mars;Jupiter;Venus;B\nRed?;Mars;Jupiter;Venus;A\n"
    with pytest.raises(InputError, match=r"data\.header"):
        load(tmp_path, rows)
    problems = load(tmp_path, rows, header=("question", "A", "B", "C", "answer"))
    assert [(problem.question[:7], problem.answer) for problem in problems] == [("Largest", "B"), ("Red?\nA.", "A")]


def test_a_workbook_reads_as_its_csv_would(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    for row in (["Quiz"], [], ["Question", "Answer"], ['Two\nlines; "x"', 0.1 + 0.2], ["Big?", 1200]):
        sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    problems = DataConfig(str(path)).load("all")
    assert [(problem.question, problem.answer) for problem in problems] == [
        ('Two\nlines; "x"', "0.3"),
        ("Big?", "1200"),
    ]
    sheet.append(["Half?", datetime.datetime(2026, 1, 2)])
    sheet["B6"].number_format = "d-mmm"
    book.save(path)
    with pytest.raises(InputError, match=r"line 6: .*took for a date"):
        DataConfig(str(path)).load("all")
