"""Output appears whole or not at all, and replaces nothing unasked."""

import errno
import itertools
import os
import shutil
import signal
import stat

import folders
import pytest
from folders import DATA, contents
from safetensors import SafetensorError

import fp4kit
from fp4kit.checkpoints.files import shard_writer

pytest.importorskip("transformers")
SOURCE = DATA / "ct_nvfp4"


def convert(out, *options, source=SOURCE):
    return folders.run("convert", source, out, "--to", "modelopt", *options)


@pytest.fixture(params=["new", "empty", "checkpoint", "cwd"])
def out(request, tmp_path, monkeypatch):
    if request.param == "empty":
        (tmp_path / "out").mkdir()
    elif request.param != "new":
        folders.copy("ct_mixed", tmp_path / "out")
    if request.param == "cwd":
        monkeypatch.chdir(tmp_path / "out")
    return tmp_path / "out"


def tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_whole(out, tmp_path_factory):
    assert convert(fresh := tmp_path_factory.mktemp("fresh")).exit_code == 0
    assert convert(out, "--overwrite").exit_code == 0
    assert contents(out) == contents(fresh)
    assert os.listdir(out.parent) == ["out"]
    assert os.path.isdir(os.getcwd())
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1


@pytest.mark.parametrize(
    "error", [SafetensorError("No space left on device"), OSError(errno.ENOSPC, "No space left on device")]
)
def test_full_disk(out, error, monkeypatch):
    before, save_file, saved = tree(out.parent), shard_writer.save_file, []

    def fill(*arguments):
        saved.append(save_file(*arguments))
        raise error

    monkeypatch.setattr(shard_writer, "save_file", fill)
    result = convert(out, "--overwrite")
    assert (result.exit_code, "No space left" in result.stderr) == (1, True)
    assert f"{out} is not written, and nothing is changed" in result.stderr
    with pytest.raises(OSError, match="No space left"):
        fp4kit.save_model(folders.load(SOURCE), out, overwrite=True, shard_bytes=10_000)
    assert len(saved) == 2
    assert tree(out.parent) == before


@pytest.mark.parametrize("step", ["shutil.copyfile", "fp4kit.checkpoints.writer.write_json", "os.fsync"])
def test_disk_that_fills_at_another_step(step, out, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = tree(out.parent)
    monkeypatch.setattr(step, fill)
    result = convert(out, "--overwrite")
    assert (result.exit_code, f"{out} is not written" in result.stderr) == (1, True), result.stderr
    assert tree(out.parent) == before


def test_stop_after_each_rename(out, monkeypatch):
    """Ctrl-C is raised there, and a copy of the folders shows what a kill would have left."""
    root, rename = out.parent, os.rename
    kept = root.with_name(f"{root.name}-killed")
    folders.succeed("convert", SOURCE, fresh := kept / "fresh", "--to", "modelopt")
    before, old, states = tree(root), contents(out) if out.exists() else {}, []

    def interrupt(origin, destination):
        rename(origin, destination)
        if next(renames) == len(states):
            states.append(shutil.copytree(root, kept / str(len(states))))
            monkeypatch.setattr(os, "rename", rename)
            raise KeyboardInterrupt

    while not out.exists() or contents(out) != contents(fresh):
        assert tree(root) == before
        renames = itertools.count()
        monkeypatch.setattr(os, "rename", interrupt)
        assert convert(out, "--overwrite").exit_code == 128 + signal.SIGINT

    for state in states:
        for draft in list(state.rglob(".fp4kit-partial-*")):
            shutil.rmtree(draft)
        shown = {file.name: file.read_bytes() for file in state.glob("out/*") if file.is_file()}
        waiting = {
            file.name: file.read_bytes() for file in state.glob("**/fp4kit-replaced-*/**/*") if file.is_file()
        }
        assert shown == contents(fresh) or shown | waiting == old or waiting == old
        assert "config.json" not in shown or shown in (old, contents(fresh))
        rerun = convert(state / "out", "--overwrite")
        assert rerun.exit_code == 0, rerun.stderr
        assert "the old files" in rerun.stderr or not waiting
        assert sum(file.is_file() for file in state.rglob("*")) == len(waiting) + len(contents(fresh))


def test_old_checkpoint_that_cannot_be_moved_back(tmp_path, monkeypatch):
    before, rename = contents(out := folders.copy("ct_mixed", tmp_path / "out")), os.rename

    def refuse(origin, destination):
        if destination == out:
            raise OSError(errno.EIO, "Input/output error", str(origin))
        rename(origin, destination)

    monkeypatch.setattr(os, "rename", refuse)
    result = convert(out, "--overwrite")
    (kept,) = tmp_path.glob("fp4kit-replaced-*/out")
    assert (result.exit_code, str(kept) in result.stderr, contents(kept)) == (1, True, before)


def test_failure_of_the_last_rename(out, monkeypatch):
    before, rename = tree(out.parent), os.rename

    def refuse(origin, destination):
        if str(origin).endswith(("new", os.path.join("new", "config.json"))):
            raise OSError(errno.EIO, "Input/output error")
        rename(origin, destination)

    monkeypatch.setattr(os, "rename", refuse)
    assert convert(out, "--overwrite").exit_code == 1
    assert tree(out.parent) == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda own: own.name)
