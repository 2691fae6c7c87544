"""A flow's run: its folder, which lets it resume, and the MLflow run that goes with it."""

import json
import logging
import re
import shlex
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from branchwise.engine.errors import InputError
from branchwise.engine.evaluation import run as evaluation
from branchwise.engine.files import atomic_write, read_document, short_digest, source_digest, write_document
from branchwise.engine.marks import is_decisive
from branchwise.engine.verifiers.builtin import BUILTIN
from branchwise.flows.config.compose import to_yaml, versioned
from branchwise.flows.config.params import used_settings
from branchwise.flows.config.settings import Settings
from branchwise.flows.config.stored import MATH, migrated
from branchwise.flows.process.home import home
from branchwise.flows.runs.artifacts import show_in_prefect
from branchwise.flows.runs.prefect_api import name_flow_run
from branchwise.flows.runs.recovery import close_flow_run, watched
from branchwise.flows.tracking.connection import MlflowUnavailableError
from branchwise.flows.tracking.context import logging_system_metrics, origin_tags
from branchwise.flows.tracking.outbox import PATIENCE
from branchwise.flows.tracking.tracker import PENDING, Tracker, flatten, outbox

log = logging.getLogger(__name__)

FORMAT_VERSION = evaluation.FORMAT_VERSION  # of a run's folder, which the engine reads too
_STATE, _SUMMARY, _CONFIG = "run.json", "summary.json", "config.yaml"
_RECARDED_HEAD = "b3ab15177043aca1"  # SmolLM2-360M's, before its card gained fields. Its weights are the same
# What flows write. A folder of the user's that has any of these is refused, so that nothing of theirs is replaced.
_OURS = (
    _SUMMARY,
    _CONFIG,
    "model",
    "training",
    "bench.json",
    "calibration.png",
    "scaling.png",
    "report.html",
    "progress.db",
    "labels.db",
)
_OF_TUNE = "best.yaml", "choice.json", "heads", "pools"
_OUR_LINES = ("predictions", "trees", "traces", "labels", "gate")

_REPORT = "The curve and the search trees are in **Artifacts**, in `report.html`."
_REGISTERED = "The [registry](#/models) shows which version is `@champion`, and **Artifacts** has the gate's reason."
# A run's description in MLflow, which is Markdown, and so holds no text of the user's.
_GUIDES = {"evaluate": _REPORT, "sweep": _REPORT, "train-prm": _REGISTERED, "quantize": _REGISTERED}
_GUIDES["pipeline"] = f"{_REPORT} Its stages are nested runs, and the [registry](#/models) has its verifiers."

