"""The disk cache of compiled code."""

import multiprocessing
from pathlib import Path

import pytest

from fp4kit.runtime import cache

CONTENT = bytes(range(256)) * 4096


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path / "new" / "folder"))
    return cache.directory()


def never_built():
    raise AssertionError("the entry should have been cached")


def test_an_entry_is_built_once_for_its_inputs(folder):
    assert cache.load_or_build("kernel", "one", lambda: b"first") == b"first"
    assert cache.load_or_build("kernel", "two", lambda: b"second") == b"second"
    assert cache.load_or_build("kernel", "one", never_built) == b"first"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.load_or_build("kernel", "inputs", lambda: CONTENT)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load_or_build("kernel", "inputs", lambda: CONTENT) == CONTENT
    assert cache.load_or_build("kernel", "inputs", never_built) == CONTENT


def test_an_unusable_folder_warns_and_still_builds(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="FP4KIT_CACHE_DIR"):
        assert cache.load_or_build("kernel", "inputs", lambda: CONTENT) == CONTENT


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.delenv("FP4KIT_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache.directory() == Path("/caches/fp4kit")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == Path.home() / ".cache" / "fp4kit"


def all_entries_are_whole(_):
    return all(cache.load_or_build("kernel", str(entry), lambda: CONTENT) == CONTENT for entry in range(20))


@pytest.mark.filterwarnings("ignore:.*fork")  # the children use no thread of their parent
def test_processes_racing_on_an_empty_cache(folder):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert all(pool.map(all_entries_are_whole, range(4), chunksize=1))
    assert [entry.suffix for entry in folder.iterdir()] == [".bin"] * 20
