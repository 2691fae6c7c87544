"""A gateway's record, as its first format was written. The folder is never recorded again."""

import asyncio
import json
import shutil
from pathlib import Path

from branchwise.engine.serving.recorder import Recorder
from branchwise.engine.verifiers.labels.reading import read_labels

RECORD = Path(__file__).with_name("traffic-1")


def test_its_feedback_gives_labels_and_its_searches_can_still_get_feedback(tmp_path):
    assert {(row.steps, row.correct) for row in read_labels(RECORD)} == {(("1",), True), (("2",), False)}
    stored = json.loads(next(RECORD.glob("searches-*")).read_text())
    recorder = Recorder(shutil.copytree(RECORD, tmp_path / "record"), megabytes=1)
    assert asyncio.run(recorder.find(stored["id"], 0)) == stored
