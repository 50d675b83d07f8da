"""Lists what a checkpoint holds, and which of its scales look wrong."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..core.formats import E2M1_MAX, FORMATS, NVFP4
from .errors import CheckpointError
from .matrix import Matrix
from .progress import Progress
from .reader import Checkpoint

# Trained weights lie far inside these bounds. With an inverted global scale, they land far outside.
_PLAUSIBLE_LARGEST_WEIGHT = 1e-6, 1e4
_SUSPICIOUS_SHARE = 0.25
_E4M3_SMALLEST_NORMAL_BYTE, _E4M3_MAX_BYTE = 0x08, 0x7E


class Entry(NamedTuple):
    name: str
    kind: str  # This is a quantized format, or else a dtype.
    shape: tuple[int, ...]
    bytes: float


class Finding(NamedTuple):
    name: str
    problem: str
    is_fault: bool  # The checkpoint cannot be loaded.


class Survey(NamedTuple):
    facts: dict[str, str]
    entries: list[Entry]
    findings: list[Finding]


def of_checkpoint(checkpoint: Checkpoint, progress: Progress) -> Survey:
    shards = checkpoint.shards
    matrices = list(checkpoint.matrices.values())
    sharers = Counter(key for matrix in matrices for key in matrix.keys)
    entries = [
        Entry(m.name, str(m.format), m.shape, sum(shards[key].bytes / sharers[key] for key in m.keys))
        for m in matrices
    ]
    entries += (
        Entry(key, shards[key].dtype.lower(), shards[key].shape, shards[key].bytes)
        for key in (*checkpoint.tensors, *checkpoint.unused, *checkpoint.redundant)
    )
    nvfp4 = [matrix for matrix in matrices if matrix.format == NVFP4.name]
    uncalibrated = [matrix for matrix in nvfp4 if matrix.activation_scale is None]
    findings = [finding for matrix in progress(matrices) for finding in _findings(matrix)]
    activations = "MXFP4" if checkpoint.declared.mxfp4_activations else "not FP4"
    if len(uncalibrated) < len(nvfp4):
        activations = "NVFP4, with calibrated scales"
        problem = "has no activation scale, though others do"
        findings += (Finding(matrix.name, problem, False) for matrix in uncalibrated)
    facts = {
        "Format": checkpoint.declared.producer or ("not declared" if matrices else "not quantized"),
        "Architecture": str(checkpoint.config.get("model_type", "unknown")),
        "Files": str(len(shards.files)),
        "Activations": activations,
    }
    return Survey(facts, entries, findings)


def _findings(matrix: Matrix) -> Iterator[Finding]:
    try:
        if matrix.stored_scales is None:
            matrix.read(slice(1), slice(1))  # Reading one element checks an FP8 matrix's scales.
        else:
            yield from scale_findings(matrix.name, str(matrix.format), *matrix.stored_scales())
    except CheckpointError as error:
        yield Finding(matrix.name, str(error), True)


def scale_findings(
    name: str, format: str, scales: torch.Tensor, global_scale: float | None
) -> Iterator[Finding]:
    counts = torch.bincount(scales.view(torch.uint8).flatten(), minlength=256)
    values = torch.arange(256, dtype=torch.uint8).view(FORMATS[format].scale_dtype).double()
    total = scales.numel()
    if nans := int(counts[values.isnan()].sum()):
        yield Finding(name, f"{nans} of its {total} block scales are NaN", True)
    if global_scale is not None and not 0 < global_scale < math.inf:
        yield Finding(name, f"its global scale is {global_scale}", True)
        return
    largest = E2M1_MAX * float((values.abs().nan_to_num(0) * (counts > 0)).max()) * (global_scale or 1)
    if not _PLAUSIBLE_LARGEST_WEIGHT[0] <= largest <= _PLAUSIBLE_LARGEST_WEIGHT[1]:
        guess = "; is its global scale inverted or lost?" * (format == NVFP4.name)
        yield Finding(name, f"its scales allow weights up to {largest:.3g}{guess}", False)
    if format != NVFP4.name:
        return
    if negative := int(counts[values < 0].sum()):
        yield Finding(name, f"{negative} of its {total} block scales are negative", False)
    for problem, count in (
        ("are zero or subnormal, and so imprecise", counts[:_E4M3_SMALLEST_NORMAL_BYTE].sum()),
        ("are at E4M3's limit, so weights were probably clipped", counts[_E4M3_MAX_BYTE]),
    ):
        if count > max(_SUSPICIOUS_SHARE * total, 1):
            yield Finding(name, f"{count / total:.0%} of its block scales {problem}", False)
