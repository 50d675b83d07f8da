"""Finds a checkpoint's folder, and the files in it."""

import os
from pathlib import Path
from typing import Any

from .. import extras
from . import limits
from .documents import Json, parse_json
from .errors import CheckpointError, check_limit

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_SIDE_FILES = "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*"


def find(name_or_path: str | os.PathLike[str], **hub_options: Any) -> Path:
    """A local folder; or else the Hub's model of that name, which is downloaded without any pickles."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file; give the checkpoint's folder")
    name = os.fspath(name_or_path)
    if name.startswith((".", "~", os.sep)) or len(path.parts) not in (1, 2):
        raise FileNotFoundError(f"there is no folder {path}")
    try:
        extras.require("models", "huggingface_hub", "downloading a model")
    except ImportError as error:
        raise FileNotFoundError(f"there is no folder {path}, and {error}") from None
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                allow_patterns=[*_SIDE_FILES, "*.safetensors"],
                ignore_patterns=["*/*", "consolidated*"],  # second copies of the weights
                **hub_options,
            )
        )
    except (OSError, ValueError) as error:
        message = f"there is no folder {path}, and the Hugging Face Hub did not give a model of that name"
        raise FileNotFoundError(f"{message}: {error}") from error


def has(folder: Path, name: str) -> bool:
    """A broken link counts, so that it is refused and not passed over."""
    return os.path.lexists(folder / name)


def inside(folder: Path, name: str) -> Path:
    """The file of that name. No path or link may lead elsewhere, except the links of the Hub's cache."""
    path, root = folder / name, Path(os.path.realpath(folder))
    if len(name) > limits.NAME_LENGTH or os.path.isabs(name) or ".." in Path(name).parts:
        raise CheckpointError(f"{folder}: {name!r} is not the name of a file in this folder")
    if not os.path.isfile(path):  # unlike Path's, it takes any string
        raise CheckpointError(f"{path} is {'not a regular file' if os.path.exists(path) else 'missing'}")
    root = next((above.parents[1] for above in root.parents if above.match("models--*/snapshots")), root)
    if not Path(os.path.realpath(path)).is_relative_to(root):
        raise CheckpointError(f"{path} is a link that leads outside the folder; put the file itself there")
    return path


def read_json(folder: Path, name: str) -> Json:
    path = inside(folder, name)
    check_limit(path, path.stat().st_size, "bytes", limits.JSON_BYTES)
    return parse_json(path.read_bytes(), str(path))
