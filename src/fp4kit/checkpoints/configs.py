"""Reads a folder's configs, and refuses any scheme that they declare and we do not implement."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from . import dialects, limits
from .documents import Json, objects
from .errors import CheckpointError, check_limit
from .folder import CONFIG, has, read_json

# transformers makes an object for each thing that these settings count.
_COUNTS = (
    (re.compile(r"(n|num)_(\w{1,40}_)?layers?|(en|de)coder_layers|depth"), "layers", limits.LAYERS),
    (re.compile(r"(moe_)?(n|num)_(\w{1,40}_)?experts"), "experts", limits.EXPERTS),
    (re.compile("num_labels"), "labels", limits.LABELS),
)
_FP8_BLOCK_SETTINGS = "block_structure", "weight_block_size", "block_size"


@dataclass
class Declared:
    """What the configs say of quantization."""

    producer: str | None = None
    mxfp4_activations: bool = False
    fp8_blocks: list[tuple[int, int]] = field(default_factory=list)


def read_configs(folder: Path, evidence: str | None) -> tuple[Json, Declared]:
    """config.json without its quantization_config. A refusal cites the evidence, which is a tensor's key."""
    config = read_json(folder, CONFIG) if has(folder, CONFIG) else {}
    holders = [own for own in (config, config.get("text_config")) if isinstance(own, dict)]
    found = [(CONFIG, holder.pop("quantization_config", None)) for holder in holders]
    found += [(name, read_json(folder, name)) for name in dialects.CONFIG_FILES if has(folder, name)]
    _check_counts(folder / CONFIG, config)
    declared = Declared()
    for name, quantization in found:
        if quantization is not None:
            _declare(declared, folder / name, quantization, evidence)
    return config, declared


def _check_counts(file: Path, config: Json) -> None:
    for name, count in (item for own in objects(config) for item in own.items()):
        for pattern, what, limit in _COUNTS if isinstance(count, int) else ():
            if pattern.fullmatch(name):
                check_limit(f"{file}: {name}", count, what, limit)


def _declare(declared: Declared, file: Path, quantization: object, evidence: str | None) -> None:
    if not isinstance(quantization, dict):
        raise CheckpointError(f"{file}: quantization_config must be a JSON object")
    declared.fp8_blocks += _fp8_blocks(file, quantization)
    method = quantization.get("quant_method") or dialects.CONFIG_FILES.get(file.name, dialects.UNNAMED_METHOD)
    if method == "fp8":  # a model that was FP8 before some of it became FP4
        return
    if not isinstance(method, str) or (dialect := dialects.BY_METHOD.get(method)) is None:
        raise CheckpointError(f"{file}: quant_method {method!r} is not implemented")
    if (obstacle := dialect.obstacle(quantization)) is not None:
        raise CheckpointError(f"{file}: {obstacle}" + f" (it needs {evidence})" * (evidence is not None))
    declared.producer = declared.producer or dialect.name
    declared.mxfp4_activations |= dialect.declares_mxfp4_activations(quantization)


def _fp8_blocks(file: Path, quantization: Json) -> list[tuple[int, int]]:
    blocks: dict[tuple[int, int], None] = {}
    for own in objects(quantization):
        for name in _FP8_BLOCK_SETTINGS:
            match own.get(name):
                case [int(rows), int(columns)] if 0 < rows <= limits.EXTENT and 0 < columns <= limits.EXTENT:
                    blocks[int(rows), int(columns)] = None
    check_limit(file, len(blocks), "shapes of FP8 blocks", limits.FP8_BLOCK_SHAPES)
    return list(blocks)
