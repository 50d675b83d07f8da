"""The shapes that each suite times."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from . import models
from .case import Case
from .suites import CPU_SUITES, DTYPE_SUITES, LAYER_TOKENS, LLAMA_FORMATS, Suite, TokenDtype

_CPU_SIZE = 4096

# M, N, K and, for the GEMV, the batch.
_TASK_SHAPES: dict[Suite, list[tuple[int, int, int] | tuple[int, int, int, int]]] = {
    Suite.GEMV: [(1, 7168, 16384, 1), (1, 4096, 7168, 8), (1, 7168, 2048, 4)],
    Suite.GEMM: [(128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)],
    Suite.DUAL_GEMM: [(256, 4096, 7168), (512, 4096, 7168), (256, 3072, 4096), (512, 3072, 7168)],
    Suite.MXFP4: [
        (4, 2880, 512),
        (16, 2112, 7168),
        (32, 4096, 512),
        (32, 2880, 512),
        (64, 7168, 2048),
        (256, 3072, 1536),
    ],
}
# Each group's M, then N and K.
_GROUP_SHAPES = [
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    ((192, 320), 3072, 4096),
    ((128, 384), 4096, 1536),
]


def cases(
    suites: Iterable[Suite], tokens: Collection[int] = (), dtype: TokenDtype = TokenDtype.BFLOAT16
) -> list[Case]:
    """`tokens` replace the values of M for models' layers. The cases of one layer follow one another."""
    return [case for suite in dict.fromkeys(suites) for case in _cases(suite, sorted(set(tokens)), dtype)]


def _cases(suite: Suite, tokens: list[int], dtype: TokenDtype) -> list[Case]:
    if suite in CPU_SUITES:
        most, token_type = torch.get_num_threads(), dtype.value if suite is Suite.CPU else "bfloat16"
        return [
            Case(suite, format, m, _CPU_SIZE, _CPU_SIZE, token_type=token_type, threads=threads)
            for format in ("nvfp4", "mxfp4")
            for m in ((tokens or LAYER_TOKENS[suite]) if suite is Suite.CPU else (0,))
            for threads in sorted({1, min(2, most), most})
        ]
    if suite is Suite.QUANTIZE:
        return [Case(suite, format, 0, 8192, 8192) for format in ("nvfp4", "mxfp4")]
    if suite is Suite.GROUP_GEMM:
        return [
            Case(suite, "nvfp4", sum(ms), n, k, token_type="nvfp4", groups=ms) for ms, n, k in _GROUP_SHAPES
        ]
    if suite is Suite.MOE:
        return [
            Case(suite, layer.format, m, layer.inner, layer.hidden, token_type=dtype.value, layer=name)
            for name, layer in models.MOE.items()
            for m in tokens or LAYER_TOKENS[suite]
        ]
    if suite in _TASK_SHAPES:
        format, token_type = ("mxfp4", "bfloat16") if suite is Suite.MXFP4 else ("nvfp4", "nvfp4")
        return [replace(Case(suite, format, *shape), token_type=token_type) for shape in _TASK_SHAPES[suite]]
    layers = (
        models.SWEEP
        if suite is Suite.SWEEP
        else dict.fromkeys(models.LLAMA_8B, (LLAMA_FORMATS.get(suite, "mxfp4"),))
    )
    token_type = dtype.value if suite in DTYPE_SUITES else "mxfp4"
    return [
        Case(suite, format, m, layer.n, layer.k, token_type=token_type, layer=layer.name)
        for layer, formats in layers.items()
        for format in formats
        for m in tokens or LAYER_TOKENS[suite]
    ]
