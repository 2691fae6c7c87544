"""What each release has stored opens, whole, in this one. `record.py` made the folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from branchwise.engine import Engine, Math, Prompt, Sampling, load_verifier
from branchwise.engine.data.dataset import DataConfig
from branchwise.engine.verifiers.labels.methods import Labelling
from branchwise.engine.verifiers.labels.reading import read_labels
from branchwise.engine.verifiers.labels.sampling import labelling_strategy, sample_labels
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all, upgraded
from branchwise.flows.config.run_options import RunOptions
from branchwise.flows.config.schedule import job_file
from branchwise.flows.config.settings import Settings
from branchwise.flows.schedule import jobs
from branchwise.flows.tracking import connection as store
from branchwise.flows.tracking import tracker as tracking
from support.labels import learnable


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("version-*")), ids=lambda path: path.name)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("name", ["head", "prm", "fp8"])
def test_a_verifier_gives_the_scores_that_it_gave(name):
    verifier, rows = load_verifier(f"{name}/model"), list(read_labels(Path("labels.jsonl")))
    scores = [each.step_scores for each in score_solutions(verifier, Engine.load("./generator", Prompt()), rows[:2])]
    np.testing.assert_allclose(scores, json.loads(Path("scores.json").read_text())[name], atol=5e-3)
    assert (verifier.aggregation, bool(verifier.trained_on)) == ("min", True)
    assert list(read_labels(Path(name, "model/gate.jsonl")))


def test_labels_are_read_and_sampled_ones_are_not_sampled_again():
    found = [(row.question, row.steps, row.labels, row.correct) for row in read_labels(Path("labels.jsonl"))]
    recorded = learnable(12, 2, constant=True)
    assert found == [(row.question, row.steps, row.labels, row.correct) for row in recorded]
    engine, problems = Engine.load("./generator", Prompt(max_tokens=6)), DataConfig("problems.jsonl").load("all")
    strategy = labelling_strategy(Sampling(), 0, Math(), (1,))
    rows = list(sample_labels(engine, problems, Labelling(solutions=1), strategy, Path("labels.db"))())
    assert [(row.question, row.encodings.shape[1]) for row in rows] == [(each.question, 16) for each in problems]
    assert engine.generator.runtime.sampled == 0


def test_results_are_compared_and_reported(capsys):
    main(["compare", "evaluation", "evaluation", "--report", "report.html"])
    assert "within noise" in capsys.readouterr().out
    assert "What is 1 + 1?" in Path("report.html").read_text()


def test_a_config_and_a_scheduled_job_give_their_settings():
    for folder in ("head", "prm", "fp8", "evaluation"):
        assert Settings.parse(compose_all([], folder=Path(folder), name="config")[0]).budget == 24
    job_file("stored").parent.mkdir(exist_ok=True)
    shutil.copy("nightly.json", job_file("stored"))
    assert jobs._open_job("stored", RunOptions())[0].prompt.max_tokens == 12


def test_a_stored_config_of_the_builtin_problems_gets_no_hard_ones():
    config = json.loads(Path("nightly.json").read_text())["config"]
    config["data"]["path"] = None
    assert Settings.parse(upgraded(config)).data.load("all") == DataConfig(
        hard_share=0, limit=config["data"]["limit"]
    ).load("all")


def test_calls_that_waited_for_mlflow_are_delivered():
    shutil.copytree("outbox", store.store_folder() / "outbox", dirs_exist_ok=True)
    client, run_id = tracking.client(), tracking.Tracker("0" * 32).run_id
    run = client.get_run(run_id)
    assert (run.info.status, run.data.metrics, run.data.params) == ("FINISHED", {"accuracy": 0.5}, {"budget": "24"})
    assert [file.path for file in client.list_artifacts(run_id)] == ["problems.jsonl"]


@pytest.mark.process
def test_an_interrupted_run_is_resumed():
    before = {name: lines(f"evaluation/{name}.jsonl") for name in ("predictions", "trees", "traces")}
    for name in ("summary.json", *(f"{name}.jsonl" for name in before)):
        Path("evaluation", name).unlink()
    main(["evaluate", "--config-dir", "evaluation", "--config-name", "config", "output=evaluation"])
    assert json.loads(Path("evaluation/summary.json").read_text())["resumed_problems"] == 2
    for name, rows in before.items():
        assert [{key: row[key] for key in rows[0]} for row in lines(f"evaluation/{name}.jsonl")] == rows
