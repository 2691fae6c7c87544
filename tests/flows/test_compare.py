import json

import pytest

from branchwise.engine import Greedy
from branchwise.flows.cli import main
from branchwise.flows.runs.results import find_evaluations
from branchwise.flows.tracking.tracker import client
from support.labels import write_rows
from support.reports import read_rows, rewrite, searched


@pytest.fixture
def folders(tmp_path):
    return [str(searched(tmp_path / "greedy", Greedy()).folder), str(searched(tmp_path / "beam").folder)]


def test_a_report_has_the_trees_of_folders_and_of_mlflow_runs(folders, tmp_path, capsys):
    experiment = client().create_experiment(str(tmp_path), (tmp_path / "artifacts").as_uri())
    run_id = client().create_run(experiment, tags={"command": "evaluate"}).info.run_id
    client().log_artifacts(run_id, folders[1])
    main(["compare", folders[0], "--report", str(tmp_path / "new/both.html"), run_id])
    assert "within noise" in capsys.readouterr().out
    page = (tmp_path / "new/both.html").read_text()
    assert (page.count('"question":"question 0"'), run_id[:8] in page) == (2, True)


@pytest.mark.parametrize("command", ["sweep", "pipeline"])
def test_a_run_in_mlflow_stands_for_the_evaluations_that_its_summary_lists(folders, tmp_path, command):
    experiment = client().create_experiment(str(tmp_path), (tmp_path / "artifacts").as_uri())
    parent = client().create_run(experiment, tags={"command": command}).info.run_id
    tags = {"command": "evaluate", "mlflow.parentRunId": parent}
    _interrupted, beam, greedy = (client().create_run(experiment, start, tags).info.run_id for start in (1, 2, 3))
    for run_id, folder in zip((greedy, beam), folders, strict=True):
        client().log_artifacts(run_id, folder)
    parts = {"greedy": {"mlflow_run_id": greedy}, "beam": {"mlflow_run_id": beam}}
    summary = {"format_version": 1, "evaluations": parts if command == "pipeline" else list(parts.values())}
    client().log_dict(parent, summary, "summary.json")
    assert [run.summary["strategy"] for run in find_evaluations(parent)] == ["greedy", "beam"]


def test_one_run_is_enough_for_a_report_but_not_for_a_comparison(folders, tmp_path):
    main(["compare", folders[0], "--report", str(tmp_path / "one.html")])
    assert "1 run on" in (tmp_path / "one.html").read_text()
    with pytest.raises(SystemExit, match="nothing to compare"):
        main(["compare", folders[0]])


def test_no_report_is_written_over_a_run_or_of_different_problems(folders, tmp_path):
    with pytest.raises(SystemExit, match=r"ending in \.html"):
        main(["compare", "--report", *folders])
    fewer = searched(tmp_path / "fewer", problems=2).folder
    with pytest.raises(SystemExit, match="different problems"):
        main(["compare", *folders, str(fewer), "--report", str(tmp_path / "no.html")])
    assert not (tmp_path / "no.html").exists()


def test_the_best_run_within_a_limit_is_named_and_a_replay_has_no_latency(tmp_path, capsys):
    def run(name, right, gflop, latency, reused=0):
        folder = searched(tmp_path / name, problems=40).folder
        rows = read_rows(folder / "predictions.jsonl")
        write_rows(folder / "predictions.jsonl", [row | {"correct": n < right} for n, row in enumerate(rows)])
        figures = {
            "flops": gflop * 1e9 * len(rows),
            "latency_p90": latency,
            "reused_problems": reused,
            "concurrency": 8,
        }
        (folder / "summary.json").write_text(json.dumps(json.loads((folder / "summary.json").read_text()) | figures))
        return str(folder)

    runs = [run("cheap", 30, 10, 1.0), run("replayed", 32, 20, 0.1, reused=1), run("dear", 34, 90, 5.0)]
    for limit, best in {"--max-gflop=20": 1, "--max-gflop=99": 2, "--max-latency=2": 0}.items():
        main(["compare", *runs, limit])
        assert f"branchwise deploy --config-dir {runs[best]} --config-name config" in (
            printed := capsys.readouterr().out
        )
    assert ("1 s at concurrency 8" in printed, "Left out: 1 of 3" in printed) == (True, True)
    main(["compare", *runs, "--max-gflop=5"])
    assert "No run is within 5 GFLOP" in capsys.readouterr().out


@pytest.mark.parametrize(("right", "verdict"), [(20, "50.0% is no better than"), (22, "55.0% is within noise of")])
def test_nothing_is_recommended_that_does_not_beat_the_constant_answer(tmp_path, capsys, right, verdict):
    folder = searched(tmp_path / "run", problems=40).folder
    rewrite(folder / "predictions.jsonl", lambda row: {"correct": int(row["id"][1:]) < right})
    main(["compare", str(folder), str(folder), "--max-gflop=1", "--report", str(tmp_path / "report.html")])
    printed = capsys.readouterr().out
    assert (verdict in printed, "deploy" in printed, "+0.0% (-6.6% to +6.6%)" in printed) == (True, False, True)
    assert verdict in (tmp_path / "report.html").read_text()


def test_the_figures_that_a_stored_run_lacks_are_counted_from_its_predictions(tmp_path, capsys):
    folder = searched(tmp_path / "old", problems=7).folder
    summary = json.loads((folder / "summary.json").read_text())
    for key in ("constant_accuracy", "guessing_pass_at", "unanswered_problems", "left_out_problems"):
        del summary[key]
    (folder / "summary.json").write_text(json.dumps(summary | {"unfinished_problems": 2, "failed_problems": 3}))
    rewrite(folder / "predictions.jsonl", lambda row: {"predicted": None} if row["id"] == "p1" else {})
    main(["compare", str(folder), str(folder), "--report", str(tmp_path / "report.html")])
    header, _, row, *_ = map(str.split, capsys.readouterr().out.splitlines())
    assert (header[5:9], row[6:10]) == (["constant", "unanswered", "unfinished", "failed"], ["57.1%", "1", "2", "3"])
