"""Traces in a real SQLite store."""

from unittest.mock import Mock

import pytest
from mlflow.tracing.client import TracingClient

from branchwise.flows.tracking import traces
from branchwise.flows.tracking.tracker import client
from support.reports import HOSTILE, SHOWN, read_rows, rewrite, searched


@pytest.fixture
def path(tmp_path):
    return searched(tmp_path / "beam", problems=3).folder / "traces.jsonl"


@pytest.fixture
def ids(tmp_path):
    """Of an experiment, and of a run in it."""
    experiment = client().create_experiment(str(tmp_path), (tmp_path / "artifacts").as_uri())
    return experiment, client().create_run(experiment).info.run_id


def logged(experiment, run=None):
    found = client().search_traces(locations=[experiment], run_id=run)
    return sorted(found, key=lambda trace: trace.info.tags["problem"])


def test_a_trace_is_the_tree_with_its_real_times(ids, path):
    traces.log_traces(*ids, path)
    found, row = logged(*ids), read_rows(path)[0]
    assert [trace.info.tags["correct"] for trace in found] == ["true", "false", "true"]
    spans = {span.name.split(" (")[0].removeprefix("step "): span for span in found[0].data.spans}
    assert len(spans) == len(row["nodes"]) + 1
    assert (spans["search"].inputs, spans["search"].outputs["predicted"]) == ({"question": "question 0"}, "7")
    for node in row["nodes"]:
        name = ".".join(map(str, node["path"]))
        span, parent = spans[name], spans[name.rpartition(".")[0] or "search"]
        assert span.parent_id == parent.span_id
        assert [span.start_time_ns / 1e9, span.end_time_ns / 1e9] == pytest.approx(
            [node["started"], node["ended"]], abs=1e-5
        )
        assert span.outputs == {"text": node["text"], "score": node["score"]}
        assert (span.get_attribute("stop"), span.get_attribute("pruned")) == (node["stop"], node["pruned"])
    assert sorted(span.outputs["text"] for span in spans.values() if span.get_attribute("chosen")) == [
        "add them\n",
        "so 7",
    ]


def test_logging_that_was_cut_off_is_completed_and_never_doubled(ids, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TracingClient, "start_trace", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            traces.log_traces(*ids, path)
    for _ in range(2):
        traces.log_traces(*ids, path)
    assert [len(trace.data.spans) for trace in logged(ids[0])] == [len(row["nodes"]) + 1 for row in read_rows(path)]
    other = client().create_run(ids[0]).info.run_id
    traces.log_traces(ids[0], other, path)
    assert (len(logged(*ids)), len(logged(ids[0], other))) == (3, 3)


def test_any_text_is_stored_and_a_large_tree_is_cut(ids, path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_STEPS", 2)
    rewrite(path, lambda row: {"id": row["id"] + HOSTILE * 99, "question": HOSTILE, "predicted": HOSTILE * 99})
    traces.log_traces(*ids, path)
    root, *steps = sorted(logged(*ids)[0].data.spans, key=lambda span: span.name)
    assert root.inputs == {"question": SHOWN}
    assert root.get_attribute("steps_left_out") == len(read_rows(path)[0]["nodes"]) - 2
    assert [span.get_attribute("chosen") for span in steps] == [True, True]


def test_an_old_server_is_passed_over_and_a_slow_one_is_left_for_later(ids, path, monkeypatch):
    old = Mock(side_effect=NotImplementedError("MLflow server version 3.1 is less than 3.4"))
    monkeypatch.setattr(TracingClient, "log_spans", old)
    traces.log_traces(*ids, path)
    assert (old.call_count, logged(*ids)) == (1, [])
    old.side_effect = NotImplementedError("could not identify MLflow server version")
    with pytest.raises(NotImplementedError):
        traces.log_traces(*ids, path)
