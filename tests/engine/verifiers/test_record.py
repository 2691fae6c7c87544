"""Whatever feedback a gateway has accepted, its record gives labels that agree with each other."""

import json
import stat

import pytest

from branchwise.engine.verifiers.labels.labelled import Labelled, write_labels
from branchwise.engine.verifiers.labels.reading import MAX_STEPS, read_labels
from support.labels import feedback_row, write_record, write_rows


def said(reply, index, *verdicts, **options):
    solutions = [([f"So {number}"], verdict) for number, verdict in enumerate(verdicts)]
    return feedback_row(reply, "Why?", solutions, index, **options)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([said("a", 0, True, False, False), said("a", 1, False, True, False)], [False, True, False]),
        ([said("a", 0, True, None, None), said("a", 1, None, True, None)], [True, True]),
        ([said("a", 0, True, False, False), said("a", 1, None, False, None)], [True, False, False]),
        ([said("a", 0, True, False, False), said("a", 1, False, None, None)], [False]),
        ([said("a", 0, True, False), said("b", 0, False, True)], [False, True]),
        ([said("a", 0, True, False), said("a", 0, False, False, answer="n/a")], [True, False]),
    ],
    ids=["another is right", "both are right", "they agree", "it is taken back", "asked again", "no answer"],
)
def test_each_solution_gets_one_verdict_and_the_later_feedback_wins(tmp_path, lines, expected):
    record = write_record(tmp_path / "record", lines)
    for path in record, next(record.iterdir()):
        assert [row.correct for row in read_labels(path)] == expected


@pytest.mark.parametrize(("question", "steps"), [(" \n", ["So 1"]), ("", ["So 1"]), ("How?", ["a"] * (MAX_STEPS + 1))])
def test_a_request_that_cannot_teach_spoils_no_other(tmp_path, question, steps):
    record = write_record(tmp_path / "record", [said("a", 0, True), feedback_row("b", question, [(steps, True)])])
    assert [row.question for row in read_labels(record)] == ["Why?"]


def test_a_copy_of_clients_text_is_for_its_owner_alone_and_stays_marked(tmp_path):
    tmp_path.chmod(0o755)
    write_labels(tmp_path / "copy", read_labels(write_record(tmp_path / "record", [said("a", 0, True)])))
    write_labels(tmp_path / "own", [Labelled("Why?", ("So 1",), (True,), "value", generator="g")])
    unmarked = json.loads((tmp_path / "copy").read_text())
    del unmarked["private"]  # as the first release wrote it
    write_rows(tmp_path / "earlier", [unmarked])
    assert [next(read_labels(tmp_path / name)).private for name in ("copy", "earlier", "own")] == [True, True, False]
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("copy", "own")] == [0o600, 0o644]
