"""Writes that are whole or absent, and versioned JSON documents."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

from branchwise.engine.errors import InputError, first_line


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        elif path.is_dir():  # a folder cannot be renamed over another
            old = path.rename(scratch.with_name(f"{scratch.name}.old"))
            scratch.rename(path)
            scratch = old
            return
        scratch.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # from a write, which does not know its path
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink(missing_ok=True)


def short_digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@contextmanager
def writing_lines(path: Path, private: bool = False) -> Iterator[Callable[[Any], None]]:
    """Yields a function that adds one value to a JSONL file. Only its owner can read a `private` one."""
    with atomic_write(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        with scratch.open("w", encoding="utf-8") as file:
            yield lambda value: print(json.dumps(value, allow_nan=False), file=file)


def write_document(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": version, **fields})


def read_document(path: Path, version: int) -> dict[str, Any]:
    """The fields of a document that was written in format `version` or an earlier one."""
    try:
        fields = json.loads(path.read_bytes())
        found = int(fields.pop("format_version"))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged, or was not written by Branchwise: {first_line(error)}") from None
    if found > version:
        raise InputError(f"{path} has format {found}, and this release reads up to {version}. Upgrade Branchwise.")
    return dict(fields)


@cache
def source_digest() -> str:
    """Hashes Branchwise's source, to tell apart two states of it that have the same version number."""
    package = Path(__file__).parents[1]
    files = sorted(file for part in ("kernels", "engine", "flows") for file in (package / part).rglob("*.py"))
    return short_digest(b"".join(map(Path.read_bytes, files)))
