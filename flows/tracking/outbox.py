"""An outbox of MLflow calls: they queue on disk during an outage, and any process later replays them in order."""

import logging
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from branchwise.engine.credentials import redact
from branchwise.engine.errors import first_line
from branchwise.engine.files import atomic_write, read_document, write_document
from branchwise.flows.tracking.connection import (
    MlflowUnavailableError,
    connection,
    is_unavailable,
    reaching,
    store_folder,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PATIENCE = 15  # seconds to wait for another process that is delivering
_CALL, _FILES = "call.json", "files"


@dataclass(frozen=True)
class Call:
    """An MLflow call. It must be idempotent: a process can die, or a response be lost, after the server has acted."""

    run: str
    kind: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    files: Sequence[Path] = ()


class Outbox:
    """Each waiting call is a folder, `TIME-RUN-KIND`, with copies of its files."""

    def __init__(self, make: Callable[[Call], None]) -> None:
        self._make = make
        self._last = 0
        self._delivering = False
        self._refused: set[Path] = set()  # rejected calls: they block no other, and the next command retries them
        self._warned: set[object] = set()

    @property
    def folder(self) -> Path:
        return store_folder() / "outbox"

    def waiting(self, run: str = "*", kind: str = "*") -> list[Path]:
        return sorted(self.folder.glob(f"[0-9]*-{run}-{kind}"))

    def send(self, call: Call, strict: bool = False) -> None:
        """Makes the call, or queues it. If `strict`, an immediate rejection is raised."""
        if not is_unavailable() and self.deliver():
            try:
                with reaching():
                    self._make(call)
                return
            except MlflowUnavailableError as error:
                self._warn_of_outage(error)
            except Exception as error:  # each artifact store fails in its own way
                if strict:
                    raise
                self._set_aside(self._keep(call), error)
                return
        self._keep(call)

    def deliver(self, patience: float = 0) -> bool:
        """Replays the queued calls, one process at a time. Returns whether a new call can now be made directly."""
        if self._delivering:
            return False
        if not self._due():
            return True
        self._delivering = True
        try:
            with FileLock(self.folder / ".lock", timeout=patience):
                while due := self._due():
                    for entry in due:
                        self._deliver(entry)
        except Timeout:
            return False
        except MlflowUnavailableError as error:
            self._warn_of_outage(error)
            return False
        finally:
            self._delivering = False
        self._warned.discard(self.folder)
        if not self.waiting():
            log.info("MLflow now has what was waiting for it.")
        return True

    def reach(self) -> None:
        """Connects and delivers. Raises if the store is misconfigured, and only warns if it is unavailable."""
        try:
            connection()
        except MlflowUnavailableError as error:
            self._warn_of_outage(error)
        else:
            self.deliver()

    def drop(self, entry: Path) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(entry.rename(entry.with_name(f".{entry.name}")))  # so it is never seen half deleted

    def _due(self) -> list[Path]:
        return [entry for entry in self.waiting() if entry not in self._refused]

    def _keep(self, call: Call) -> Path:
        self._last = max(time.time_ns(), self._last + 1)
        entry = self.folder / f"{self._last:020}-{call.run}-{call.kind}"
        with atomic_write(entry) as scratch:
            write_document(scratch / _CALL, FORMAT_VERSION, {"run": call.run, "kind": call.kind, "fields": call.fields})
            for file in call.files:
                with atomic_write(scratch / _FILES / file.name) as copy:
                    shutil.copyfile(file, copy)
        return entry

    def _deliver(self, entry: Path) -> None:
        try:
            with reaching():
                self._make(
                    Call(**read_document(entry / _CALL, FORMAT_VERSION), files=sorted(entry.glob(f"{_FILES}/*")))
                )
        except MlflowUnavailableError:
            raise
        except Exception as error:
            if entry.exists():
                self._set_aside(entry, error)
        else:
            self.drop(entry)

    def _set_aside(self, entry: Path, error: Exception) -> None:
        self._refused.add(entry)
        if (run := entry.name.split("-")[1]) not in self._warned:
            self._warned.add(run)
            cause, kept = redact(first_line(error)).rstrip("."), self.folder / f"*-{run}-*"
            log.warning(
                "Part of a run is not in MLflow: %s. Each command tries again, until you delete %s", cause, kept
            )

    def _warn_of_outage(self, error: MlflowUnavailableError) -> None:
        if self.folder not in self._warned:
            self._warned.add(self.folder)
            log.warning(
                "%s. The work goes on, and is logged when it is back, by this command or the next.", error.cause
            )
