"""The disk cache of compiled code."""

import multiprocessing
import os
import resource
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from fp4kit.backends.triton import convert
from fp4kit.backends.triton.compiler import compile_kernel
from fp4kit.runtime import cache

CONTENT = bytes(range(256)) * 4096


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path / "new" / "folder"))
    return cache.directory()


@contextmanager
def read_only(folder):
    """Permissions do not bind root, who therefore becomes another user."""
    user = os.geteuid()
    os.chmod(folder, 0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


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


def test_an_entry_under_another_name_is_rebuilt(folder):
    for inputs in "one", "two":
        cache.load_or_build("kernel", inputs, inputs.encode)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert [cache.load_or_build("kernel", inputs, inputs.encode) for inputs in ("one", "two")] == [
        b"one",
        b"two",
    ]


def test_a_read_only_folder_serves_what_it_has_and_warns_of_the_rest(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        monkeypatch.setenv("FP4KIT_CACHE_DIR", folder)
        cache.load_or_build("kernel", "old", lambda: CONTENT)
        with read_only(folder):
            assert cache.load_or_build("kernel", "old", never_built) == CONTENT
            with pytest.warns(RuntimeWarning, match="Permission denied.*FP4KIT_CACHE_DIR"):
                assert cache.load_or_build("kernel", "new", lambda: b"new") == b"new"
        assert len(os.listdir(folder)) == 1


def test_a_folder_that_fills_up_midway_keeps_no_part_of_the_entry(folder):
    cache.load_or_build("kernel", "old", lambda: b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(RuntimeWarning, match="cannot write to its kernel cache"), ExitStack() as restore:  # noqa: PT031
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(CONTENT) // 2, limits[1]))
        restore.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        assert cache.load_or_build("kernel", "new", lambda: CONTENT) == CONTENT
    assert len(list(folder.iterdir())) == 1
    assert cache.load_or_build("kernel", "old", never_built) == b"old"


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
    with multiprocessing.get_context("fork").Pool(8) as pool:
        assert all(pool.map(all_entries_are_whole, range(8), chunksize=1))
    assert [entry.suffix for entry in folder.iterdir()] == [".bin"] * 20


@pytest.fixture
def compile_with_triton(tmp_path, monkeypatch):
    """Gives the code of a small kernel, by way of a cache in `tmp_path / "cache"`."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: compile_kernel(next(iter(convert.kernels())), "sm_80").asm["ptx"]


def truncate(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize("trouble", ["damaged", "unwritable"])
def test_trouble_with_tritons_own_cache_names_it(tmp_path, compile_with_triton, trouble):
    if trouble == "unwritable":
        (tmp_path / "cache").touch()
    else:
        compile_with_triton()
        # No version of Triton recovers from damaged metadata that a whole index leads to.
        truncate(path for path in tmp_path.rglob("*.json") if not path.name.startswith("__grp__"))
    with pytest.raises(RuntimeError, match=f"{tmp_path}/cache is damaged.*TRITON_CACHE_DIR"):
        compile_with_triton()


def test_a_damaged_index_in_tritons_cache_is_rebuilt_or_named(tmp_path, compile_with_triton):
    """Triton 3.6 raises, while 3.8 and later count it as a miss and compile again."""
    expected = compile_with_triton()
    (index,) = tmp_path.rglob("__grp__*.json")
    truncate([index])
    try:
        outcome = compile_with_triton()
    except RuntimeError as error:
        outcome = str(error)
    assert outcome == expected or f"{tmp_path}/cache is damaged" in outcome