_enclosing: ContextVar[Tracker | None] = ContextVar("enclosing", default=None)


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    tracker: Tracker

    @classmethod
    def at(cls, folder: Path) -> "Run":
        """Returns the run that was opened in this folder."""
        return cls(folder.name, folder, Tracker(read_document(folder / _STATE, FORMAT_VERSION)["run_key"]))

    @property
    def finished(self) -> bool:
        return (self.folder / _SUMMARY).exists()

    @property
    def summary(self) -> dict[str, Any]:
        return read_document(self.folder / _SUMMARY, FORMAT_VERSION)

    @property
    def identity(self) -> dict[str, Any]:
        """The command, and the settings and digests that decide its results."""
        return dict(read_document(self.folder / _STATE, FORMAT_VERSION)["identity"])

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Writes the summary, which marks the folder as finished, once everything is in MLflow or its outbox."""
        self.tracker.log_metrics(summary)
        pending = self.folder / ".pending" / _SUMMARY
        write_document(pending, FORMAT_VERSION, {"mlflow_run_id": self.tracker.run_id, **summary})
        self.tracker.log_summary(pending)
        pending.replace(self.folder / _SUMMARY)
        pending.parent.rmdir()
        show_in_prefect(summary, self.tracker)

    def place_of(self, part: Path) -> str:
        """Returns the folder of a part, relative if possible, so that the folders can be moved together."""
        return str(part.relative_to(self.folder) if part.is_relative_to(self.folder) else part)

    def print_whereabouts(self) -> None:
        print(f"\nFiles: {self.folder}\nMLflow: {self.tracker.how_to_open}")


def fingerprint(*jobs: Settings) -> str:
    """Hashes the settings that affect results and differ among the jobs, so that new settings change no hash."""
    configs = [{entry for entry in flatten(asdict(job)) if _is_decisive(entry[0])} for job in jobs]
    shared = set.intersection(*configs)
    return short_digest(json.dumps([sorted(config - shared) for config in configs]).encode())


def _is_decisive(key: str) -> bool:
    return is_decisive(Settings, re.sub(r"^cascade\.stages\.[^.]+\.sections\.", "", key))


def folder_for(command: str, settings: Settings) -> Path:
    new = home() / "runs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{uuid.uuid4().hex[:4]}"
    return Path(settings.output or new).expanduser().absolute()


@contextmanager
def open_run(command: str, name: str, settings: Settings, **inputs: str | None) -> Iterator[Run]:
    """Starts a run, or resumes the one in `settings.output`. `inputs` identify what the config only points to."""
    name, config = settings.run_name or name, json.loads(json.dumps(asdict(settings)))
    folder = folder_for(command, settings)
    identity = {"command": command, **inputs, **{key: value for key, value in config.items() if _is_decisive(key)}}
    with _exclusive(folder):
        earlier, flow_run_id, parent = _earlier_run(folder, identity, settings), name_flow_run(name), _enclosing.get()
        earlier_id = earlier.get("mlflow_run_id")
        tracker = Tracker(earlier.get("run_key") or earlier_id or uuid.uuid4().hex)
        run = Run(name, folder, tracker)
        tags = {**settings.tags, **inputs, "command": command, "branchwise_version": version("branchwise")}
        tags = {"mlflow.note.content": _GUIDES.get(command), **origin_tags(), **tags}
        tags |= {"code_digest": source_digest(), "prefect_flow_run_id": flow_run_id}
        tags["mlflow.parentRunId"] = parent.run_id if parent else tags.get("mlflow.parentRunId")
        if earlier.get("prefect_flow_run_id"):  # we hold the lock, so its process is gone
            close_flow_run(earlier["prefect_flow_run_id"])
        if run.finished and PENDING.fullmatch(run.summary["mlflow_run_id"]) and not tracker.known:
            (folder / _SUMMARY).unlink()  # pending for another store, perhaps a mistyped one: publish it here
        # The key is saved before MLflow sees it, so that a kill never leads to a duplicate run.
        state: dict[str, Any] = {"run_key": tracker.key, "prefect_flow_run_id": flow_run_id, "identity": identity}
        state["code_digest"] = earlier.get("code_digest") if earlier else source_digest()
        write_document(folder / _STATE, FORMAT_VERSION, {"mlflow_run_id": earlier_id, **state})
        with watched(folder, tracker, flow_run_id):
            tracker.start(
                settings.experiment or f"branchwise-{command}",
                name,
                {key: str(value) for key, value in tags.items() if value is not None},
                used_settings(command, settings),
                earlier_id,
            )
            with _ending(run):
                write_document(folder / _STATE, FORMAT_VERSION, {"mlflow_run_id": tracker.run_id, **state})
                if run.finished:
                    log.info("%s has finished already, in %s.", name, folder)
                    yield run
                    return
                log.info("%s %s, in %s", "Resuming" if earlier else "Starting", name, folder)
                tracker.set_status("RUNNING")
                _save_config(run, config)
                if data_digest := inputs.get("data_digest"):
                    _log_data_set(tracker, command, settings, data_digest)
                with logging_system_metrics(tracker):
                    yield run


@contextmanager
def nested_in(parent: Tracker) -> Iterator[None]:
    """Makes `parent` the parent of runs started within the block."""
    token = _enclosing.set(parent)
    try:
        yield
    finally:
        _enclosing.reset(token)


def _log_data_set(tracker: Tracker, command: str, settings: Settings, digest: str) -> None:
    training, data = command == "train-prm", settings.data
    labels = settings.labels.path if training else None
    name, source = (Path(labels).name, labels) if labels else (data.name, data.path or data.hub.id or data.name)
    tracker.log_data_set(name, digest, source, "training" if training else "evaluation")


@contextmanager
def _ending(run: Run) -> Iterator[None]:
    """Nests the runs started within the block in `run`, and reports its final status to MLflow."""
    outermost, status = _enclosing.get() is None, "FINISHED"
    try:
        with nested_in(run.tracker):
            yield
    except BaseException as error:
        if outermost and (isinstance(error, MlflowUnavailableError) or not isinstance(error, InputError)):
            log.info("To resume, repeat the command with %s", shlex.quote(f"output={run.folder}"))
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        raise
    finally:
        run.tracker.fill_in_ids(run.folder / _STATE, run.folder / _SUMMARY)
        run.tracker.set_status(status)
    if outermost:
        outbox.deliver(PATIENCE)  # this command's last attempt, even if the store failed just now


def _save_config(run: Run, config: Mapping[str, Any]) -> None:
    with atomic_write(run.folder / _CONFIG) as scratch:
        # `output` is cleared, so that a rerun from this config gets its own folder.
        scratch.write_text(to_yaml(versioned({**config, "output": None})), encoding="utf-8")
    run.tracker.log_files(run.folder / _CONFIG)


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it, or choose another output.") from None
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another output.") from None
    try:
        yield
    finally:
        lock.release()


def _earlier_run(folder: Path, identity: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Returns the state of the run in the folder, if any. Raises if that is a different run."""
    if not (folder / _STATE).exists():
        own = _OF_TUNE if identity["command"] == "tune" else ()
        for name in (*_OURS, *own, *(f"{stem}.jsonl" for stem in _OUR_LINES)):
            if (folder / name).exists():
                raise InputError(f"{folder} holds a {name} that this run might replace. Choose another output.")
        return {}
    state = read_document(folder / _STATE, FORMAT_VERSION)
    before = _upgraded(state["identity"])
    if changed := next(filter(_is_decisive, [*_changes(before, identity), *_newly_set(before, settings)]), None):
        saved = shlex.join(["--config-dir", str(folder), "--config-name", "config"])
        raise InputError(
            f"{folder} holds a run with another {changed}. Repeat its settings and files, or choose another output. "
            f"Its own settings are in {saved}."
        )
    if state.get("code_digest") != source_digest() and not (folder / _SUMMARY).exists():
        log.warning("Another version of Branchwise began this run. Its results so far are kept as they are.")
    return state


