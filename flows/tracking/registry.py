"""Verifiers as versions of a registered MLflow model, and the aliases that name the best of them."""

import re
import tempfile
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from random import SystemRandom
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import mlflow
from mlflow.entities import LoggedModelStatus
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from branchwise.engine.credentials import redact
from branchwise.engine.errors import InputError, first_line
from branchwise.engine.files import atomic_write
from branchwise.flows.process.home import home
from branchwise.flows.tracking.connection import (
    MlflowUnavailableError,
    is_unavailable,
    paged,
    reaching,
    registry_scheme,
    tracking_uri,
    waiting_longer,
)
from branchwise.flows.tracking.tracker import PENDING, Tracker, client

CHAMPION, CHAMPION_FP8 = "champion", "champion-fp8"

_URI = re.compile(r"models:/(?P<name>\w[\w .-]*)(?:@(?P<alias>[\w-]+)|/(?P<number>\d{1,9}))")
_TRANSFER_SECONDS = 45
_PROMOTING, _LEASE_SECONDS = "promoting_since", 120  # an older tag was left by a process that was killed
_UNITY_CATALOG = "databricks-uc"
_WITHOUT_ALIASES = {"databricks": "Databricks' workspace registry", "uc": "The open-source Unity Catalog"}
_MISSING, _EXISTING = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"), ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")

_resolved: dict[tuple[str, str], "Version"] = {}


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    tags: Mapping[str, str]
    model_id: str | None = None

    @classmethod
    def of(cls, stored: ModelVersion) -> "Version":
        logged = re.fullmatch(r"models:/(m-\w+)", stored.source or "")
        return cls(stored.name, int(stored.version), stored.tags, logged[1] if logged else None)

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"

    def folder(self) -> Path:
        """Returns the model's folder. Treat it as read-only: it may be the store's own copy."""
        source = self._source
        if (address := urlparse(source)).scheme in ("", "file"):
            return Path(url2pathname(address.path) if address.scheme else source)
        copy = home() / "verifiers" / sha256(f"{tracking_uri()} {source}".encode()).hexdigest()[:16]
        if not copy.exists():
            with atomic_write(copy) as scratch, reaching(), waiting_longer(_TRANSFER_SECONDS):
                scratch.mkdir(0o700)  # an earlier release's gate may hold clients' text
                mlflow.artifacts.download_artifacts(self.uri, dst_path=str(scratch))
        return copy

    @cached_property
    def _source(self) -> str:
        return client().get_model_version_download_uri(self.name, str(self.number))


def resolve(uri: str) -> Version:
    """Resolves a `models:/` URI. In an outage it reuses this process's earlier result, so that a sweep can go on."""
    key = tracking_uri(), uri
    if not (key in _resolved and is_unavailable()):
        try:
            _resolved[key] = _look_up(uri)
        except MlflowUnavailableError as error:
            if key not in _resolved:
                raise MlflowUnavailableError(f"Cannot resolve {uri}. {error.cause}") from None
    return _resolved[key]


def _look_up(uri: str) -> Version:
    if not (parts := _URI.fullmatch(uri)):
        raise InputError(f"Cannot read {uri}. Write models:/NAME@ALIAS or models:/NAME/VERSION.")
    registry = Registry(parts["name"])
    if found := registry.aliased(parts["alias"]) if parts["alias"] else registry.numbered(int(parts["number"])):
        return found
    if not (versions := registry.versions()):
        raise InputError(f"No verifier is registered as {registry.name}. Run `branchwise train-prm`, or set its uri.")
    remedy = "Run `branchwise quantize`" if parts["alias"] == CHAMPION_FP8 else "Train one that passes the gate"
    raise InputError(f"{uri} names no version. {remedy}, or choose one such as {versions[0].uri}.")


def check_can_register(run: Tracker, name: str | None = None) -> None:
    """Raises now what the store would raise when a verifier has been trained, to be registered as `name`."""
    if name and registry_scheme() == _UNITY_CATALOG:
        try:
            Registry(name).create()
        except MlflowException as error:
            cause = redact(first_line(error)).rstrip(".")
            raise InputError(f"Unity Catalog refuses {name}: {cause}. Check its schema, and your privileges.") from None
    if PENDING.fullmatch(run.run_id):
        return
    try:
        client().list_artifacts(run.run_id)
    except MlflowUnavailableError:
        pass  # it may be back in time
    except Exception as error:  # each artifact store fails in its own way
        cause = redact(first_line(error)).rstrip(".")
        raise InputError(
            f"MLflow's artifact store cannot be used: {cause}. Check its client, such as boto3, and credentials."
        ) from None


def find(verifier_id: str) -> Version | None:
    """Returns the version that a stored verifier was registered as, under any name, if the registry can search tags."""
    searchable = verifier_id.isalnum() and registry_scheme() != _UNITY_CATALOG
    found = searchable and client().search_model_versions(f"tags.verifier_id = '{verifier_id}'")
    return Version.of(found[0]) if found else None


