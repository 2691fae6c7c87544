"""Whole flows on a tiny model, with a real Prefect server and a real MLflow store."""

import json
import weakref

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from branchwise.engine import load_verifier
from branchwise.engine.problem import family
from branchwise.flows import evaluate
from branchwise.flows.cli import main
from branchwise.flows.resources import models
from branchwise.flows.runs.recovery import watched
from branchwise.flows.runs.run import Run
from branchwise.flows.tracking.connection import store_folder
from branchwise.flows.tracking.registry import Registry, resolve
from branchwise.flows.tracking.tracker import Tracker, client
from branchwise.flows.train_prm import flow as train_prm
from support.labels import learnable, shuffled, write_rows
from support.models import save_tiny
from support.reward_models import save_trl

pytestmark = pytest.mark.process

PRM = ["verifier=prm", "train.learning_rate=2e-3", "train.pack_tokens=64", "train.batch_packs=2"]


@pytest.fixture
def labels(tmp_path):
    return f"labels.path={write_rows(tmp_path / 'labels.jsonl', learnable())}"


def aliases(summary):
    return {alias: int(number) for alias, number in client().get_registered_model(summary["name"]).aliases.items()}


def test_evaluate_logs_its_config_metrics_and_files_and_repeats_from_them(run, tmp_path, capsys):
    summary = run("evaluate", "first", "search=beam", "seed=3", "experiment=it's mine", "+tags.team=a")
    logged = client().get_run(summary["mlflow_run_id"])
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "beam + confidence, budget 48, tiny on builtin")
    assert client().get_experiment(logged.info.experiment_id).name == "it's mine"
    assert (
        client().get_experiment(logged.info.experiment_id).tags["mlflow.experimentKind"] == "custom_model_development"
    )
    assert "report.html" in logged.data.tags["mlflow.note.content"]
    assert (logged.data.params["search.width"], logged.data.tags["team"]) == ("4", "a")
    assert logged.data.metrics["generated_tokens"] == summary["generated_tokens"] > 0
    assert summary["mlflow_run_id"] in capsys.readouterr().out
    with get_client(sync_client=True) as prefect:
        (flow_run,) = prefect.read_flow_runs(
            flow_run_filter=FlowRunFilter(id={"any_": [logged.data.tags["prefect_flow_run_id"]]})
        )
    assert (flow_run.name, flow_run.state.is_completed()) == (logged.info.run_name, True)

    (tmp_path / "logged").mkdir()
    client().download_artifacts(summary["mlflow_run_id"], "", str(tmp_path / "logged"))
    main(["evaluate", "-cd", str(tmp_path / "logged"), "-cn", "config", f"output={tmp_path / 'again'}"])
    assert (tmp_path / "again/predictions.jsonl").read_text() == (tmp_path / "logged/predictions.jsonl").read_text()


