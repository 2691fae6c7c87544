import sqlite3

import pytest

from branchwise.engine.errors import InputError
from branchwise.engine.journal import Journal


def test_only_a_damaged_journal_is_to_be_deleted(tmp_path, monkeypatch):
    (tmp_path / "damaged.db").write_text("not a database " * 100)
    with pytest.raises(InputError, match="Delete it"):
        Journal(tmp_path / "damaged.db")
    with Journal(tmp_path / "sound.db") as journal:
        journal.put(0, "an hour's work")
    connect = sqlite3.connect  # read-only by its URI, since permissions do not bind root
    monkeypatch.setattr(sqlite3, "connect", lambda path, **more: connect(f"{path.as_uri()}?mode=ro", uri=True, **more))
    with pytest.raises(InputError, match="Check that it is writable"):
        Journal(tmp_path / "sound.db")
