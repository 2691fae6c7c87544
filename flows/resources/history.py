"""The releases that a deployment has served, kept in its folder for the gateway that follows a restart."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from branchwise.engine.errors import InputError
from branchwise.engine.files import read_document, short_digest, write_document
from branchwise.engine.serving.admin import Deployed
from branchwise.flows.config.stored import migrated
from branchwise.flows.resources.worker_needs import WORKER, gpus

_FILE, _FORMAT_VERSION = "releases.json", 2


def save_releases(folder: Path, history: Sequence[Deployed]) -> None:
    """Stores them oldest first, without the keys that their workers were given."""
    releases = list(map(asdict, history))
    for each in releases:
        del each["release"]["launch"]["secrets"]
    write_document(folder / _FILE, _FORMAT_VERSION, {"releases": releases})


def load_releases(folder: Path, secrets: Mapping[str, str]) -> list[Deployed]:
    """Returns them with these keys for their workers."""
    if not (folder / _FILE).exists():
        raise InputError(f"No release has been served from {folder}. Check serve.port, or run `branchwise deploy`.")
    releases = read_document(folder / _FILE, _FORMAT_VERSION)["releases"]
    for each in releases:
        _upgrade(each["release"])
        each["release"]["launch"] |= {"module": WORKER, "secrets": secrets}
    return TypeAdapter(list[Deployed]).validate_python(releases)


def _upgrade(release: dict[str, Any]) -> None:
    """Format 1 has no digest, and keeps the pins inside the config."""
    if "release" in (config := migrated(release["launch"]["config"])):
        release |= {"digest": short_digest(json.dumps(release).encode()), "task": config["task"].get("_target_")}
        release["launch"] |= {"pins": config.pop("release"), **gpus(config)}