def test_request_to_stop(number, tmp_path, monkeypatch):
    previous = signal.signal(number, signal.default_int_handler)  # so that a fault cannot end pytest
    monkeypatch.setattr(shard_writer, "save_file", lambda *_: signal.raise_signal(number))
    try:
        result = convert(tmp_path / "out")
    finally:
        signal.signal(number, previous)
    assert (result.exit_code, "Stopped" in result.stderr) == (128 + number, True)
    assert os.listdir(tmp_path) == []


def test_kill_leaves_the_old_checkpoint(tmp_path):
    before = contents(out := folders.copy("ct_mixed", tmp_path / "out"))
    code = """
import signal, sys
sys.modules["transformers"] = None  # converting needs none
from fp4kit import cli
from fp4kit.checkpoints.files import shard_writer
save_file = shard_writer.save_file
shard_writer.save_file = lambda *arguments: (save_file(*arguments), signal.raise_signal(signal.SIGKILL))
cli.main()
"""
    result = folders.python(code, "convert", SOURCE, out, "--to", "quark", "--overwrite")
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert contents(out) == before
    rerun = convert(out, "--overwrite")
    (draft,) = tmp_path.glob(".fp4kit-partial-*")
    assert (rerun.exit_code, draft.name in rerun.stderr) == (0, True)


def test_what_is_never_replaced(tmp_path):
    source = folders.copy("ct_nvfp4", folders.copy("ct_mixed", tmp_path / "outer") / "source")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "file").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = tree(tmp_path)
    for out, said in (
        ("notes", "holds no checkpoint"),
        ("notes/file", "not a folder"),
        ("notes/file/below", "notes/file"),
        ("outer", "replace the source"),
        ("outer/source", "replace the source"),
        ("link", "replace the source"),
    ):
        result = convert(tmp_path / out, "--overwrite", source=source)
        assert (result.exit_code, said in result.stderr) == (1, True), result.stderr
    assert "not empty" in convert(source).stderr
    with pytest.raises(FileExistsError, match="not empty"):
        fp4kit.save_model(folders.load(SOURCE), source)
    assert tree(tmp_path) == before


def test_private_folder_stays_private(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    assert convert(tmp_path / "out").exit_code == 0
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o700


def test_saving_over_the_folder_that_was_loaded(tmp_path):
    model = folders.load(folder := folders.copy("ct_nvfp4", tmp_path / "model"))
    fp4kit.save_model(model, folder, overwrite=True, to="quark")
    for own in model, folders.load(folder):
        folders.assert_gives_logits(own, "ct_nvfp4")
