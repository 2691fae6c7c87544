"""Hydra's own features: its flags, its plug-ins and its settings."""

import json
import logging

import optuna
import pytest
import yaml

from branchwise.engine.errors import InputError
from branchwise.flows.cli import main
from branchwise.flows.config.compose import compose_all
from branchwise.flows.tracking.lookup import search_runs


@pytest.fixture
def own(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/cheap.yaml").write_text("# @package _global_\nbudget: 7\n")
    (tmp_path / "experiment/verbose.yaml").write_text("# @package _global_\nhydra: {verbose: true}\n")
    return tmp_path


def test_a_glob_sweeps_our_options_and_the_users(own):
    (own / "model").mkdir()
    (own / "model/smollm2-ours.yaml").write_text("name: ours\n")
    names = [config["model"]["name"] for config in compose_all(["model=glob(smollm2*,exclude=*1*)"], True, own)]
    assert names == ["HuggingFaceTB/SmolLM2-360M-Instruct", "ours"]


@pytest.mark.parametrize("preset", ["+experiment=cheap", "experiment=cheap"])
def test_a_users_experiment_group_stands_beside_the_setting(own, preset):
    (config,) = compose_all([preset, "experiment=Team A"], folder=own)
    assert (config["budget"], config["experiment"]) == (7, "Team A")


def test_a_search_path_adds_to_ours(own):
    (own / "main").mkdir()
    (own / "main/all.yaml").write_text(f"defaults: [config, _self_]\nhydra: {{searchpath: ['file://{own}']}}\n")
    assert compose_all(["+experiment=cheap"], folder=own / "main", name="all")[0]["budget"] == 7


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train-prm", "hydra.run.dir=x"], r"train-prm would ignore hydra\.run"),
        (["evaluate", "hydra.run.dir=x", "output=y"], "both name the folder"),
        (["evaluate", "-m", "search.margin=interval(0.1,0.3)"], "needs a sweeper"),
        (["evaluate", "-m", "search=glob(z*)"], "has no values"),
        (["evaluate", "hydra.verbose=true", "kv.bus=redis://:secret@127.0.0.1:1"], "would store the password"),
        (["evaluate", "hydra/sweeper=absent"], "no config hydra/sweeper/absent"),
    ],
)
def test_what_cannot_be_honoured_is_refused(words, message):
    with pytest.raises(SystemExit, match=message):
        main(words)


def test_a_setting_of_hydras_in_one_job_of_a_sweep_is_refused(own):
    with pytest.raises(InputError, match=r"hydra\.verbose would be ignored"):
        compose_all(["experiment=cheap,verbose"], True, own)


def test_hydra_describes_the_config(capsys, monkeypatch):
    with monkeypatch.context() as patch:  # Hydra prints through the root logger
        patch.setattr(logging.root, "handlers", [])
        level = logging.root.level
        main(["evaluate", "search=beam", "--info", "defaults-tree"])
        logging.root.setLevel(level)
    assert "search: beam" in capsys.readouterr().out
    main(["evaluate", "budget=5", "seed=${budget}", "--cfg", "all", "--resolve"])
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["seed"], "sweeper" in shown["hydra"]) == (5, True)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("branchwise eva", "evaluate"),
        ("branchwise evaluate search=dv", "search=dvts"),
        ("branchwise solve bud", "budget="),
    ],
)
def test_tab_completes_commands_options_and_settings(line, offered, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", line)
    main(["-sc", "query=bash"])
    assert capsys.readouterr().out.split() == [offered]


def children(summary):
    return list(search_runs(f"tags.`mlflow.parentRunId` = '{summary['mlflow_run_id']}'"))


@pytest.mark.process
def test_optuna_maximizes_accuracy_over_nested_runs(run, tmp_path, capsys, monkeypatch):
    studies, create = [], optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **how: studies.append(create(**how)) or studies[-1])
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"
    summary = run("evaluate", "out", "-m", *sweeper, "search.margin=interval(0.1,0.3)")
    trials, found = children(summary), yaml.safe_load((tmp_path / "out/optimization_results.yaml").read_text())
    assert len({each.info.run_name for each in trials}) == 3
    assert found["best_params"]["search.margin"] in {float(each.data.params["search.margin"]) for each in trials}
    assert found["best_value"] == max(each["accuracy"] for each in summary["evaluations"])
    assert [study.direction.name for study in studies] == ["MAXIMIZE"]
    assert "<title>sweep of 3, " in (tmp_path / "out/report.html").read_text()
    assert summary["best"] is None  # a random model does not beat the constant answer
    assert "branchwise deploy" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match="holds another sweep"):
        run("evaluate", "out", "-m", *sweeper, "search.margin=interval(0.1,0.3)")


@pytest.mark.process
def test_joblib_runs_the_jobs_in_other_processes(run):
    summary = run("evaluate", "out", "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1")
    assert sorted((each.data.params["seed"], each.info.status) for each in children(summary)) == [
        ("0", "FINISHED"),
        ("1", "FINISHED"),
    ]


@pytest.mark.process
def test_hydras_folder_holds_the_run(small, tmp_path):
    main(["evaluate", *small, f"hydra.run.dir='{tmp_path}/b${{budget}}'"])
    assert json.loads((tmp_path / "b48/summary.json").read_text())["problems"] == 4
