"""Finds a checkpoint's folder, and the files in it."""

import os
from pathlib import Path
from typing import Any

from ...core import extras
from ..errors import CheckpointError, check_limit
from . import limits
from .json_io import Json, parse_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Published folders often hold the model again for other runtimes, or the state of its training.
SECOND_COPIES = (
    *("pytorch_model*.bin", "consolidated*.safetensors", "consolidated*.pth"),
    *("optimizer*.pt", "optimizer*.bin"),
    *("*.gguf", "*.onnx", "*.onnx?data", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.nemo"),
    *("original/*", "metal/*", "onnx/*", "openvino/*", "coreml/*", "checkpoint-*/*"),
)
_TO_LOAD = "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.safetensors"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def find(name_or_path: str | os.PathLike[str], *, whole: bool = False, **hub_options: Any) -> Path:
    """Returns a local folder, or else downloads the Hub's model of that name.

    Only the files that loading needs are downloaded, unless `whole` asks for all that a new checkpoint
    copies.
    """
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
                allow_patterns=None if whole else [*_TO_LOAD],
                ignore_patterns=[*SECOND_COPIES] if whole else [*SECOND_COPIES, "*/*"],
                **hub_options,
            )
        )
    except (OSError, ValueError) as error:
        message = f"there is no folder {path}, and the Hugging Face Hub did not give a model of that name"
        raise FileNotFoundError(f"{message}: {error}") from error


def has(folder: Path, name: str) -> bool:
    """Returns whether the entry exists. A broken link counts, so that it is refused and not skipped."""
    return os.path.lexists(folder / name)


def inside(folder: Path, name: str) -> Path:
    """Returns the path of a file to read. The file may be a link, but its name must stay in the folder."""
    path = folder / name
    if len(name) > limits.NAME_LENGTH or os.path.isabs(name) or ".." in Path(name).parts:
        raise CheckpointError(f"{folder}: {name!r} is not the name of a file in this folder")
    if not os.path.isfile(path):  # Unlike Path.is_file, this accepts any string.
        raise CheckpointError(f"{path} is {'not a regular file' if os.path.exists(path) else 'missing'}")
    if real_name(folder, path.parent) is None:
        raise CheckpointError(f"{folder}: {name!r} goes through a link to a folder outside this one")
    check_is_downloaded(path)
    return path


def real_name(folder: Path, path: Path) -> Path | None:
    """Returns where a path leads within the folder, or None if it leads outside.

    A snapshot in the Hub's cache consists of links, so there the model's whole entry counts as the folder.
    """
    root = Path(os.path.realpath(folder))
    target = Path(os.path.realpath(path))
    root = next((above.parents[1] for above in root.parents if above.match("models--*/snapshots")), root)
    return target.relative_to(root) if target.is_relative_to(root) else None


def is_lfs_pointer(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(_LFS_POINTER)) == _LFS_POINTER


def check_is_downloaded(file: Path) -> None:
    if is_lfs_pointer(file):
        raise CheckpointError(f"{file} is only a git-lfs pointer to the real file; run `git lfs pull` there")


def read_json(folder: Path, name: str) -> Json:
    path = inside(folder, name)
    check_limit(path, path.stat().st_size, "bytes", limits.JSON_BYTES)
    return parse_json(path.read_bytes(), str(path))


def has_adapter(folder: Path) -> bool:
    """Returns whether a PEFT adapter lies beside the weights, which transformers applies on loading."""
    return has(folder, ADAPTER_CONFIG) and "peft_type" in read_json(folder, ADAPTER_CONFIG)
