"""Databricks, played by MLflow's SQL stores with the limits of its workspace and of MLflow's Unity Catalog client."""

import re
from functools import partial

import pytest
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED
from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore
from mlflow.store.entities import PagedList
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as SqlRegistry
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore as SqlTracking
from mlflow.tracking._model_registry.utils import _get_store_registry
from mlflow.tracking._tracking_service.utils import _tracking_store_registry

from branchwise.flows.cli import main
from branchwise.flows.runs.prefect_api import connect
from branchwise.flows.tracking.lookup import search_runs
from branchwise.flows.tracking.registry import Registry, resolve
from branchwise.flows.tracking.tracker import Tracker, client
from support.labels import learnable, write_rows

pytestmark = pytest.mark.process


class Workspace(SqlTracking):
    def create_experiment(self, name, *others, **named):
        if not name.startswith("/"):
            raise MlflowException("An experiment name must be an absolute path within the Databricks workspace.")
        return super().create_experiment(name, *others, **named)

    def _search_runs(self, experiment_ids, *others, **named):
        assert len(experiment_ids) <= 100
        return super()._search_runs(experiment_ids, *others, **named)


class UnityCatalog(SqlRegistry):
    def create_registered_model(self, name, *others, **named):
        if not name.startswith("main.ours."):
            raise MlflowException("User does not have CREATE MODEL on the schema", PERMISSION_DENIED)
        return super().create_registered_model(name, *others, **named)

    def search_model_versions(self, filter_string=None, max_results=None, order_by=None, page_token=None):
        assert not order_by
        assert re.fullmatch(r"name = '[^']+'", filter_string)
        page = super().search_model_versions(filter_string, 1, ["version_number"], page_token)
        return PagedList([ModelVersionSearch(each.name, each.version, 0) for each in page], page.token)


@pytest.fixture(autouse=True)
def databricks(tmp_path, monkeypatch):
    connect()
    database = f"sqlite:///{tmp_path}/databricks.db"
    workspace, catalog = Workspace(database, (tmp_path / "artifacts").as_uri()), UnityCatalog(database)
    stores = _tracking_store_registry, _get_store_registry()
    monkeypatch.setitem(stores[0]._registry, "databricks", partial(lambda store, **_: store, workspace))
    for scheme in ("databricks", "databricks-uc", "uc"):
        monkeypatch.setitem(stores[1]._registry, scheme, partial(lambda store, **_: store, catalog))
    # MLflow and we keep a client for each URI, so each test has a profile of its own.
    profile = tmp_path.name.replace("_", "-")
    (tmp_path / "databrickscfg").write_text(f"[{profile}]\nhost = http://127.0.0.1:1\ntoken = none\n")
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "databrickscfg"))
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"databricks://{profile}")
    yield
    monkeypatch.undo()
    client()  # MLflow's global URI is ours again


@pytest.fixture
def labels(tmp_path):
    return f"labels.path={write_rows(tmp_path / 'labels.jsonl', learnable())}"


def test_a_verifier_is_promoted_and_rolled_back_in_unity_catalog(run, labels, tmp_path, capsys):
    name = "main.ours.head"
    trained = run("train-prm", "first", labels, f"registry.name={name}")
    assert (trained["promoted"], resolve(f"models:/{name}@champion").uri) == (True, f"models:/{name}/1")
    assert f"/runs/{trained['mlflow_run_id']}" in capsys.readouterr().out.partition("http://127.0.0.1:1/ml/")[2]
    experiment = client().get_experiment(client().get_run(trained["mlflow_run_id"]).info.experiment_id)
    assert experiment.name == "/Shared/branchwise-train-prm"
    UcModelRegistryStore._validate_model_signature(None, str(resolve(trained["uri"]).folder()))

    client().create_model_version(name, str(tmp_path))
    second, first = (registry := Registry(name)).versions()
    assert registry.promote(second, first)
    main(["rollback", f"registry.name={name}"])
    assert registry.aliased("champion").number == 1


@pytest.mark.parametrize(
    ("registry", "name", "message"),
    [
        ("databricks", "head", "workspace registry has no aliases.*databricks-uc"),
        ("uc:http://127.0.0.1:1", "main.ours.head", "open-source Unity Catalog has no aliases"),
        ("databricks-uc", "head", "CATALOG.SCHEMA.MODEL, not head"),
        ("databricks-uc", "main.theirs.head", "Unity Catalog refuses main.theirs.head: User does not have"),
    ],
    ids=["workspace", "open", "name", "denied"],
)
def test_refused_at_once(registry, name, message, run, labels, tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow.tracking._model_registry.utils._registry_uri", registry)
    with pytest.raises(SystemExit, match=message):
        run("train-prm", "out", labels, f"registry.name={name}")
    assert not (tmp_path / "out/model").exists()


def test_runs_are_found_newest_first_among_many_experiments():
    for number in range(101):
        client().create_experiment(f"/Users/someone/{number}")
    for number in (0, 100, 1):
        Tracker(f"{number:032}").start(f"/Users/someone/{number}", str(number), {"kind": "ours"}, {}, None)
    assert [run.info.run_name for run in search_runs("tags.kind = 'ours'")] == ["1", "100", "0"]
