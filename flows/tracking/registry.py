"""Verifiers as versions of a registered MLflow model, and the aliases that name the best of them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import mlflow
from mlflow.entities import LoggedModelStatus
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write
from branchwise.flows.process.home import home
from branchwise.flows.tracking.connection import (
    MlflowUnavailableError,
    is_unavailable,
    reaching,
    tracking_uri,
    waiting_longer,
)
from branchwise.flows.tracking.tracker import Tracker, client

CHAMPION, CHAMPION_FP8 = "champion", "champion-fp8"

_URI = re.compile(r"models:/(?P<name>\w[\w .-]*)(?:@(?P<alias>[\w-]+)|/(?P<number>\d{1,9}))")
_TRANSFER_SECONDS = 45

_resolved: dict[tuple[str, str], "Version"] = {}


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    tags: Mapping[str, str]

    @classmethod
    def of(cls, stored: ModelVersion) -> "Version":
        return cls(stored.name, int(stored.version), stored.tags)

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
                scratch.mkdir()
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


def find(verifier_id: str) -> Version | None:
    """Returns the version that a stored verifier was registered as, under any name."""
    found = verifier_id.isalnum() and client().search_model_versions(f"tags.verifier_id = '{verifier_id}'")
    return Version.of(found[0]) if found else None


@dataclass(frozen=True)
class Registry:
    name: str

    def versions(self) -> list[Version]:
        """Returns the versions, newest first."""
        found = client().search_model_versions(f"name = '{self.name}'", order_by=["version_number DESC"])
        return [Version.of(version) for version in found]

    def numbered(self, number: int) -> Version | None:
        return next((version for version in self.versions() if version.number == number), None)

    def aliased(self, alias: str) -> Version | None:
        try:
            number = client().get_registered_model(self.name).aliases.get(alias)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return None if number is None else Version.of(client().get_model_version(self.name, str(number)))

    def add(self, folder: Path, run: Tracker, tags: Mapping[str, str], description: str) -> Version:
        """Registers a new version, with no alias. `run` holds its config and its metrics."""
        if earlier := find(tags["verifier_id"]):  # registered by this same run, before it was interrupted
            return earlier
        experiment_id, run_id = run.ids()
        model = client().create_logged_model(experiment_id, re.sub(r"\W", "-", self.name), run_id)
        with waiting_longer(_TRANSFER_SECONDS):
            client().log_model_artifacts(model.model_id, str(folder))
        client().finalize_logged_model(model.model_id, LoggedModelStatus.READY)
        try:
            client().create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        details: dict[str, Any] = {"tags": dict(tags), "description": description, "model_id": model.model_id}
        return Version.of(client().create_model_version(self.name, f"models:/{model.model_id}", run_id, **details))

    def promote(self, version: Version, beaten: Version | None) -> bool:
        """Makes `version` the champion. Returns False if `beaten`, the gate's baseline, has since lost the alias."""
        current = self.aliased(CHAMPION)
        if (current and current.number) != (beaten and beaten.number):
            return False
        if current and current.number != version.number:
            client().set_model_version_tag(self.name, str(version.number), "replaces", str(current.number))
        self._set_champion(version)
        return True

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
