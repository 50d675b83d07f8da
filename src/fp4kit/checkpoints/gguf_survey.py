"""Surveys a GGUF file. It is only inspected: its names and its order of rows are llama.cpp's."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import layouts
from ..core import extras
from ..core.formats import FORMATS, NVFP4
from .errors import check_limit
from .files import limits
from .files.folder import check_is_downloaded
from .progress import Progress
from .survey import Entry, Finding, Survey, scale_findings


def of_file(file: Path, progress: Progress) -> Survey:
    check_is_downloaded(file)
    extras.require("models", "gguf", "reading GGUF")
    from .files.gguf import read_gguf

    architecture, tensors = read_gguf(file)
    entries = [Entry(name, tensor.kind, tensor.shape, tensor.data.nbytes) for name, tensor in tensors.items()]
    fp4 = [entry for entry in entries if entry.kind in FORMATS and entry.bytes]
    check_limit(file, sum(math.prod(entry.shape[:-2]) for entry in fp4), "matrices", limits.MATRICES)
    findings = [finding for entry in progress(fp4) for finding in _findings(entry, tensors)]
    return Survey({"Format": "GGUF", "Architecture": architecture}, entries, findings)


def _findings(entry: Entry, tensors: dict[str, Any]) -> Iterator[Finding]:
    matrices = tensors[entry.name].data.reshape(math.prod(entry.shape[:-2]), *entry.shape[-2:-1], -1)
    stored = tensors.get(f"{entry.name.removesuffix('.weight')}.scale") if entry.kind == NVFP4.name else None
    if stored is not None and (stored.data.dtype.kind != "f" or stored.data.size not in (1, len(matrices))):
        yield Finding(entry.name, f"has {math.prod(stored.shape)} global scales of type {stored.kind}", True)
        return
    global_scales = [None] if stored is None else stored.data.tolist()
    for number, matrix in enumerate(matrices):
        _, scales = layouts.from_gguf(torch.from_numpy(np.array(matrix)), entry.kind)
        name = entry.name if len(matrices) == 1 else f"{entry.name}[{number}]"
        yield from scale_findings(name, entry.kind, scales, global_scales[number % len(global_scales)])
