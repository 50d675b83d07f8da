"""Finds a checkpoint's folder, and the files in it."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from .. import extras
from .errors import CheckpointError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 128 << 20
MAX_JSON_DEPTH = 64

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


def inside(folder: Path, name: object) -> Path:
    """The file of that name. No path or link may lead elsewhere, except the links of the Hub's cache."""
    if not isinstance(name, str) or "\0" in name or os.path.isabs(name) or ".." in Path(name).parts:
        raise CheckpointError(f"{folder}: {name!r} is not the name of a file in this folder")
    path, root = folder / name, Path(os.path.realpath(folder))
    if root.parent.name == "snapshots" and root.parent.parent.name.startswith("models--"):
        root = root.parents[2]
    if not Path(os.path.realpath(path)).is_relative_to(root):
        raise CheckpointError(f"{path} is a link that leads outside the folder; put the file itself there")
    if not path.is_file():
        raise CheckpointError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    return path


def read_json(folder: Path, name: str) -> dict[str, Any]:
    path = inside(folder, name)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    return parse_json(path.read_bytes(), str(path))


def parse_json(text: bytes | str, origin: str) -> dict[str, Any]:
    too_deep = CheckpointError(f"{origin} is nested deeper than the limit of {MAX_JSON_DEPTH}")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, got {type(document).__name__}")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r} twice")
    return members
