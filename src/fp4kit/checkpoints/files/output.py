"""Writes an output folder through a staging folder, so that it appears whole or not at all."""

import contextlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from .. import dialects
from ..errors import CheckpointError, some_of
from .folder import CONFIG, INDEX, WEIGHTS
from .shard_list import list_shards

_STAGING_PREFIX = ".fp4kit-partial-"
# The old files wait outside the staging folder, so that deleting that folder never loses anything.
_REPLACED_PREFIX = "fp4kit-replaced-"
# The config moves in last, since nothing loads without it. The weights or their index move in first, since
# they mark the folder as a checkpoint that a second run may overwrite.
_MOVE_ORDER = {WEIGHTS: -1, INDEX: -1, CONFIG: 1}


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str], overwrite: bool, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a staging folder to fill, which replaces the target if the block ends without an error."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    for source in sources:
        if Path(os.path.realpath(source)).is_relative_to(target):
            raise ValueError(f"the output {target} would replace the source {source}")
    _check_free(target, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)

    def finish(staging: Path) -> None:
        _check_free(target, overwrite)
        _replace(target, staging, lambda old: True)

    yield from _staged(target, target if _must_stay(target) else target.parent, finish)


@contextlib.contextmanager
def into_folder(target: Path, stale: Collection[str]) -> Iterator[Path]:
    """Like `new_folder`, but the target keeps its files, except for the stale ones and those written anew."""
    is_new = not target.exists()
    target.mkdir(parents=True, exist_ok=True)

    def finish(staging: Path) -> None:
        names = {*stale, *os.listdir(staging)}
        _replace(target, staging, lambda old: old.name in names and not old.is_dir())

    try:
        yield from _staged(target, target, finish)
    finally:
        if is_new and not any(target.iterdir()):
            target.rmdir()


def is_checkpoint_file(name: str, variant: str | None = None) -> bool:
    """Returns whether the usual names say that this is a shard, an index or a producer's own config."""
    stem = re.escape("model" if variant is None else f"model.{variant}")
    weights = rf"{stem}((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    return re.fullmatch(weights, name) is not None or name in dialects.CONFIG_FILES


def checkpoint_files(target: Path, variant: str | None) -> set[str]:
    """Names the files that a new checkpoint in this folder would leave stale."""
    names = {file.name for file in target.glob("*") if is_checkpoint_file(file.name, variant)}
    if INDEX in names:
        with contextlib.suppress(CheckpointError):  # A damaged checkpoint may be replaced too.
            names.update(file.name for file in list_shards(target, INDEX)[0] if file.parent == target)
    return names


def _staged(target: Path, home: Path, finish: Callable[[Path], None]) -> Iterator[Path]:
    _warn_of_leftovers(home)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=home, ignore_cleanup_errors=True) as work:
        staging = Path(work, "new")
        try:
            staging.mkdir()
            yield staging
            for file in filter(Path.is_file, staging.rglob("*")):
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
        except OSError as error:
            failure = OSError(f"{target} is not written, and nothing is changed: {error}")
            failure.errno = error.errno
            raise failure from error
        finish(staging)


def _must_stay(target: Path) -> bool:
    """Returns whether the folder must be filled file by file, and not replaced.

    That is so if it cannot be renamed, is the current folder, or holds an interrupted run's old files.
    """
    return target.is_dir() and (
        os.path.ismount(target)
        or target == Path.cwd()
        or not os.access(target.parent, os.W_OK)
        or any(target.glob(f"{_REPLACED_PREFIX}*"))
    )


def _warn_of_leftovers(home: Path) -> None:
    for prefix, meaning in (
        (_STAGING_PREFIX, "unfinished output, which can be deleted unless another run is writing it"),
        (_REPLACED_PREFIX, "the old files that an interrupted run was replacing"),
    ):
        if names := sorted(entry.name for entry in home.glob(f"{prefix}*")):
            warnings.warn(f"{home} holds {meaning}: {some_of(names)}", stacklevel=2)


def _contents(folder: Path) -> list[Path]:
    entries = (
        entry for entry in folder.iterdir() if not entry.name.startswith((_STAGING_PREFIX, _REPLACED_PREFIX))
    )
    return sorted(entries, key=lambda entry: (_MOVE_ORDER.get(entry.name, 0), entry.name))


def _check_free(target: Path, overwrite: bool) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise FileExistsError(f"{target} exists, and is not a folder")
    if _contents(target) and not overwrite:
        raise FileExistsError(
            f"{target} is not empty; choose another folder, or pass --overwrite (in Python, overwrite=True)"
        )
    if _contents(target) and not any((target / name).exists() for name in (WEIGHTS, INDEX)):
        raise FileExistsError(f"{target} holds no checkpoint, so it is not overwritten even when asked")


def _replace(target: Path, staging: Path, is_replaced: Callable[[Path], bool]) -> None:
    work = staging.parent
    replaced = work.with_name(_REPLACED_PREFIX + work.name.removeprefix(_STAGING_PREFIX))
    if work.parent == target:
        moves = [(old, replaced / old.name) for old in reversed(_contents(target)) if is_replaced(old)]
        moves += [(new, target / new.name) for new in _contents(staging)]
    elif target.exists():
        shutil.copymode(target, staging)
        moves = [(target, replaced / target.name), (staging, target)]
    else:
        staging.rename(target)
        return
    try:
        replaced.mkdir()
        _move_all(moves)
        replaced.rename(work / "old")  # They are deleted with the staging folder.
    finally:
        with contextlib.suppress(OSError):
            replaced.rmdir()


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    begun = []
    try:
        for origin, destination in moves:
            # This comes first, since a signal can arrive between the two lines.
            begun.append((origin, destination))
            origin.rename(destination)
    except BaseException:
        for origin, destination in reversed(begun):
            if not os.path.lexists(origin):
                destination.rename(origin)
        raise
