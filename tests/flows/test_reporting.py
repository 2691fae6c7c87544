"""The report and the traces that whole flows leave."""

import json
import re
import shutil
from pathlib import Path

import pytest

from branchwise.flows.runs.run import Run
from branchwise.flows.tracking.tracker import client

pytestmark = pytest.mark.process


def reported(folder):
    """The runs in a folder's report, which MLflow must have too."""
    page = (folder / "report.html").read_bytes()
    run_id = json.loads((folder / "summary.json").read_text())["mlflow_run_id"]
    assert Path(client().download_artifacts(run_id, "report.html", str(folder.parent))).read_bytes() == page
    return json.loads(re.search(rb'id="data">(.*?)</script>', page)[1])["runs"]


def test_an_evaluation_that_is_resumed_has_its_report_and_each_trace_once(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "finish", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("evaluate", "out", "search=beam")
    info = client().get_run(run("evaluate", "out", "search=beam")["mlflow_run_id"]).info
    (shown,) = reported(tmp_path / "out")
    traces = client().search_traces(locations=[info.experiment_id], run_id=info.run_id)
    assert (len(traces), shown["page_size"]) == (4, 16)
    assert sorted((trace.info.tags["problem"], len(trace.data.spans)) for trace in traces) == sorted(
        (tree["id"], len(tree["nodes"])) for tree in shown["trees"]
    )


def test_a_sweep_reports_its_runs_in_their_order_under_a_title_that_names_every_model(run, tiny, tmp_path):
    models = [shutil.copytree(tiny, tmp_path / name) for name in ("one", "two")]
    run("evaluate", "out", "-m", f"model.name={models[0]},{models[1]}", "search=best_of_n", "search.n=1,2")
    settings = [each["settings"] for each in reported(tmp_path / "out")]
    assert settings == ["budget 48, n=1, seed 0", "budget 48, n=2, seed 0"] * 2
    assert "<title>sweep of 4, one, two on builtin</title>" in (tmp_path / "out/report.html").read_text()


def test_a_pipeline_reports_against_majority_voting(run, tmp_path):
    run("pipeline", "out", "pipeline.verifiers=[confidence]")
    assert [each["name"] for each in reported(tmp_path / "out")] == ["majority", "greedy", "confidence"]