@contextmanager
def _unless(codes: Container[str]) -> Iterator[None]:
    """Suppresses MLflow's errors with one of these codes."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


@dataclass(frozen=True)
class Registry:
    name: str

    def __post_init__(self) -> None:
        if (scheme := registry_scheme()) in _WITHOUT_ALIASES:
            raise InputError(
                f"{_WITHOUT_ALIASES[scheme]} has no aliases, so it can hold no @{CHAMPION}. "
                f"Set MLFLOW_REGISTRY_URI to {_UNITY_CATALOG}, or to an MLflow server."
            )
        if scheme == _UNITY_CATALOG and not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", self.name):
            raise InputError(f"A name in Unity Catalog is CATALOG.SCHEMA.MODEL, not {self.name}. Set registry.name.")

    def create(self) -> None:
        with _unless(_EXISTING):
            client().create_registered_model(self.name)

    def versions(self) -> list[Version]:
        """Returns the versions, newest first."""
        found: list[Any] = []
        with _unless(_MISSING):
            found += paged(partial(client().search_model_versions, f"name = '{self.name}'"))
        if registry_scheme() == _UNITY_CATALOG:  # its search gives no tags
            found = [client().get_model_version(self.name, each.version) for each in found]
        return sorted(map(Version.of, found), key=lambda version: -version.number)

    def numbered(self, number: int) -> Version | None:
        with _unless(_MISSING):
            return Version.of(client().get_model_version(self.name, str(number))) if number > 0 else None
        return None

    def aliased(self, alias: str) -> Version | None:
        with _unless(_MISSING):
            return self.numbered(int(client().get_registered_model(self.name).aliases.get(alias, 0)))
        return None

    def add(
        self,
        folder: Path,
        run: Tracker,
        tags: Mapping[str, str],
        description: str,
        config: Mapping[str, Any] | None = None,
    ) -> Version:
        """Registers a new version, with no alias. `run` holds its metrics, and `config` is for `write_flavor`."""
        from branchwise.flows.tracking.pyfunc import write_flavor  # it loads torch, which the gateway must not

        for earlier in self.versions():
            if earlier.tags.get("verifier_id") == tags["verifier_id"]:  # by this same run, before it was interrupted
                return earlier
        experiment_id, run_id = run.ids()
        model = client().create_logged_model(experiment_id, re.sub(r"\W", "-", self.name), run_id)
        with waiting_longer(_TRANSFER_SECONDS), tempfile.TemporaryDirectory(prefix="branchwise-") as flavor:
            write_flavor(Path(flavor), folder, config or {})
            for files in (str(folder), flavor):
                client().log_model_artifacts(model.model_id, files)
        client().finalize_logged_model(model.model_id, LoggedModelStatus.READY)
        self.create()
        details: dict[str, Any] = {"tags": dict(tags), "description": description, "model_id": model.model_id}
        return Version.of(client().create_model_version(self.name, f"models:/{model.model_id}", run_id, **details))

    def record_verdict(self, version: Version, passed: bool, reason: str) -> None:
        client().set_model_version_tag(self.name, str(version.number), "gate", "passed" if passed else "refused")
        client().update_model_version(self.name, str(version.number), reason)

    def promote(self, version: Version, beaten: Version | None) -> bool:
        """Makes `version` the champion. Returns False if `beaten`, the gate's baseline, has since lost the alias."""
        with self._promoting(version):
            current = self.aliased(CHAMPION)
            if (current and current.number) not in (beaten and beaten.number, version.number):
                return False
            if current and current.number != version.number:
                client().set_model_version_tag(self.name, str(version.number), "replaces", str(current.number))
            self._set_champion(version)
            return True

    @contextmanager
    def _promoting(self, version: Version) -> Iterator[None]:
        """A lock across machines, since MLflow cannot compare and set an alias.

        Each contender tags its version and then looks for other tags, so two cannot both miss each other.
        """
        while True:
            client().set_model_version_tag(self.name, str(version.number), _PROMOTING, str(time.time()))
            try:
                others = (each.tags.get(_PROMOTING, 0) for each in self.versions() if each.number != version.number)
                if all(time.time() - float(since) > _LEASE_SECONDS for since in others):
                    yield
                    return
            finally:
                client().delete_model_version_tag(self.name, str(version.number), _PROMOTING)
            time.sleep(SystemRandom().uniform(0.1, 2))

    def roll_back(self) -> tuple[Version, Version]:
        """Returns the old champion and the new one."""
        current = resolve(f"models:/{self.name}@{CHAMPION}")
        if (previous := self.numbered(int(current.tags.get("replaces", 0)))) is None:
            raise InputError(f"{current.uri} replaced no champion that still exists, so there is none to go back to.")
        self._set_champion(previous)
        return current, previous

    def align_fp8(self) -> Version | None:
        """Points @champion-fp8 at the champion's newest FP8 child that passed the gate, or removes the alias."""
        champion = self.aliased(CHAMPION)
        wanted = {"precision": "fp8", "gate": "passed", "parent": champion and champion.uri}
        child = next((version for version in self.versions() if wanted.items() <= version.tags.items()), None)
        if child:
            client().set_registered_model_alias(self.name, CHAMPION_FP8, str(child.number))
        elif self.aliased(CHAMPION_FP8):
            client().delete_registered_model_alias(self.name, CHAMPION_FP8)
        return child

    def _set_champion(self, version: Version) -> None:
        client().set_registered_model_alias(self.name, CHAMPION, str(version.number))
        self.align_fp8()
