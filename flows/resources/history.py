"""The releases that a deployment has served, kept in its folder for the gateway that follows a restart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from branchwise.engine.errors import InputError
from branchwise.engine.files import read_document, write_document
from branchwise.engine.serving.admin import Deployed

_FILE, _FORMAT_VERSION = "releases.json", 1


def save_releases(folder: Path, history: Sequence[Deployed]) -> None:
    """Stores them oldest first, without the keys that their workers were given."""
    releases = [
        {
            "release": replace(each.release, launch=replace(each.release.launch, secrets={})).to_fields(),
            "note": each.note,
        }
        for each in history
    ]
    write_document(folder / _FILE, _FORMAT_VERSION, {"releases": releases})


def load_releases(folder: Path, secrets: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns them with these keys for their workers."""
    if not (folder / _FILE).exists():
        raise InputError(f"No release has been served from {folder}. Check serve.port, or run `branchwise deploy`.")
    releases: list[dict[str, Any]] = read_document(folder / _FILE, _FORMAT_VERSION)["releases"]
    for each in releases:
        each["release"]["launch"]["secrets"] = dict(secrets)
    return releases
