import os
import stat
from unittest.mock import Mock

import pytest
import torch

from branchwise.engine import InputError
from branchwise.engine.models import identity
from branchwise.engine.models.cache import DiskCache
from branchwise.engine.models.model import Model
from support.forks import forked_logits, settings
from support.models import save_tiny

MEGABYTE = {"odd": torch.ones(3), "large": torch.ones(2**20, dtype=torch.int8)}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "derived"


def test_a_second_load_neither_checks_nor_reads_nor_builds_the_model(tiny, monkeypatch):
    plain, rounded = forked_logits(tiny), forked_logits(tiny, quantize="int8")
    for step in ("checkpoint.Weights.get", "skeleton.Skeleton"):
        monkeypatch.setattr(f"branchwise.engine.models.{step}", Mock(side_effect=AssertionError))
    assert torch.equal(forked_logits(tiny), plain)
    assert torch.equal(forked_logits(tiny, quantize="int8"), rounded)
    assert not torch.equal(plain, rounded)


def test_damaged_entries_are_made_again(tiny, root):
    expected = forked_logits(tiny)
    sizes = {path: path.stat().st_size for path in root.glob("*/*")}
    for path, size in sizes.items():
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        os.truncate(path, size - 1)
    assert torch.equal(forked_logits(tiny), expected)
    assert {path: path.stat().st_size for path in root.glob("*/*")} == sizes


def test_weights_that_change_during_a_load_are_not_kept_under_the_old_identity(tmp_path, root):
    source = Model.open(folder := save_tiny(tmp_path / "model"))
    save_tiny(folder, seed=1)
    with pytest.raises(InputError, match="changed while it was loading"):
        settings(folder).decoder(source)
    assert not list(root.glob("*/*.safetensors"))


def test_a_large_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_hash", hashed := Mock(wraps=identity._hash))
    (path := tmp_path / "weights").write_bytes(bytes(2**24))
    first = identity.digest_files([path])
    assert (identity.digest_files([path]), hashed.call_count) == (first, 1)
    path.write_bytes(bytes(2**24 - 1) + b"1")
    assert identity.digest_files([path]) != first


def test_the_folders_used_longest_ago_make_room(root, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_CACHE_GB", str(2.5 / 1024))
    for name in "ab":
        DiskCache(name).store(0, MEGABYTE)
    for folder in root.iterdir():
        os.utime(folder, (0, 0))
    kept = DiskCache("a").map(0)
    assert kept["large"].data_ptr() % 64 == 0
    DiskCache("c").store(0, MEGABYTE)
    assert [DiskCache(name).map(0) is not None for name in "abc"] == [True, False, True]
    large = DiskCache("d")
    for key in range(3):
        large.store(key, MEGABYTE)
    assert [large.map(key) is not None for key in range(3)] == [True, True, False]
    assert len(list(root.glob("*/*"))) == 2
    torch.testing.assert_close(kept, MEGABYTE)  # its file has gone


@pytest.mark.parametrize("case", ["off", "shared", "not a folder"])
def test_a_cache_that_cannot_be_used_is_done_without(root, monkeypatch, case):
    DiskCache("a").remember("key", lambda: "stored")
    if case == "off":
        monkeypatch.setenv("BRANCHWISE_CACHE_GB", "0")
    elif case == "shared":
        root.chmod(0o777)
    else:
        monkeypatch.setenv("BRANCHWISE_CACHE", __file__)
    assert [DiskCache("a").remember("key", lambda value=value: value) for value in range(2)] == [0, 1]


def test_a_size_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("BRANCHWISE_CACHE_GB", "lots")
    with pytest.raises(InputError, match="BRANCHWISE_CACHE_GB must be a number"):
        DiskCache("a")
