"""A full disk, or a damaged journal, ends in one message with the path."""

import shutil
import sqlite3
from pathlib import Path

import pytest

from branchwise.engine.errors import InputError
from branchwise.engine.files import atomic_write
from branchwise.engine.journal import Journal
from branchwise.flows.process.home import home
from branchwise.flows.process.signals import as_command


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
def test_a_write_to_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    (path := tmp_path / "kept.json").write_text("old")
    with (
        pytest.raises(SystemExit, match=r"No space left.*kept\.json|kept\.json.*No space"),
        as_command(),
        atomic_write(path),
    ):
        Path("/dev/full").write_text("new")
    assert path.read_text() == "old"


def test_a_full_journal_keeps_what_it_holds(tmp_path):
    with Journal(tmp_path / "progress.db") as journal:
        journal.put(0, "kept")
        journal._db.execute("PRAGMA max_page_count = 2")
        with pytest.raises(InputError, match=r"progress\.db \(database or disk is full\)"):
            journal.put(1, "x" * 100_000)
        assert list(journal.entries()) == [("kept", None)]


def test_a_librarys_own_error_on_a_full_disk_names_the_home(monkeypatch):
    full = shutil.disk_usage(home())._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(SystemExit, match=f"The disk that holds {home()} is full"), as_command():
        raise sqlite3.OperationalError("disk I/O error")


@pytest.mark.process
def test_a_journal_that_is_damaged_past_its_header_is_named(run, tmp_path):
    run("evaluate", "out")
    (tmp_path / "out/summary.json").unlink()
    journal = tmp_path / "out/progress.db"
    journal.write_bytes(journal.read_bytes()[:4096].ljust(journal.stat().st_size, b"x"))
    with pytest.raises(SystemExit, match=r"out/progress\.db is damaged"):
        run("evaluate", "out")
