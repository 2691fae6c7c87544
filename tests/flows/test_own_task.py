"""The guide in docs/tasks.md, on a real model, and the user's own parts from the command line."""

import csv
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from branchwise.flows.cli import main
from support.models import SMOL

pytestmark = pytest.mark.process

GUIDE = (Path(__file__).parents[2] / "docs/tasks.md").read_text().partition("## Your own task")[2]
SCHEMA = "CREATE TABLE pets (name TEXT, age INT);\nINSERT INTO pets VALUES ('Rex', 3), ('Tom', 7);"
QUERIES = {
    "List all the names of pets.": "SELECT name FROM pets",
    "How many pets are there?": "SELECT COUNT(*) FROM pets",
}
PARTS = """
import signal
from branchwise.engine import Verifier

def grader(problem, response):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # as math-verify does, which only a main thread may
    print("noise")
    return problem.row["lucky"] == "yes"

class Broken(Verifier):
    def __init__(self, word):
        self.word = word

    async def score(self, node):
        raise KeyError(self.word)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("sql", "parts"):
        sys.modules.pop(name, None)


@pytest.mark.model
def test_the_guide_goes_from_a_csv_to_a_comparison(capsys):
    code, script = (re.search(f"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1] for language in ("python", "sh"))
    assert len(code.splitlines()) < 40
    Path("sql.py").write_text(code)
    with Path("queries.csv").open("w") as file:
        csv.writer(file).writerows([["question", "schema", "answer"], *([q, SCHEMA, a] for q, a in QUERIES.items())])
    shared = re.search(r"SQL=\((.*)\)", script)[1] + f" model.name={SMOL} budget=150"
    for command in re.findall(r"^branchwise (.*)", script, re.MULTILINE):
        main(shlex.split(command.replace('"${SQL[@]}"', shared)))
    assert "adaptive + Runs" in capsys.readouterr().out
    rows = [json.loads(line) for line in Path("guided/predictions.jsonl").read_text().splitlines()]
    assert any(row["correct"] and row["score"] == 1 and "select" in row["predicted"].lower() for row in rows)


def test_a_blocking_grader_has_a_main_thread_and_the_whole_row(capsys):
    Path("parts.py").write_text(PARTS)
    Path("rows.csv").write_text("response,lucky\na,yes\nb,no\n")
    main(["grade", "rows.csv", "task=text", "grader._target_=parts.grader"])
    assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == [True, False]


def test_a_verifier_that_raises_is_one_message_with_the_problem(tiny):
    Path("parts.py").write_text(PARTS)
    Path("rows.csv").write_text("id,question,answer\nq7,Why?,1\n")
    overrides = "data.path=rows.csv", f"model.name={tiny}", "prompt=chat", "prompt.max_tokens=9"
    with pytest.raises(SystemExit, match=r"The verifier failed on problem q7: .*gone"):
        main(
            ["evaluate", *overrides, "verifier._target_=parts.Broken", "+verifier.word=gone", "verifier.times=[judge]"]
        )


def test_the_gateway_runs_no_tests(tiny):
    with pytest.raises(SystemExit, match="runs no test that a request brings"):
        main(["deploy", f"model.name={tiny}", "verifier=tests", "serve.port=18431"])
