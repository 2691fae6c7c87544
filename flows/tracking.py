"""The MLflow store: a team's server, or SQLite under the home folder."""

import json
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from branchwise.engine.errors import InputError, first_line
from branchwise.flows.home import home

_MAX_PARAM_LENGTH = 6000  # MLflow's limit; config.yaml has the whole value


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def client() -> mlflow.MlflowClient:
    return _connect(tracking_uri())


@cache
def _connect(uri: str) -> mlflow.MlflowClient:
    home().mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(home() / "mlflow.lock"):  # two processes that create the store at once can corrupt it
            mlflow.set_tracking_uri(uri)
            connected = mlflow.MlflowClient(uri)
            connected.search_experiments(max_results=1)
            connected.search_registered_models(max_results=1)
    except Exception as error:  # HTTP and each database driver fail in their own ways
        cause = f"Cannot use the MLflow store {uri}: {first_line(error).rstrip('.')}"
        raise InputError(f"{redact(cause)}. Check MLFLOW_TRACKING_URI, or unset it for a local store.") from None
    return connected


def redact(text: str) -> str:
    """Without the credentials of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


@dataclass(frozen=True)
class Tracker:
    """One MLflow run. It is named by its id, since MLflow's active run is lost on Prefect's threads."""

    experiment_id: str
    run_id: str

    @classmethod
    def start(cls, experiment: str, name: str, tags: Mapping[str, str], config: Mapping[str, Any]) -> "Tracker":
        try:
            run = client().create_run(_experiment_id(experiment), run_name=name, tags=dict(tags))
        except MlflowException as error:
            cause = redact(first_line(error)).rstrip(".")
            raise InputError(f"MLflow refuses the run: {cause}. Check experiment, run_name and tags.") from None
        params = [Param(key, value[:_MAX_PARAM_LENGTH]) for key, value in flatten(config)]
        client().log_batch(run.info.run_id, params=params)
        return cls(run.info.experiment_id, run.info.run_id)

    @classmethod
    def find(cls, run_id: str) -> "Tracker | None":
        try:
            info = client().get_run(run_id).info
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return cls(info.experiment_id, run_id) if info.lifecycle_stage == "active" else None

    def log_metrics(self, values: Mapping[str, Any], step: int = 0, prefix: str = "") -> None:
        """Logs those of the values that are numbers. MLflow takes few characters in a name, so the rest become _."""
        now, folders = int(time.time() * 1000), [re.sub(r"[^\w-]+", "_", part)[:120] for part in prefix.split("/")]
        prefix = "".join(f"{folder}/" for folder in folders if folder)
        numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
        client().log_batch(self.run_id, [Metric(prefix + key, float(x), now, step) for key, x in numbers.items()])

    def set_tags(self, **tags: str) -> None:
        client().log_batch(self.run_id, tags=[RunTag(key, value) for key, value in tags.items()])

    def log_files(self, *paths: Path) -> None:
        for path in paths:
            client().log_artifact(self.run_id, str(path))

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            client().update_run(self.run_id, status)
        else:
            client().set_terminated(self.run_id, status)

    @property
    def how_to_open(self) -> str:
        uri, page = redact(tracking_uri()), f"#/experiments/{self.experiment_id}/runs/{self.run_id}"
        if uri.startswith("http"):
            return f"{uri.rstrip('/')}/{page}"
        program = "mlflow" if shutil.which("mlflow") else str(Path(sys.executable).with_name("mlflow"))
        command = shlex.join([program, "ui", "--backend-store-uri", uri])
        return f"MLFLOW_DISABLE_TELEMETRY=true {command}\n  then open http://127.0.0.1:5000/{page}"


def _experiment_id(name: str) -> str:
    # A store with no server would otherwise put artifacts in whatever folder the command ran in.
    location = (home() / "artifacts").as_uri() if tracking_uri().startswith("sqlite:") else None
    if (found := client().get_experiment_by_name(name)) is None:
        try:
            return client().create_experiment(name, location)
        except MlflowException:
            if (found := client().get_experiment_by_name(name)) is None:  # else another process has just made it
                raise
    return str(found.experiment_id)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)
