"""Clients' text stays in files that only their owner can read, through every later version of a verifier."""

import json
import shutil
from itertools import groupby

import pytest

from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.flows.process.home import home
from branchwise.flows.tracking.registry import resolve
from support.labels import feedback_row, learnable, write_record, write_rows

pytestmark = pytest.mark.process

SECRET = "confidential"
PRM = ["verifier=prm", "train.learning_rate=2e-3", "train.pack_tokens=64", "train.batch_packs=2"]


@pytest.fixture
def record(tmp_path):
    problems = groupby(learnable(40), key=lambda row: row.question)
    lines = [
        feedback_row(question, f"{SECRET} {question}", [(row.steps, row.correct) for row in rows])
        for question, rows in problems
    ]
    return write_record(tmp_path / "record", [*lines, feedback_row("blank", " ", [(["So 1"], True)])])


def holders(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path for path in files if SECRET.encode() in path.read_bytes()}


def test_no_version_and_no_upload_holds_a_clients_text_and_the_gate_is_handed_on(run, record, tmp_path, capsys):
    first = run("train-prm", "first", "task=math", f"labels.path={record}", *PRM)
    assert first["promoted"]
    assert run("quantize", "fp8", "gate.min_spearman=0.9")["promoted"]
    other = f"labels.path={write_rows(tmp_path / 'other.jsonl', learnable(start=100))}"
    second = run("train-prm", "second", "task=math", other, *PRM, f"train.init={first['uri']}", "train.max_steps=1")
    assert second["metrics"]["champion"]["auroc_within"] == first["metrics"]["gate"]["auroc_within"]
    assert (tmp_path / "second/gate.jsonl").read_text() == (tmp_path / "first/gate.jsonl").read_text()
    found = holders(tmp_path, home())
    assert {path.parent.name for path in found} == {"record", "first", "second", "gates"}
    assert not any(path.stat().st_mode & 0o077 for path in found)
    assert SECRET not in "".join(capsys.readouterr())

    cards = [json.loads((tmp_path / name / "model/branchwise.json").read_text()) for name in ("first", "fp8")]
    assert [(card["task"]["_target_"], card["prompt"]["max_tokens"], card["threshold"]) for card in cards] == [
        ("branchwise.engine.Math", 24, first["threshold"])
    ] * 2


def test_a_gate_that_an_earlier_release_uploaded_goes_no_further_and_a_missing_one_is_replaced(run, record, tmp_path):
    first = run("train-prm", "first", "task=math", f"labels.path={record}")
    rows = [row.to_row() for row in read_labels(tmp_path / "first/gate.jsonl")]
    unmarked = [{key: value for key, value in row.items() if key != "private"} for row in rows]
    uploaded = write_rows(resolve(first["uri"]).folder() / "gate.jsonl", unmarked)
    shutil.rmtree(home() / "gates")

    other = f"labels.path={write_rows(tmp_path / 'other.jsonl', learnable(start=100))}"
    assert run("train-prm", "second", "task=math", other)["metrics"]["gate"]["problems"] == 10
    assert {path for path in holders(tmp_path, home()) if path.stat().st_mode & 0o077} == {uploaded}

    uploaded.unlink()
    shutil.rmtree(home() / "gates")  # as on another machine
    new = f"labels.path={write_rows(tmp_path / 'new.jsonl', learnable(start=200))}"
    metrics = run("train-prm", "third", "task=math", new)["metrics"]
    assert metrics["gate"]["problems"] == metrics["champion"]["problems"] == 15