def test_a_failed_run_is_resumed_as_the_same_mlflow_run_but_not_under_other_settings(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "publish", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("evaluate", "out")
    run_id = json.loads((tmp_path / "out/run.json").read_text())["mlflow_run_id"]
    assert client().get_run(run_id).info.status == "FAILED"
    with pytest.raises(SystemExit, match=r"another sampling\.top_k"):
        run("evaluate", "out", "sampling.top_k=5")
    summary = run("evaluate", "out", "concurrency=2", "verifier.kv.host_gb=1")
    assert (summary["mlflow_run_id"], summary["resumed_problems"]) == (run_id, 4)
    assert client().get_run(run_id).info.status == "FINISHED"


def test_a_sweep_frees_each_model_before_the_next_or_its_verifier_loads(run, tiny, tmp_path, monkeypatch):
    runtimes, others_alive = [], []

    def counting(load):
        def call(*arguments):
            others_alive.append(sum(runtime() is not None for runtime in runtimes))
            runtimes.append(weakref.ref((loaded := load(*arguments)).runtime))
            return loaded

        return call

    models.unload()
    for name in ("load_generator", "load_verifier"):
        monkeypatch.setattr(models, name, counting(getattr(models, name)))
    verifier = ["verifier=prm", f"verifier.uri={save_trl(tmp_path / 'prm')}"]
    run(
        "evaluate", "out", "-m", f"model.name={tiny},{save_tiny(tmp_path / 'other', seed=1)}", *verifier, "data.limit=1"
    )
    assert others_alive == [0, 1] * 4  # a verifier and its generator, for each job's check and then for its run


def test_a_killed_run_that_is_never_resumed_is_closed_by_the_next_run(run, tmp_path):
    run("evaluate", "killed")
    state = json.loads((tmp_path / "killed/run.json").read_text())
    client().update_run(state["mlflow_run_id"], "RUNNING")
    with watched(tmp_path / "killed", Tracker(state["run_key"]), state["prefect_flow_run_id"]):
        (note,) = store_folder().glob("running/*.json")
        left = note.read_text()
        run("evaluate", "beside")
    assert client().get_run(state["mlflow_run_id"]).info.status == "RUNNING"
    note.write_text(left)  # as a kill leaves it: with its lock free
    run("evaluate", "after")
    assert (client().get_run(state["mlflow_run_id"]).info.status, note.exists()) == ("KILLED", False)


def test_a_users_own_files_are_not_replaced(run, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"holds a config\.yaml"):
        run("evaluate", ".")
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_the_champion_changes_only_through_the_gate_or_a_rollback(run, small, labels, tmp_path, monkeypatch):
    first = run("train-prm", "first", labels)
    assert (first["version"], first["promoted"], first["training_solutions"]) == (1, True, 45 * 6)
    assert run("train-prm", "first", labels) == first
    assert load_verifier(tmp_path / "first/model").card.task is None
    assert {"data_digest", "verifier_id", "backbone"} <= resolve(first["uri"]).tags.keys()
    assert run("evaluate", "search", "verifier=head", "search=mcts")["verifier"] == first["uri"]
    assert f"uri: {first['uri']}" in (tmp_path / "search/config.yaml").read_text()

    noise = write_rows(tmp_path / "noise.jsonl", shuffled(learnable(start=10)))
    refused = run("train-prm", "noise", f"labels.path={noise}")
    assert (refused["version"], refused["promoted"], aliases(first)) == (2, False, {"champion": 1})
    assert (tmp_path / "noise/model/gate.jsonl").read_text() == (tmp_path / "first/model/gate.jsonl").read_text()

    with monkeypatch.context() as patch:
        patch.setattr(train_prm, "judge", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("train-prm", "again", labels)
    assert aliases(first) == {"champion": 1}
    with monkeypatch.context() as patch:  # cut off once it is registered: resuming must not register a twin
        patch.setattr(Run, "finish", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("train-prm", "again", labels)
    assert run("train-prm", "again", labels)["promoted"]
    assert aliases(first) == {"champion": 3}
    assert not Registry(first["name"]).promote(resolve(refused["uri"]), beaten=resolve(first["uri"]))

    main(["rollback", *small])
    assert aliases(first) == {"champion": 1}
    with pytest.raises(SystemExit, match="none to go back to"):
        main(["rollback", *small])


def test_evaluation_problems_are_left_out_of_training_unless_they_are_asked_for(run, labels, tmp_path, capsys):
    questions = [row.question for row in learnable(20, 1)]
    data = f"data.path={write_rows(tmp_path / 'test.jsonl', [{'question': text, 'answer': 7} for text in questions])}"

    def trained_on(output, *overrides):
        summary = run("train-prm", output, labels, data, "task=math", f"registry.name={output}", *overrides)
        seen = sum(family(text) in load_verifier(tmp_path / output / "model").trained_on for text in questions)
        return seen, summary["evaluation_problems_trained_on"], summary["evaluation_problems_left_out"]

    assert trained_on("apart") == (0, 0, 20)
    assert "20 evaluation problems were left out" in capsys.readouterr().out
    seen, counted, left_out = trained_on("together", "data.split=all")
    assert (seen > 10, counted, left_out) == (True, seen, 0)
    with pytest.raises(SystemExit, match="would train on the evaluation problems"):
        run("train-prm", "tested", data, "data.split=test")


def test_a_prm_is_trained_quantized_warm_started_and_rolled_back_with_its_fp8_child(run, labels, tmp_path):
    first = run("train-prm", "first", labels, *PRM)
    assert len(client().get_metric_history(first["mlflow_run_id"], "loss")) > 20
    fp8 = run("quantize", "fp8", "gate.min_spearman=0.9")
    assert (fp8["promoted"], aliases(first)) == (True, {"champion": 1, "champion-fp8": 2})
    searched = run("evaluate", "search", f"verifier.uri=models:/{first['name']}@champion-fp8", "search=beam")
    assert (searched["strategy"], searched["scored_tokens"] > 0) == ("beam + prm-fp8", True)
    strict = run(
        "quantize", "strict", f"verifier.uri={tmp_path / 'first/model'}", "registry.name=x", "gate.max_drift=0"
    )
    assert (strict["name"], strict["promoted"]) == (first["name"], False)

    second = run("train-prm", "second", labels, *PRM, f"train.init={first['uri']}", "train.max_steps=2")
    assert client().get_metric_history(second["mlflow_run_id"], "loss")[0].value < 0.3
    assert (resolve(second["uri"]).tags["parent"], aliases(first)) == (first["uri"], {"champion": 4})
    main(["rollback", f"verifier.uri=models:/{first['name']}@champion"])
    assert aliases(first) == {"champion": 1, "champion-fp8": 2}


def test_a_first_prm_trained_on_shuffled_labels_is_refused(run, tmp_path):
    summary = run("train-prm", "out", f"labels.path={write_rows(tmp_path / 'noise', shuffled(learnable(100)))}", *PRM)
    assert (summary["promoted"], aliases(summary)) == (False, {})
    assert "not significantly above chance" in summary["reason"]
    assert (tmp_path / "out/model/model.safetensors").exists()


def test_a_sweep_nests_its_runs_and_can_be_compared_by_folder_id_or_name(small, run, tmp_path, capsys):
    name = f"it's {tmp_path.name}"
    sweep = ["-m", "search=best_of_n,early_stop", "budget=24,48", f"output={tmp_path / 'sweep'}", f'run_name="{name}"']
    main(["evaluate", *(word for word in small if not word.startswith("budget")), *sweep])
    summary = json.loads((tmp_path / "sweep/summary.json").read_text())
    parents = {client().get_run(row["mlflow_run_id"]).data.tags["mlflow.parentRunId"] for row in summary["evaluations"]}
    assert (parents, summary["parts"]) == ({summary["mlflow_run_id"]}, ["0", "1", "2", "3"])
    assert len(client().get_metric_history(summary["mlflow_run_id"], "early_stop_confidence/accuracy_by_mflop")) == 2
    assert (tmp_path / "sweep/scaling.png").stat().st_size
    capsys.readouterr()
    for reference in (str(tmp_path / "sweep"), summary["mlflow_run_id"], name):
        main(["compare", reference])
        assert capsys.readouterr().out.count("now right:") == 3

    run("evaluate", "other", "data.seed=1")
    for reference, message in [
        (tmp_path / "other", "different problems"),
        (tmp_path, "no finished run"),
        ("x", "neither"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["compare", str(tmp_path / "sweep/0"), str(reference)])


def test_a_sweep_reuses_samples_only_under_the_same_sampling_and_unless_told_not_to(run):
    sweep = run("evaluate", "out", "-m", "search=best_of_n", "search.n=1,2", "sampling.top_k=5,40", "reuse=true,false")
    assert [row["reused_problems"] for row in sweep["evaluations"]] == [4, 0, 4, 0, 0, 0, 0, 0]
    assert len({(row["flops"], row["generated_tokens"]) for row in sweep["evaluations"][:2]}) == 1


def test_bench_leaves_a_row_for_each_system(run, tmp_path):
    run("bench", "out", "bench.branches=[2]", "bench.new_tokens=3", "bench.repeats=1", "bench.peers=[transformers]")
    rows = json.loads((tmp_path / "out/bench.json").read_text())
    assert [(row["workload"], row["system"], row["branches"]) for row in rows] == [
        ("decode", "branchwise", 2),
        ("decode", "transformers", 2),
    ]


@pytest.mark.parametrize("workload", ["search", "memory", "bookkeeping", "rounding"])
def test_each_workload_is_timed_and_logged(run, tmp_path, workload):
    small = ["bench.problems=2", "bench.width=4", "bench.depth=2", "bench.nodes=[50]", "bench.repeats=1"]
    run("bench", "out", f"workload={workload}", *small)
    rows = json.loads((tmp_path / "out/bench.json").read_text())
    assert {(row["workload"], row["seconds"] > 0) for row in rows} == {(workload, True)}
    logged = client().get_run(json.loads((tmp_path / "out/summary.json").read_text())["mlflow_run_id"]).data.metrics
    assert sorted(value for key, value in logged.items() if key.endswith("/seconds")) == sorted(
        row["seconds"] for row in rows
    )
