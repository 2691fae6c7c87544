"""A sample of an evaluation's searches as MLflow traces: a span for each step, nested as the tree.

This module and `context.py` hold every use of MLflow's private API.
"""

import json
import logging
from hashlib import blake2b
from pathlib import Path
from typing import Any

from mlflow.entities import (
    AssessmentSource,
    AssessmentSourceType,
    Feedback,
    Span,
    SpanType,
    TraceInfo,
    TraceLocation,
    TraceState,
)
from mlflow.tracing.client import TracingClient
from mlflow.tracing.constant import (
    TRACE_SCHEMA_VERSION,
    TRACE_SCHEMA_VERSION_KEY,
    SpanAttributeKey,
    TraceMetadataKey,
    TraceTagKey,
)

from branchwise.engine.evaluation.report.text import visible
from branchwise.engine.evaluation.report.trees import NodePath, Row, foremost
from branchwise.flows.tracking.connection import connection, tracking_uri

log = logging.getLogger(__name__)

MAX_STEPS = 400  # of one trace


def log_traces(experiment_id: str, run_id: str, path: Path) -> None:
    """Logs the rows of a `traces.jsonl` that the run does not have yet, and returns once they are stored.

    MLflow's usual way, `start_span`, writes from a thread, draws random ids, and swallows a failure. So the spans are
    built whole, and passed to the underlying client.
    """
    store = TracingClient(tracking_uri())
    found = connection().search_traces(locations=[experiment_id], run_id=run_id, include_spans=False)
    present = {trace.info.trace_id for trace in found}
    with path.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if (trace_id := f"tr-{_identifier(16, run_id, row['id'])}") in present:
                continue
            try:
                store.log_spans(experiment_id, _spans(trace_id, row))
            except NotImplementedError as error:
                if "could not identify" in str(error):  # it was slow to give its version, so a later try may succeed
                    raise
                log.warning("This MLflow server does not take spans, so the searches are not logged as traces.")
                return
            store.start_trace(_info(trace_id, experiment_id, run_id, row))  # last, since it links the trace to the run


def _info(trace_id: str, experiment_id: str, run_id: str, row: Row) -> TraceInfo:
    grader = AssessmentSource(AssessmentSourceType.CODE, "branchwise")
    return TraceInfo(
        trace_id,
        TraceLocation.from_experiment_id(experiment_id),
        request_time=int(row["started"] * 1000),
        state=TraceState.OK,
        request_preview=visible(row["question"], 100),
        response_preview=visible(row["predicted"] or "(no answer)", 100),
        execution_duration=int((row["ended"] - row["started"]) * 1000),
        trace_metadata={TraceMetadataKey.SOURCE_RUN: run_id, TRACE_SCHEMA_VERSION_KEY: str(TRACE_SCHEMA_VERSION)},
        tags={
            TraceTagKey.TRACE_NAME: "search",
            "problem": visible(row["id"], 100),
            "correct": json.dumps(row["correct"]),
        },
        assessments=[Feedback("correct", row["correct"], source=grader, trace_id=trace_id)],
    )


def _spans(trace_id: str, row: Row) -> list[Span]:
    steps, chosen = {tuple(node["path"]): node for node in row["nodes"]}, tuple(row["chosen"])
    kept = foremost(steps, chosen, MAX_STEPS)
    search = {
        SpanAttributeKey.SPAN_TYPE: SpanType.CHAIN,
        SpanAttributeKey.INPUTS: _pick(row, "question"),
        SpanAttributeKey.OUTPUTS: _pick(row, "reasoning", "response", "predicted", "answer", "correct"),
        **_pick(row, "score", "finished", "generated_tokens", "flops"),
        "steps_left_out": len(steps) - len(kept),
    }
    spans = [_span(trace_id, (), "search", row, search)]
    for path in kept:
        node, on_path = steps[path], path == chosen[: len(path)]
        name = f"step {'.'.join(map(str, path))}{' (chosen)' if on_path else ' (pruned)' if node['pruned'] else ''}"
        step = {
            SpanAttributeKey.SPAN_TYPE: SpanType.LLM,
            SpanAttributeKey.OUTPUTS: _pick(node, "text", "score"),
            **_pick(node, "score", "tokens", "stop", "pruned"),
            "chosen": on_path,
        }
        spans.append(_span(trace_id, path, name, node, step))
    return spans


def _span(trace_id: str, path: NodePath, name: str, times: Row, attributes: Row) -> Span:
    attributes = {SpanAttributeKey.REQUEST_ID: trace_id, **attributes}
    return Span.from_dict(
        {
            "trace_id": trace_id,
            "span_id": _identifier(8, trace_id, path),
            "parent_span_id": _identifier(8, trace_id, path[:-1]) if path else None,
            "name": name,
            "start_time_unix_nano": int(times["started"] * 1e9),
            "end_time_unix_nano": int(times["ended"] * 1e9),
            "status": {"code": "STATUS_CODE_OK"},
            "attributes": {key: json.dumps(value, ensure_ascii=False) for key, value in attributes.items()},
        }
    )


def _pick(row: Row, *keys: str) -> dict[str, Any]:
    """Selects and sanitizes fields, since a database rejects lone surrogates, and some reject NUL."""
    return {key: visible(row[key]) if isinstance(row[key], str) else row[key] for key in keys if key in row}


def _identifier(size: int, *parts: object) -> str:
    """Returns a deterministic id, so that an interrupted trace is completed and not logged twice."""
    return blake2b(json.dumps(parts).encode(), digest_size=size).hexdigest()