def _upgraded(identity: dict[str, Any]) -> dict[str, Any]:
    """Migrates a stored run's identity, and drops the digests that a run from before the cue can no longer match."""
    if "cue" not in identity["prompt"]:
        if identity.get("task") == MATH:  # it went into the digest
            identity.pop("plugins", None)
        if identity["verifier"].get("uri") == BUILTIN and identity.get("verifier_digest") == _RECARDED_HEAD:
            del identity["verifier_digest"]
    return migrated(identity)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yields the changed keys among those the earlier run had, so that a release with new settings can resume it."""
    for key, value in before.items():
        if isinstance(value, dict) and isinstance(now.get(key), dict):
            yield from (f"{key}.{inner}" for inner in _changes(value, now[key]))
        elif now.get(key) != value:
            yield key


def _newly_set(before: Mapping[str, Any], section: Any) -> Iterator[str]:
    """Yields the settings that the earlier run's release did not have, and that are no longer at their defaults."""
    for each in fields(section):
        value = getattr(section, each.name)
        if each.name not in before:
            default = each.default if each.default_factory is MISSING else each.default_factory()
            yield from [each.name] if default not in (MISSING, value) else []
        elif is_dataclass(value) and isinstance(before[each.name], dict):
            yield from (f"{each.name}.{inner}" for inner in _newly_set(before[each.name], value))
