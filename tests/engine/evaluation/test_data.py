import json
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest

from branchwise.engine import InputError
from branchwise.engine.evaluation.builtin import builtin_problems
from branchwise.engine.evaluation.data import DataConfig, HubData
from branchwise.engine.evaluation.reading import Columns
from branchwise.engine.problem import Problem, family
from support.labels import write_rows

ROWS = [{"question": "Zoë has 2\u2028more?", "answer": "So 1,200.\n#### 1,200"}, {"question": "Half?", "answer": "0.5"}]
PROBLEMS = [Problem("0", "Zoë has 2\u2028more?", "1,200"), Problem("1", "Half?", "0.5")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(tmp_path, content, **options):
    (tmp_path / "problems").write_bytes(content if isinstance(content, bytes) else content.encode())
    return DataConfig(path=str(tmp_path / "problems"), **options).load("all")


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        "\r\n" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ROWS, indent=2),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        LINES.replace('"question"', '" Problem"').replace('"answer"', '"TARGET"').replace('"0.5"', "0.5"),
    ],
    ids=["jsonl", "bom", "utf-16", "crlf", "list", "pretty", "other-names"],
)
def test_a_file_gives_the_same_problems_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == PROBLEMS


def test_parquet_is_known_by_its_content(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "table")
    assert load(tmp_path, (tmp_path / "table").read_bytes()) == PROBLEMS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (LINES + '{"question": "a", "ans', "line 3.*not JSON"),
        (LINES + '{"question": "a"}', "line 3 has no answer column.*data.columns.answer"),
        (LINES + '{"question": "a", "answer": null}', "line 3: answer must be text or a number"),
        ('{"id": 1, "question": "a", "answer": 1}\n' * 2, "line 2: the id '1' is used twice"),
        (json.dumps(ROWS)[:-1], "cut short"),
        ("[" * 100_000, "nested too deeply"),
        ('{"question": "Zoë"}'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_columns_can_be_named(tmp_path):
    assert load(tmp_path, '{"Q": "a", "A": 2.0}', columns=Columns("q", "A")) == [Problem("0", "a", "2")]


def test_a_hub_data_set_trains_on_nothing_like_its_test_problems(tmp_path):
    write_rows(tmp_path / "test.jsonl", ROWS)
    write_rows(tmp_path / "train.jsonl", [{"question": q, "answer": "1"} for q in ("Max has 9 more?", "twice it?")])
    data = DataConfig(hub=HubData(str(tmp_path), train="train"))
    assert data.load("test") == PROBLEMS
    assert [problem.question for problem in data.load("train")] == ["twice it?"]


def test_a_family_ignores_names_and_numbers_only():
    first = family("Joan found 70 shells. She gave Sam 27. How many has she left?")
    assert first == family("Then Tom found twelve shells . He gave Mary 3.5 . How many has he left ?")
    assert first != family("Joan found 70 shells. She sold Sam 27. How many has she left?")


def assert_disjoint(data):
    train, test = ({family(problem.question) for problem in data.load(side)} for side in ("train", "test"))
    assert train
    assert test
    assert not train & test


def test_builtin_problems_are_seeded_varied_and_split_by_family():
    first, again, other = (list(islice(builtin_problems(seed), 200)) for seed in (0, 0, 1))
    assert first == again != other
    assert len({family(problem.question) for problem in first}) > 150
    assert len(DataConfig().load("test")) >= 40
    assert_disjoint(DataConfig(limit=500))


def test_public_files_load_as_they_are(public_data):
    mawps = DataConfig(path=str(public_data / "mawps/test.jsonl"))
    assert len(mawps.load("train")) + len(mawps.load("test")) == 2065
    assert_disjoint(mawps)
    assert len(DataConfig(path=str(public_data / "gsm8k/train.jsonl")).load("all")) == 7473
