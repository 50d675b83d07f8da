"""Which safetensors files a folder's checkpoint is made of."""

from pathlib import Path

from . import limits
from .errors import CheckpointError, check_limit
from .folder import INDEX, WEIGHTS, has, inside, read_json

_LARGEST_HEADER = 100_000_000  # safetensors refuses a file with more


def list_shards(folder: Path) -> tuple[list[Path], dict[str, str]]:
    """The files, and each tensor's by the index. As in transformers, a single file comes first."""
    listed = {} if has(folder, WEIGHTS) else _weight_map(folder)
    names = sorted(set(listed.values()) or {WEIGHTS})
    check_limit(folder / INDEX, len(names), "shards", limits.SHARDS)
    files = [inside(folder, name) for name in names]
    _check_headers(files)
    return files, listed


def _weight_map(folder: Path) -> dict[str, str]:
    if not has(folder, INDEX):
        raise CheckpointError(f"{folder} has neither {WEIGHTS} nor {INDEX}; pickled weights are never read")
    listed = read_json(folder, INDEX).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise CheckpointError(f"{folder / INDEX}: weight_map must give a file name for each tensor")
    for key, name in listed.items():
        if not isinstance(name, str) or not name.endswith(".safetensors"):
            raise CheckpointError(f"{folder / INDEX}: {key} must be in a .safetensors file, got {name!r}")
    return listed


def _check_headers(files: list[Path]) -> None:
    """Before any is parsed, which takes many times its size."""
    size = tensors = 0
    for file in files:
        with file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = opened.read(length if length <= _LARGEST_HEADER else 0)
        size, tensors = size + len(header), tensors + header.count(b'"data_offsets"')
        origin = f"the checkpoint up to {file}"
        check_limit(origin, size, "bytes of headers", limits.HEADER_BYTES)
        check_limit(origin, tensors, "tensors", limits.TENSORS)
