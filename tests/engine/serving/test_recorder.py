import asyncio
import errno
import json

import pytest

from branchwise.engine import Code, Conversation, InputError, Math, Text
from branchwise.engine.calls import Call, join_calls
from branchwise.engine.errors import WorkerError
from branchwise.engine.serving.feedback import verdicts_from
from branchwise.engine.serving.recorder import Recorder
from branchwise.engine.tasks.label import Label
from branchwise.engine.verifiers.labels.reading import read_labels


def search(number):
    return {"question": f"{number} ".ljust(1000, "?"), "choices": [[0]]}


def find(recorder, identifier):
    return asyncio.run(recorder.find(identifier, 0))


def test_the_files_stay_within_their_size_and_a_restart_finds_what_is_left(tmp_path):
    recorder = Recorder(tmp_path, megabytes=0.1)
    for number in range(200):
        recorder.add(str(number), 0, search(number))
    assert find(recorder, "0") is None
    assert 0.04 < sum(path.stat().st_size for path in tmp_path.iterdir()) / 2**20 <= 0.05
    with max(tmp_path.iterdir()).open("a") as file:
        file.write('{"id": "cut sh')
    again = Recorder(tmp_path, megabytes=0.1)
    again.add("new", 0, search(200))
    assert [find(again, key)["question"] for key in ("199", "new")] == [search(n)["question"] for n in (199, 200)]


def test_a_full_disk_stops_the_recording_with_one_warning(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder = Recorder(tmp_path, megabytes=1)
    monkeypatch.setattr("branchwise.engine.serving.recorder._Series.append", full)
    for number in range(3):
        recorder.add(str(number), 0, search(number))
    assert find(recorder, "2") is None
    assert caplog.text.count("No space left on device. Serving goes on") == 1
    with pytest.raises(WorkerError, match="cannot be written"):
        asyncio.run(recorder.add_feedback({}))


@pytest.mark.parametrize(
    ("task", "feedback", "expected"),
    [
        (Math(), {"answer": "7"}, [False, False, True]),
        (Math(), {"answer": "3 + 4 = 7\n#### 7"}, [False, False, True]),
        (Math(), {"correct": True}, [True, True, False]),
        (Math(), {"correct": False}, [False, False, None]),
        (Text(), {"correct": True}, [True, None, None]),
    ],
)
def test_feedback_labels_only_the_solutions_that_it_says_something_of(task, feedback, expected):
    given = {"correct": None, "answer": None} | feedback
    assert asyncio.run(verdicts_from(task, "?", ["So 5", "It is 5.0", "So 7"], 0, **given)) == expected


@pytest.mark.parametrize(
    ("task", "answer"),
    [(Math(), "n/a"), (Math(), "I don't know"), (Math(), "?"), (Text(), "N/A"), (Label(("5", "7")), "6")],
)
def test_what_is_no_answer_is_refused(task, answer):
    with pytest.raises(InputError, match=r"no answer|labels"):
        asyncio.run(verdicts_from(task, "?", ["So 5", "So 7"], 0, None, answer))


@pytest.mark.parametrize(
    ("served", "feedback", "expected"),
    [
        (0, {"answer": json.dumps([{"name": "f", "arguments": {"x": 2}}])}, [False, False, True, False, False, False]),
        (0, {"answer": "[]"}, [False, False, False, False, True, True]),
        (0, {"correct": True}, [True, True, None, False, False, False]),
        (0, {"correct": False}, [False, False, None, None, None, None]),
        (4, {"correct": True}, [False, False, False, False, True, None]),
    ],
)
def test_feedback_on_a_request_with_tools_labels_its_calls_whatever_the_served_task(served, feedback, expected):
    question = Conversation.of([{"role": "user", "content": "?"}], [{"name": "f"}, {"name": "g"}]).dumps()
    calls = [join_calls("", [Call(name, {"x": x})]) for name, x in (("f", 1), ("f", 1.0), ("f", 2), ("g", 1))]
    given = {"correct": None, "answer": None} | feedback
    assert asyncio.run(verdicts_from(Math(), question, [*calls, "It is 1.", "It is 2."], served, **given)) == expected


def test_a_word_for_no_answer_is_taken_where_a_solution_gives_it():
    assert asyncio.run(verdicts_from(Text(), "?", ["None", "Two"], 0, None, "none")) == [True, False]


def test_no_test_that_comes_as_an_answer_is_run():
    with pytest.raises(InputError, match="runs none"):
        asyncio.run(verdicts_from(Code(), "?", ["x = 1"], 0, None, "assert x"))


def test_the_last_feedback_on_a_reply_counts_and_a_line_that_is_being_written_does_not(tmp_path):
    with pytest.raises(InputError, match="no feedback in it"):
        list(read_labels(tmp_path))
    recorder = Recorder(tmp_path / "8000", megabytes=1)
    for correct in (True, False):
        nodes = [{"path": [n], "text": f"So {n}", "stop": "end_of_text"} for n in range(2)]
        nodes[0]["correct"] = correct
        row = {"id": "a", "question": "?", "generator": "g", "nodes": nodes, "feedback": {"index": 0}}
        asyncio.run(recorder.add_feedback(row))
    with next(tmp_path.rglob("*.jsonl")).open("a") as file:
        file.write('{"id": "b", "que')
    assert [(row.steps, row.correct) for row in read_labels(tmp_path)] == [(("So 0",), False)]
