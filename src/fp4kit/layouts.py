"""Reversible conversions between row-major matrices and the layouts of vendors' kernels.

Each function returns contiguous memory, and all but `to_aiter_scales` keep leading axes as a batch. All but
GGUF's work on the last two axes and keep the dtype. docs/formats.md gives each layout's offset formula.
"""

import math
import numbers

import torch

from .core import swizzles
from .core.checks import check_name, check_tensor
from .core.formats import CODE_DTYPES, E4M3_NAN_BYTE, E8M0_NAN_BYTE, FORMATS, NVFP4, SCALE_DTYPES

__all__ = [
    "from_aiter_codes",
    "from_aiter_scales",
    "from_cublas_scales",
    "from_gguf",
    "to_aiter_codes",
    "to_aiter_scales",
    "to_cublas_scales",
    "to_gguf",
]
_GGUF_RUNS = {"nvfp4": 4, "mxfp4": 1}  # a GGUF block has this many scales, then as many runs of codes


def to_cublas_scales(scales: torch.Tensor) -> torch.Tensor:
    """Tile scales [..., rows, columns] 128x4 for cuBLAS and CUTLASS, padded with zeros to whole tiles."""
    return _to_scales(swizzles.CUBLAS_SCALES, scales)


def from_cublas_scales(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Undo `to_cublas_scales`. One matrix may come in any contiguous shape, a flat one too."""
    return _from_scales(swizzles.CUBLAS_SCALES, scales, rows, columns)


def to_aiter_scales(scales: torch.Tensor) -> torch.Tensor:
    """Shuffle scales [..., rows, columns] like aiter's `e8m0_shuffle`, padded with 0x7F to 256x8.

    As in aiter, a stack [E, N, columns] is the one matrix [E * N, columns], so the result has two axes.
    """
    return _to_scales(swizzles.AITER_SCALES, scales)


def from_aiter_scales(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Undo `to_aiter_scales`. One matrix may come in any contiguous shape, a flat one too.

    A stack's `rows` are E * N. If `scales` has an axis for its matrices, they are N, and that axis is kept.
    """
    return _from_scales(swizzles.AITER_SCALES, scales, rows, columns)


def to_aiter_codes(codes: torch.Tensor) -> torch.Tensor:
    """Shuffle packed codes [..., N, K/2] like aiter's `shuffle_weight(layout=(16, 16))`."""
    swizzles.check_aiter_codes(codes)
    return swizzles.AITER_CODES.apply(codes)


def from_aiter_codes(codes: torch.Tensor) -> torch.Tensor:
    """Undo `to_aiter_codes`."""
    swizzles.check_aiter_codes(codes)
    return swizzles.AITER_CODES.undo(codes.view(torch.uint8), *codes.shape[-2:]).view(codes.dtype)


def from_gguf(blocks: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of an FP4Tensor, from the rows of a GGUF tensor as uint8 [..., bytes]."""
    check_tensor("blocks", blocks, (torch.uint8,))
    check_name("format", format, FORMATS)
    spec, runs = FORMATS[format], _GGUF_RUNS[format]
    size = runs * (1 + spec.block // 2)
    if blocks.dim() == 0 or blocks.shape[-1] % size:
        raise ValueError(
            f"blocks must have a last dimension of whole {size}-byte blocks of {format}, "
            f"got shape {tuple(blocks.shape)}"
        )
    blocks = blocks.unflatten(-1, (blocks.shape[-1] // size, size))
    scales, pairs = blocks[..., :runs].flatten(-2), blocks[..., runs:].unflatten(-1, (runs, spec.block // 2))
    nibbles = torch.cat((pairs & 15, pairs >> 4), -1)
    if spec is NVFP4:  # ggml reads 0x7F as zero, and ignores the sign
        scales = scales.masked_fill(scales == E4M3_NAN_BYTE, 0) & 0x7F
    codes = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).flatten(-3)
    return codes.contiguous(), scales.contiguous().view(spec.scale_dtype)


def to_gguf(codes: torch.Tensor, scales: torch.Tensor, format: str) -> torch.Tensor:
    """Undo `from_gguf`. GGUF keeps a global scale apart, and has no NaN or negative scale."""
    check_name("format", format, FORMATS)
    spec, runs = FORMATS[format], _GGUF_RUNS[format]
    check_tensor("codes", codes, CODE_DTYPES)
    check_tensor("scales", scales, (spec.scale_dtype, torch.uint8))
    codes, scales, half = codes.view(torch.uint8), scales.view(torch.uint8), spec.block // 2
    if (
        scales.dim() == 0
        or scales.shape[-1] % runs
        or codes.shape != (*scales.shape[:-1], scales.shape[-1] * half)
    ):
        raise ValueError(
            f"codes and scales must have shapes [..., K/2] and [..., K/{spec.block}], with K a multiple of "
            f"{runs * spec.block}, got {tuple(codes.shape)} and {tuple(scales.shape)}"
        )
    if (scales >= (E4M3_NAN_BYTE if spec is NVFP4 else E8M0_NAN_BYTE)).any():
        raise ValueError("scales must be neither NaN nor negative, which GGUF would read as other values")
    count = scales.shape[-1] // runs
    nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).unflatten(-1, (count, runs, spec.block))
    pairs = nibbles[..., :half] | nibbles[..., half:] << 4
    return torch.cat((scales.unflatten(-1, (count, runs)), pairs.flatten(-2)), -1).flatten(-2)


def _to_scales(swizzle: swizzles.Swizzle, scales: torch.Tensor) -> torch.Tensor:
    check_tensor("scales", scales, SCALE_DTYPES)
    if scales.dim() < 2:
        raise ValueError(f"scales must have shape [..., rows, columns], got {tuple(scales.shape)}")
    return swizzle.apply(scales)


def _from_scales(swizzle: swizzles.Swizzle, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    check_tensor("scales", scales, SCALE_DTYPES)
    for argument, size in (("rows", rows), ("columns", columns)):
        if not isinstance(size, numbers.Integral):
            raise TypeError(f"{argument} must be an int, got {type(size).__name__}")
        if size < 0:
            raise ValueError(f"{argument} must be 0 or more, got {size}")
    padded_shape = swizzle.padded_shape(rows, columns)
    matrix_shapes = padded_shape, *[(rows, padded_shape[1])] * swizzle.pads_stack_once
    one_matrix = scales.shape[-2:] not in matrix_shapes and scales.numel() == math.prod(padded_shape)
    batch = () if one_matrix else tuple(scales.shape[:-2])
    matrices = swizzle.matrices("scales", scales, batch, rows, columns)
    return swizzle.undo(matrices, rows, columns).view(scales.dtype)
