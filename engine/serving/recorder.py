"""Keeps served trees, and the feedback on them, in rotating files that only their owner can read."""

import asyncio
import json
import logging
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from branchwise.engine.errors import WorkerError, first_line

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_FILES = 8  # that a series is split into, so that rotation drops an eighth of it
_MOST_WAITING = 1024  # searches, for a slow disk
_RETRY_SECONDS = 60


class Recorder:
    """A thread does all the reading and writing, in order, so the disk never holds up a reply.

    Half of the room is for searches. The other half is for those with feedback, which so outlast the rest.
    """

    def __init__(self, folder: Path, megabytes: float) -> None:
        self._folder, self._thread = folder, ThreadPoolExecutor(1, "recorder")
        self._searches, self._feedback = _Series(folder, "searches"), _Series(folder, "feedback")
        self.resize(megabytes)
        self._places: dict[Path, dict[str, int]] = {}  # the offset of each search, by its file and its key
        self._room, self._resumes = threading.Semaphore(_MOST_WAITING), 0.0
        self._thread.submit(self._index)

    def resize(self, megabytes: float) -> None:
        self._searches.most = self._feedback.most = megabytes * 2**20 / 2

    def add(self, identifier: str, first_index: int, search: Mapping[str, Any]) -> None:
        """Returns at once. `first_index` is that of the search's first choice in the reply."""
        if self._room.acquire(blocking=False):
            row = {"id": identifier, "first_index": first_index, "time": int(time.time()), **search}
            self._thread.submit(self._add, row).add_done_callback(lambda _: self._room.release())

    async def find(self, identifier: str, index: int) -> dict[str, Any] | None:
        return await asyncio.wrap_future(self._thread.submit(self._find, _key(identifier, index)))

    async def add_feedback(self, row: Mapping[str, Any]) -> None:
        if not await asyncio.wrap_future(self._thread.submit(self._write, self._feedback, row)):
            raise WorkerError("The feedback cannot be written to the server's disk.")

    def _add(self, row: Mapping[str, Any]) -> None:
        if place := self._write(self._searches, row):
            self._note(row, *place)
            for dropped in self._places.keys() - self._searches.sizes.keys():
                del self._places[dropped]

    def _write(self, series: "_Series", row: Mapping[str, Any]) -> tuple[Path, int] | None:
        if time.monotonic() < self._resumes:
            return None
        try:
            return series.append(json.dumps({"format_version": FORMAT_VERSION, **row}).encode() + b"\n")
        except OSError as error:
            self._resumes = time.monotonic() + _RETRY_SECONDS
            cause = error.strerror or first_line(error)
            log.warning("Recording to %s has stopped: %s. Serving goes on, and it is tried again.", self._folder, cause)
            return None

    def _note(self, row: Mapping[str, Any], path: Path, offset: int) -> None:
        keys = (_key(row["id"], row["first_index"] + number) for number in range(len(row["choices"])))
        self._places.setdefault(path, {}).update(dict.fromkeys(keys, offset))

    def _find(self, key: str) -> dict[str, Any] | None:
        for path, offsets in self._places.items():
            if key in offsets:
                with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
                    file.seek(offsets[key])
                    row: dict[str, Any] = json.loads(file.readline())
                    return row if key.startswith(f"{row['id']}/") else None  # someone may have emptied the file
        return None

    def _index(self) -> None:
        """Finds the searches of earlier starts, so that feedback can follow a restart."""
        for series in (self._searches, self._feedback):
            series.scan()
        for path in self._searches.sizes:
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    with suppress(ValueError):  # a line that a crash cut short
                        self._note(json.loads(line), path, offset)
                    offset += len(line)


class _Series:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self.most = 0.0  # bytes
        self.sizes: dict[Path, int] = {}  # oldest first
        self._current: Path | None = None

    def scan(self) -> None:
        self.sizes = {path: path.stat().st_size for path in sorted(self._folder.glob(f"{self._name}-*.jsonl"))}

    def append(self, line: bytes) -> tuple[Path, int] | None:
        """Returns the file and the offset, or None for a line that is longer than the whole series may be."""
        if len(line) > self.most:
            return None
        while sum(self.sizes.values()) + len(line) > self.most:
            oldest = next(iter(self.sizes))
            oldest.unlink(missing_ok=True)
            del self.sizes[oldest]
        path, self._current = self._current, None  # after a failure, nothing follows the part of a line
        if path is None or not path.exists() or self.sizes[path] + len(line) > self.most / _FILES:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            path = self._folder / f"{self._name}-{time.time_ns()}.jsonl"
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            offset = file.tell()
            self.sizes[path] = offset + len(line)
            file.write(line)
        self._current = path
        return path, offset


def _key(identifier: str, index: int) -> str:
    return f"{identifier}/{index}"
