"""Keeps on disk what is slow to work out from a checkpoint: its hashes, its check and its packed weights.

All of it can be made again, so an entry that is missing or damaged is a miss, and one that cannot be written is left
out. The folders that were used longest ago make room for new entries.
"""

import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write, short_digest

log = logging.getLogger(__name__)

FOLDER_VARIABLE, SIZE_VARIABLE = "BRANCHWISE_CACHE", "BRANCHWISE_CACHE_GB"

_DEFAULT_GB = 20
_SPARE_BYTES = 2**31  # of the disk, which the cache leaves free
_ALIGNMENT = 64  # a cache line: the kernels would otherwise split each load


class DiskCache:
    """One folder of entries. `subject` and the keys are any values that JSON can hold."""

    def __init__(self, *subject: Any) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "branchwise")
        self._root = Path(os.environ.get(FOLDER_VARIABLE) or default, "derived").expanduser()
        self._folder = self._root / _digest(subject)
        self._limit = _size_limit()
        self._enabled = self._limit > 0 and _make_private(self._root)
        self._sizes: dict[Path, int] | None = None  # of each folder, the least recently used first
        with suppress(OSError):
            os.utime(self._folder)

    def remember(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Returns what `compute` returns, or once returned, as JSON gives it back."""
        path = self._folder / f"{_digest(key)}.json"
        if self._enabled:
            with suppress(OSError, ValueError):
                return json.loads(path.read_bytes())
        text = json.dumps(compute())
        self._write(path, text.encode())
        return json.loads(text)

    def map(self, key: Any) -> dict[str, Tensor] | None:
        """Maps stored tensors, copy on write, so that all processes share their memory."""
        if self._enabled:
            with suppress(OSError, SafetensorError):
                return load_file(self._folder / f"{_digest(key)}.safetensors")
        return None

    def store(self, key: Any, tensors: Mapping[str, Tensor]) -> None:
        if not self._enabled:
            return
        data = memoryview(save({name: tensor.contiguous() for name, tensor in tensors.items()}))
        end = 8 + int.from_bytes(data[:8], "little")
        largest = max(tensors, key=lambda name: tensors[name].nbytes)
        start = end + json.loads(bytes(data[8:end]))[largest]["data_offsets"][0]
        header = bytes(data[8:end]) + b" " * (-start % _ALIGNMENT)  # the format lets a header end in spaces
        self._write(self._folder / f"{_digest(key)}.safetensors", len(header).to_bytes(8, "little"), header, data[end:])

    def _write(self, path: Path, *parts: bytes | memoryview) -> None:
        try:
            if self._enabled and self._make_room(sum(map(len, parts))):
                path.parent.mkdir(0o700, exist_ok=True)
                with atomic_write(path) as scratch, scratch.open("wb") as file:
                    scratch.chmod(0o600)
                    file.writelines(parts)
        except OSError as error:
            log.debug("%s was not cached: %s", path, error)

    def _make_room(self, size: int) -> bool:
        if self._sizes is None:
            folders = sorted(self._root.glob("[0-9a-f]" * len(self._folder.name)), key=os.path.getmtime)
            self._sizes = {folder: sum(map(os.path.getsize, folder.iterdir())) for folder in folders}
        own = self._sizes.pop(self._folder, 0)
        fits = own + size <= self._limit and shutil.disk_usage(self._root).free > size + _SPARE_BYTES
        while fits and own + size + sum(self._sizes.values()) > self._limit:
            shutil.rmtree(oldest := next(iter(self._sizes)), ignore_errors=True)  # a process that maps it keeps it
            del self._sizes[oldest]
        self._sizes[self._folder] = own + size * fits
        return fits


@cache
def code_version() -> str:
    """Returns a digest of the code that checks and packs models, so that no entry outlives the code that made it."""
    here = Path(__file__).parent
    files = sorted([*here.glob("*.py"), *here.parents[1].glob("kernels/**/*.py")])
    return short_digest(b"".join([version("transformers").encode(), *(file.read_bytes() for file in files)]))


def _digest(value: Any) -> str:
    return short_digest(json.dumps(value).encode())


def _size_limit() -> float:
    text = os.environ.get(SIZE_VARIABLE) or _DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"{SIZE_VARIABLE} must be a number of GiB, or 0 for no cache, not {text!r}.")


def _make_private(folder: Path) -> bool:
    """Says whether the folder is this user's alone. Whoever can write there decides what a model computes."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
