"""Results kept one by one as they come, so that an interrupted run loses none of them."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from branchwise.engine.errors import InputError

_FORMAT_VERSION = 1


class Journal:
    """Maps a problem's position to a JSON value and optional bytes. Use it inside `with`."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        with self._explaining():
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.text_factory = bytes  # so that damaged text fails in the JSON parser, like any other damage
            if self._db.execute("PRAGMA user_version").fetchone()[0] > _FORMAT_VERSION:
                raise InputError(f"{path} was written by a later release. Upgrade Branchwise.")
            self._db.execute("CREATE TABLE IF NOT EXISTS entries (position INTEGER PRIMARY KEY, value TEXT, data BLOB)")
            self._db.execute(f"PRAGMA user_version = {_FORMAT_VERSION}")

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def put(self, position: int, value: Any, data: bytes | None = None) -> None:
        with self._explaining():
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?)", (position, json.dumps(value), data))

    def get(self, position: int) -> Any:
        with self._explaining():
            (value,) = self._db.execute("SELECT value FROM entries WHERE position = ?", (position,)).fetchone()
            return json.loads(value)

    def data(self, position: int) -> bytes:
        with self._explaining():
            (data,) = self._db.execute("SELECT data FROM entries WHERE position = ?", (position,)).fetchone()
            return bytes(data or b"")

    def positions(self) -> set[int]:
        with self._explaining():
            return {position for (position,) in self._db.execute("SELECT position FROM entries")}

    def entries(self) -> Iterator[tuple[Any, bytes | None]]:
        with self._explaining():
            for value, data in self._db.execute("SELECT value, data FROM entries ORDER BY position"):
                yield json.loads(value), data

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # the file may be sound, and hold hours of work
            remedy = "Check that it is writable and the disk has room, and resume the run"
            raise InputError(f"Cannot use {self._path} ({error}). {remedy}.") from None
        except (sqlite3.DatabaseError, json.JSONDecodeError, UnicodeError) as error:
            raise InputError(f"{self._path} is damaged ({error}). Delete it to start this run again.") from None
