import csv
import re
from dataclasses import astuple
from itertools import islice

import pytest

from branchwise.engine.data.builtin import builtin_problems
from branchwise.engine.data.dataset import DataConfig, HubData, digest
from branchwise.engine.problem import Problem, family
from support.labels import write_rows

ROWS = [{"question": "Zoë has 2\u2028more?", "answer": "So 1,200.\n#### 1,200"}, {"question": "Half?", "answer": "0.5"}]
PROBLEMS = [Problem("0", "Zoë has 2\u2028more?", "1,200"), Problem("1", "Half?", "0.5")]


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


@pytest.mark.parametrize(
    ("words", "solve"),
    [
        (r"more than \d times as many", lambda gap, times, have, given: gap + times * have + given - (have - given)),
        (r"fewer than \d times as many", lambda gap, times, have, given: times * have - gap + given - (have - given)),
        ("takes a fifth", lambda packs, each, kept, price: (0.8 * packs * each - kept) * price),
    ],
)
def test_hard_builtin_problems_have_the_answers_that_their_words_give(words, solve):
    found = [each for each in islice(builtin_problems(0, hard_share=1), 400) if re.search(words, each.question)]
    assert found
    for problem in found:
        assert int(problem.answer) == pytest.approx(solve(*map(int, re.findall(r"\d+", problem.question))))


def test_difficulty_changes_neither_the_digest_nor_the_split(tmp_path):
    rows = [{"question": problem.question, "answer": problem.answer} for problem in islice(builtin_problems(0), 40)]
    levelled = [row | {"Level": number % 3} for number, row in enumerate(rows)]
    without, known = (
        DataConfig(path=str(write_rows(tmp_path / name, part))).load("test")
        for name, part in (("a", rows), ("b", levelled))
    )
    assert {problem.difficulty for problem in without} == {None}
    assert {problem.difficulty for problem in known} == {"0", "1", "2"}
    assert digest(without) == digest(known)


def test_a_gzipped_file_has_the_name_of_the_plain_one():
    assert DataConfig(path="sums/test.jsonl.gz").name == "sums/test"


def test_mawps_is_split_by_family(public_data):
    mawps = DataConfig(path=str(public_data / "mawps/test.jsonl"))
    assert len(mawps.load("train")) + len(mawps.load("test")) == 2065
    assert_disjoint(mawps)


@pytest.mark.parametrize(
    ("name", "count", "stored_digest"),
    [
        ("gsm8k/train.jsonl", 7473, "bfc371cc84419f33"),
        ("gsm8k/test.jsonl", 1319, "770a445a983524fc"),
        ("mawps/test.jsonl", 2065, "4e04b7497ef0173a"),
        ("math500/test.jsonl", 500, "cb9f443da79926ea"),
    ],
)
def test_public_files_keep_the_digests_that_stored_runs_have(public_data, tmp_path, name, count, stored_digest):
    problems = DataConfig(path=str(public_data / name)).load("all")
    assert (len(problems), digest(problems)) == (count, stored_digest)
    with (tmp_path / "table").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("ID", "Problem", "Answer", "Level"), *map(astuple, problems)])
    assert DataConfig(path=str(tmp_path / "table")).load("all") == problems


def test_the_verl_layout_loads_as_it_is(public_data):
    problems = DataConfig(path=str(public_data / "math_train/train.parquet")).load("all")
    assert {str(number) for number in range(7500)} - {p.id for p in problems} == {"5341", "5343", "6627", "7301"}
    assert (problems[0].question[:8], problems[0].answer, problems[0].difficulty) == ("Let \\[f(", "0", "Level 5")
