"""An output folder, which appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .folder import CONFIG, INDEX, WEIGHTS

_DRAFT_PREFIX = ".fp4kit-partial-"


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str], overwrite: bool, source: Path | None = None) -> Iterator[Path]:
    """Gives a draft to fill, which takes the folder's place if the block ends without an error."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if source is not None and Path(os.path.realpath(source)).is_relative_to(target):
        raise ValueError(f"the output {target} would replace the source {source}")
    _check_free(target, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    # These folders cannot be replaced by a rename, or a shell would be left in the old one.
    stays = target.is_dir() and (
        os.path.ismount(target) or target == Path.cwd() or not os.access(target.parent, os.W_OK)
    )
    work = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=target if stays else target.parent))
    draft, replaced = work / "new", work / "old"
    try:
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.iterdir()):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        _check_free(target, overwrite)
        if stays:
            replaced.mkdir()
            moves = [(old, replaced / old.name) for old in _contents(target)]
            # Nothing loads without the config, so it comes last.
            moves += [
                (new, target / new.name) for new in sorted(draft.iterdir(), key=lambda f: f.name == CONFIG)
            ]
        else:
            if target.exists():
                shutil.copymode(target, draft)
            moves = [(target, replaced)] * target.exists() + [(draft, target)]
        _move_all(moves)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _contents(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(_DRAFT_PREFIX)]


def _check_free(target: Path, overwrite: bool) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise FileExistsError(f"{target} exists, and is not a folder")
    if _contents(target) and not overwrite:
        raise FileExistsError(f"{target} is not empty; ask to overwrite it, or choose another folder")
    if _contents(target) and not any((target / name).exists() for name in (WEIGHTS, INDEX)):
        raise FileExistsError(f"{target} holds no checkpoint, so it is not overwritten even when asked")


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for origin, destination in moves:
            origin.rename(destination)
            undo.callback(destination.rename, origin)
        undo.pop_all()
