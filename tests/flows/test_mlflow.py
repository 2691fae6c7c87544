"""What a team finds in its MLflow."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest

from branchwise.engine import Engine, load_verifier
from branchwise.engine.verifiers.offline import score_solutions
from branchwise.flows.tracking.connection import tracking_uri
from branchwise.flows.tracking.registry import Registry, resolve
from branchwise.flows.tracking.tracker import client
from branchwise.flows.train_prm import flow as train_prm
from support.labels import learnable, write_rows

pytestmark = pytest.mark.process

_PLAIN = """
import json, sys, mlflow
mlflow.set_tracking_uri(sys.argv[1])
print(json.dumps([mlflow.pyfunc.load_model(uri).predict(json.loads(sys.argv[2])) for uri in sys.argv[3:]]))
"""


@pytest.fixture
def labels(tmp_path):
    return f"labels.path={write_rows(tmp_path / 'labels.jsonl', learnable())}"


def test_plain_mlflow_loads_a_head_and_a_prm_and_gives_our_scores(run, labels, tiny, tmp_path):
    prm = "verifier=prm", "train.max_steps=1", f"registry.name={tmp_path.name}"
    uris, rows = (
        [run("train-prm", "head", labels)["uri"], run("train-prm", "prm", labels, *prm)["uri"]],
        learnable(1, 2),
    )
    given = json.dumps([{"question": row.question, "steps": row.steps} for row in rows])
    done = subprocess.run([sys.executable, "-P", "-c", _PLAIN, tracking_uri(), given, *uris], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    engine = Engine.load(tiny)  # the head brings the prompt that it was trained under
    for name, theirs in zip(("head", "prm"), json.loads(done.stdout), strict=True):
        ours = score_solutions(load_verifier(tmp_path / name / "model"), engine, rows)
        np.testing.assert_allclose(
            [[*each["step_scores"], each["score"]] for each in theirs], [[*steps, score] for steps, score in ours], 1e-4
        )
    assert not [path for uri in uris for path in resolve(uri).folder().rglob("*.pkl")]


def test_a_run_has_its_data_origin_load_table_verifier_and_verdicts(run, labels):
    version = resolve(run("train-prm", "head", labels)["uri"])
    logged = client().get_run(run_id := run("evaluate", "out", "verifier=head", "search=greedy")["mlflow_run_id"])
    assert [each.dataset.name for each in logged.inputs.dataset_inputs] == ["builtin"]
    assert [each.model_id for each in logged.inputs.model_inputs] == [version.model_id]
    assert ("mlflow.user" in logged.data.tags, "system/cpu_utilization_percentage" in logged.data.metrics) == (
        True,
        True,
    )
    assert not [key for key in logged.data.params if key.startswith(("train.", "serve.", "bench.", "schedule."))]
    table = client().load_table(logged.info.experiment_id, "predictions_table.json", [run_id])
    traces = client().search_traces(locations=[logged.info.experiment_id], run_id=run_id, include_spans=False)
    assert sorted(each.value for trace in traces for each in trace.info.assessments) == sorted(table["correct"])
    assert len(table) == 4


@pytest.mark.parametrize("order", [("better", "worse"), ("worse", "better")], ids="-then-".join)
def test_of_two_trainings_at_once_the_better_one_is_champion(order, run, tmp_path, monkeypatch):
    """Both begin with no champion, and pass the gate. The worse one has been taught that nines are right."""

    def labelled(name, start, nines):
        rows = learnable(30, 4, start=start)
        marks = {"steps": ("take a", "99999999", "999 9"), "labels": (True, nines, nines), "correct": nines}
        rows += [replace(row, **marks) for row in rows[::4]]
        return write_rows(tmp_path / f"{name}.jsonl", sorted(rows, key=lambda row: row.question))

    gate, summaries, register = labelled("gate", 100, False), {}, train_prm.register

    def train(name):
        summaries[name] = run(
            "train-prm", name, f"labels.path={labelled(name, 0, name == 'worse')}", f"gate.path={gate}"
        )

    def overtaken(*arguments):
        monkeypatch.setattr(train_prm, "register", register)
        train(order[0])
        return register(*arguments)

    monkeypatch.setattr(train_prm, "register", overtaken)
    train(order[1])
    assert [summaries[name]["promoted"] for name in order] == [True, order[1] == "better"]
    assert "the champion's" in summaries[order[1]]["reason"]
    assert resolve(f"models:/{summaries['better']['name']}@champion").uri == summaries["better"]["uri"]


def test_only_one_of_several_promotions_at_the_same_instant_succeeds(tmp_path):
    client().create_registered_model((registry := Registry("race")).name)
    for _ in range(4):
        client().create_model_version(registry.name, str(tmp_path))
    versions = registry.versions()
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda version: registry.promote(version, None), versions))
    assert [each.number for each in compress(versions, won)] == [registry.aliased("champion").number]
