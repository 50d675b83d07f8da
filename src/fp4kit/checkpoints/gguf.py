"""Surveys a GGUF file. It is only inspected: its names and its order of rows are llama.cpp's."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import extras, layouts
from ..formats import FORMATS, NVFP4
from .errors import CheckpointError
from .survey import Entry, Finding, Survey, scale_findings
from .writer import Progress


def survey(file: Path, progress: Progress) -> Survey:
    reader = _open(file)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    entries = [
        Entry(name, own.tensor_type.name.lower(), tuple(own.shape.tolist()[::-1]), own.n_bytes)
        for name, own in tensors.items()
    ]
    findings: list[Finding] = []
    for entry in progress([entry for entry in entries if entry.kind in FORMATS and entry.bytes]):
        rows = tensors[entry.name].data
        matrices = rows.reshape(-1, *rows.shape[-2:])
        stored = (
            tensors.get(f"{entry.name.removesuffix('.weight')}.scale") if entry.kind == NVFP4.name else None
        )
        global_scales = [None] if stored is None else stored.data.flatten().tolist()
        if len(global_scales) not in (1, len(matrices)):
            findings.append(Finding(entry.name, f"has {len(global_scales)} global scales", True))
            continue
        for number, matrix in enumerate(matrices):
            _, scales = layouts.from_gguf(torch.from_numpy(np.array(matrix)), entry.kind)
            name = entry.name if len(matrices) == 1 else f"{entry.name}[{number}]"
            findings += scale_findings(name, entry.kind, scales, global_scales[number % len(global_scales)])
    architecture = reader.get_field("general.architecture")
    return Survey(
        {"Format": "GGUF", "Architecture": str(architecture and architecture.contents())}, entries, findings
    )


def _open(file: Path) -> Any:
    extras.require("models", "gguf", "reading GGUF")
    import gguf

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, *options: Any, **named: Any) -> Any:
            """The library's own would read on past the end, for as long as a damaged count says."""
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError("it ends early")
            return super()._get(offset, dtype, count, *options, **named)

    try:
        with warnings.catch_warnings(action="ignore"):
            return Reader(file)
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"{file} is neither a checkpoint's folder nor a valid GGUF file: {error}"
        ) from None
