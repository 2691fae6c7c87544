"""Logs runs to MLflow: immediately, or through the outbox after an outage."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import mlflow
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.uri import is_databricks_uri

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import atomic_write, read_document, write_document, write_json
from branchwise.flows.process.home import home
from branchwise.flows.tracking.connection import connection, store_folder, tracking_uri, waiting_longer
from branchwise.flows.tracking.outbox import FORMAT_VERSION, PATIENCE, Call, Outbox

PENDING = re.compile(r"pending-([0-9a-f]{32})")  # a placeholder for the id of a run that MLflow has not created yet

# Since we log traces, the UI would otherwise open in its GenAI view, which hides the runs and the registry.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_DATABASES = "sqlite", "postgresql", "mysql", "mssql"
_KEY_TAG = "run_key"
MAX_TABLE_ROWS = 10_000
_MAX_NAME_LENGTH, _MAX_RUN_NAME_LENGTH = 500, 250
_MAX_PARAM_LENGTH = 6000  # MLflow's limit; config.yaml has the whole value
_SLOW_BYTES_A_SECOND = 5_000_000


def client() -> mlflow.MlflowClient:
    """Returns a client for calls that need the store now. Delivers queued calls first, so that it is up to date."""
    connected = connection()
    outbox.deliver(PATIENCE)
    return connected


class Ids(NamedTuple):
    experiment_id: str
    run_id: str


@dataclass(frozen=True)
class Tracker:
    """One MLflow run, under our own key, since only a server can assign an id. Logging never needs the server."""

    key: str

    def start(
        self, experiment: str, name: str, tags: Mapping[str, str], config: Mapping[str, Any], earlier_id: str | None
    ) -> None:
        """Finds the run if it exists already, by its key or by `earlier_id`, and creates it otherwise."""
        params = {key: value[:_MAX_PARAM_LENGTH] for key, value in flatten(config)}
        name = name[:_MAX_RUN_NAME_LENGTH]  # a sweep names all its models
        fields = {"experiment": experiment, "name": name, "tags": dict(tags), "params": params, "earlier": earlier_id}
        try:
            outbox.send(Call(self.key, "start", {**fields, "time": _now()}), strict=True)
        except MlflowException as error:
            cause = redact(first_line(error)).rstrip(".")
            raise InputError(f"MLflow refuses the run: {cause}. Check experiment, run_name and tags.") from None

    @property
    def run_id(self) -> str:
        """MLflow's id, or a placeholder that is later replaced in tags and in `log_summary` and `fill_in_ids` files."""
        return self.ids().run_id if self._ids_file.exists() else f"pending-{self.key}"

    def ids(self) -> Ids:
        if not self._ids_file.exists():
            raise InputError(f"MLflow has not taken the run {self.run_id} yet. Repeat the command when it has.")
        return Ids(**read_document(self._ids_file, FORMAT_VERSION))

    @property
    def known(self) -> bool:
        """Whether this home has sent the run to this store, or is going to."""
        return bool(outbox.waiting(self.key)) or self._ids_file.exists()

    def log_metrics(self, values: Mapping[str, Any], step: int = 0, prefix: str = "") -> None:
        """Logs the numeric values. Characters that MLflow does not allow in a name become `_`."""
        folders = [re.sub(r"[^\w-]+", "_", part)[:120] for part in prefix.split("/")]
        prefix = "".join(f"{folder}/" for folder in folders if folder)
        # Stored as text, since JSON has no NaN. The timestamp lets MLflow recognize a metric that is sent twice.
        numbers = {prefix + key: repr(float(x)) for key, x in values.items() if isinstance(x, int | float)}
        if numbers:
            outbox.send(Call(self.key, "metrics", {"values": numbers, "step": step, "time": _now()}))

    def set_tags(self, **tags: str) -> None:
        outbox.send(Call(self.key, "tags", tags))

    def log_files(self, *paths: Path) -> None:
        outbox.send(Call(self.key, "files", files=paths))

    def log_table(self, name: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
        """Logs the run's one table, as MLflow's `log_table` would. That call appends, and so cannot be repeated."""
        cells = [[row.get(column) for column in columns] for row in islice(rows, MAX_TABLE_ROWS)]
        with tempfile.TemporaryDirectory(prefix="branchwise-") as folder:
            write_json(Path(folder, name), {"columns": columns, "data": cells})
            self.log_files(Path(folder, name))
        self.set_tags(**{"mlflow.loggedArtifacts": json.dumps([{"path": name, "type": "table"}])})

    def log_data_set(self, name: str, digest: str, source: str, purpose: str) -> None:
        fields = {"name": name[:_MAX_NAME_LENGTH], "digest": digest, "source": source, "purpose": purpose}
        outbox.send(Call(self.key, "data", fields))

    def log_model_used(self, model_id: str) -> None:
        outbox.send(Call(self.key, "model", {"id": model_id}))

    def log_summary(self, path: Path) -> None:
        """Logs a text file, replacing any placeholder run ids in it."""
        outbox.send(Call(self.key, "summary", files=[path]))

    def log_traces(self, path: Path) -> None:
        """Shows the searches of a `traces.jsonl` as MLflow traces."""
        outbox.send(Call(self.key, "traces", files=[path]))

    def fill_in_ids(self, *paths: Path) -> None:
        """Replaces the placeholder run ids in local text files, as soon as the real ids are known."""
        if named := [str(path) for path in paths if path.exists() and PENDING.search(path.read_text("utf-8"))]:
            outbox.send(Call(self.key, "ids", {"paths": named}))

    def set_status(self, status: str) -> None:
        for outdated in outbox.waiting(self.key, "status"):  # a rejected one would be retried after this one
            outbox.drop(outdated)
        outbox.send(Call(self.key, "status", {"status": status, "time": _now()}))

    @property
    def link(self) -> str | None:
        """Returns the run's page: on the server, or else where `branchwise ui` would serve it."""
        if not self._ids_file.exists():
            return None
        if is_databricks_uri(uri := redact(tracking_uri())):
            return "{}/ml/experiments/{}/runs/{}".format(get_databricks_host_creds(uri).host.rstrip("/"), *self.ids())
        server = uri.rstrip("/") if uri.startswith("http") else "http://127.0.0.1:5000"
        return "{}/#/experiments/{}/runs/{}?workflowType=machine_learning".format(server, *self.ids())

    @property
    def how_to_open(self) -> str:
        uri = redact(tracking_uri())
        if outbox.waiting(self.key) or not self.link:
            return f"not all logged yet. The next command that reaches {uri} sends the rest."
        if not uri.startswith(_DATABASES):
            return self.link
        program = "branchwise" if shutil.which("branchwise") else str(Path(sys.executable).with_name("branchwise"))
        store = f"MLFLOW_TRACKING_URI={shlex.quote(uri)} " if os.environ.get("MLFLOW_TRACKING_URI") else ""
        return f"BRANCHWISE_HOME={shlex.quote(str(home()))} {store}{shlex.quote(program)} ui\n  then open {self.link}"

    @property
    def _ids_file(self) -> Path:
        return store_folder() / "ids" / f"{self.key}.json"


def _make(call: Call) -> None:
    tracker, fields = Tracker(call.run), call.fields
    if call.kind == "start":
        _start(tracker, fields)
        return
    experiment_id, run_id = tracker.ids()
    match call.kind:
        case "metrics":
            metrics = [Metric(key, float(x), fields["time"], fields["step"]) for key, x in fields["values"].items()]
            connection().log_batch(run_id, metrics)
        case "tags":
            connection().log_batch(run_id, tags=[RunTag(key, _with_ids(value)) for key, value in fields.items()])
        case "files":
            _upload(run_id, call.files)
        case "data":
            data_set = Dataset(fields["name"], fields["digest"], "local", json.dumps({"uri": fields["source"]}))
            purpose = InputTag("mlflow.data.context", fields["purpose"])
            connection().log_inputs(run_id, [DatasetInput(data_set, [purpose])])
        case "model":
            connection().log_inputs(run_id, models=[LoggedModelInput(fields["id"])])
        case "summary":
            with tempfile.TemporaryDirectory(prefix="branchwise-") as folder:
                _upload(run_id, [_fill_in(file, Path(folder, file.name)) for file in call.files])
        case "traces":
            from branchwise.flows.tracking.traces import log_traces  # it loads torch, which the gateway must not

            log_traces(experiment_id, run_id, call.files[0])
        case "ids":
            for path in filter(Path.exists, map(Path, fields["paths"])):
                _fill_in(path, path)
        case "status" if fields["status"] == "RUNNING":
            connection().update_run(run_id, "RUNNING")
        case "status":
            connection().set_terminated(run_id, fields["status"], fields["time"])
        case _:
            raise InputError(f"This release cannot send {call.kind!r}. Upgrade Branchwise.")


outbox = Outbox(_make)


def _start(tracker: Tracker, fields: Mapping[str, Any]) -> None:
    run = _active(tracker.run_id) or _active(fields["earlier"]) or _create(tracker.key, fields)
    # A param cannot change, and a resumed run may have another concurrency.
    params = [Param(key, value) for key, value in fields["params"].items() if key not in run.data.params]
    connection().log_batch(run.info.run_id, params=params)
    write_document(tracker._ids_file, FORMAT_VERSION, Ids(run.info.experiment_id, run.info.run_id)._asdict())


def _active(run_id: str | None) -> Run | None:
    if run_id is None or PENDING.fullmatch(run_id):
        return None
    try:
        run = connection().get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None


def _create(key: str, fields: Mapping[str, Any]) -> Run:
    """Creates the run exactly once, even if a response is lost and MLflow's client or the outbox repeats the call."""
    experiment_id, condition = _experiment_id(fields["experiment"]), f"tags.{_KEY_TAG} = '{key}'"
    if not (found := list(connection().search_runs([experiment_id], condition))):
        tags = {name: _with_ids(value) for name, value in fields["tags"].items()} | {_KEY_TAG: key}
        created = connection().create_run(experiment_id, fields["time"], tags, fields["name"])
        found = connection().search_runs([experiment_id], condition) or [created]
    for duplicate in found[1:]:
        connection().delete_run(duplicate.info.run_id)
    return found[0]


def _experiment_id(name: str) -> str:
    if is_databricks_uri(tracking_uri()):
        name = str(
            PurePosixPath("/Shared", name)
        )  # it takes only paths in the workspace. An absolute one stays as it is
    # A store with no server would otherwise put artifacts in whatever folder the command ran in.
    location = (home() / "artifacts").as_uri() if tracking_uri().startswith(_DATABASES) else None
    if (found := connection().get_experiment_by_name(name)) is None:
        try:
            return connection().create_experiment(name, location, _EXPERIMENT_TAGS)
        except MlflowException:
            if (found := connection().get_experiment_by_name(name)) is None:  # else another process has just made it
                raise
    return str(found.experiment_id)


def _upload(run_id: str, paths: Sequence[Path]) -> None:
    for path in paths:
        with waiting_longer(path.stat().st_size // _SLOW_BYTES_A_SECOND):
            connection().log_artifact(run_id, str(path))


def _with_ids(text: str) -> str:
    return PENDING.sub(lambda found: Tracker(found[1]).run_id, text)


def _fill_in(source: Path, target: Path) -> Path:
    with atomic_write(target) as scratch:
        scratch.write_text(_with_ids(source.read_text("utf-8")), "utf-8")
    return target


def _now() -> int:
    return int(time.time() * 1000)


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)
