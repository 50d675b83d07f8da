"""Plain, batched, grouped and gated matmuls."""

import itertools
import math
from collections.abc import Iterator

import torch

from ..core.formats import FORMATS
from ..core.problems import Gating, Linear
from ..core.tensor import FP4Tensor
from . import fp8
from .decoding import decoded
from .encoding import quantize
from .panels import Index, panels, row_multiple_of

_BLOCK_K = 1024  # Square panels decode each operand the fewest times.


def linear(problem: Linear, in_fp8: bool = False) -> torch.Tensor:
    """Sums in float64, which neither TF32 settings nor autocast can degrade.

    The operands are rounded to FP8 only with `in_fp8`, since a prologue merely permits that.
    """
    x, w = problem.x, problem.w
    if problem.prologue.activations is not None:
        x = quantize(**problem.prologue.quantization(x)._asdict())
    projections = [
        (own.w, None if own.bias is None else own.bias.detach().expand(w.shape[:-1]))
        for own in problem.projections
    ]
    result = w.codes.new_empty(problem.result_shape, dtype=problem.result_dtype)
    gating = problem.epilogue.gating
    if problem.offsets is None:
        _multiply(x, projections, gating, in_fp8, result)
    elif (runs := groups(problem.offsets, len(result))) is None:
        result.fill_(math.nan)
    else:
        x = x._plain() if isinstance(x, FP4Tensor) else x
        result.zero_()
        for group, rows in runs:
            own = [(q[group], None if bias is None else bias[group]) for q, bias in projections]
            _multiply(x[rows], own, gating, in_fp8, result[rows])
    return result if problem.out is None else problem.out.copy_(result)


def groups(offsets: torch.Tensor, tokens: int) -> list[tuple[int, slice]] | None:
    """Each group that has rows, with its rows. Invalid offsets raise on the CPU, and elsewhere give None."""
    if offsets.is_meta or not (tokens or offsets.is_cpu):  # Reading from a GPU would break a capture.
        return []
    runs = list(enumerate(itertools.pairwise([0, *offsets.tolist()])))
    for group, (start, end) in runs:
        if not start <= end <= tokens:
            if offsets.device.type != "cpu":
                return None
            raise ValueError(
                f"offsets must not fall, and must lie from 0 to the {tokens} rows of x, "
                f"got offsets[{group}] = {end}" + (f" after {start}" if group else "")
            )
    return [(group, slice(start, end)) for group, (start, end) in runs if end > start]


def gated(gate: torch.Tensor, up: torch.Tensor, gating: Gating | None) -> torch.Tensor:
    alpha, limit, shift = gating or Gating()
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + shift if shift else up)


def _multiply(
    x: torch.Tensor | FP4Tensor,
    projections: list[tuple[FP4Tensor, torch.Tensor | None]],
    gating: Gating | None,
    in_fp8: bool,
    out: torch.Tensor,
) -> None:
    shape = projections[0][0].shape
    for panel in _matmul_panels(shape[:-1], shape[-1], max(row_multiple_of(q) for q, _ in projections)):
        weights = [q[panel]._plain() for q, _ in projections]
        biases = [None if bias is None else bias[panel] for _, bias in projections]
        _multiply_panel(x[panel[:-1]], weights, biases, gating, in_fp8, out[panel[:-1]][..., panel[-1]])


def _multiply_panel(
    x: torch.Tensor | FP4Tensor,
    weights: list[FP4Tensor],
    biases: list[torch.Tensor | None],
    gating: Gating | None,
    in_fp8: bool,
    out: torch.Tensor,
) -> None:
    """If there are two weights, the second is the up projection's."""
    *batch, rows, k = weights[0].shape
    for panel in _matmul_panels(x.shape[:-1], k, row_multiple_of(x), rows):
        part, entries = x[panel], panel[: len(batch)]
        tokens = part._plain() if isinstance(part, FP4Tensor) else part.detach()
        sums = out.new_zeros((len(weights), *out[panel].shape), dtype=torch.float64).unbind()
        operands = tokens, *(w[entries] for w in weights)
        for columns, *weight_columns in zip(*(_steps(own, in_fp8) for own in operands), strict=True):
            for own, w_columns in zip(sums, weight_columns, strict=True):
                own += columns @ w_columns.mT
        for own, bias in zip(sums, biases, strict=True):
            if bias is not None:
                own += bias[entries] if bias[entries].dim() == 1 else bias[entries].unsqueeze(-2)
        out[panel] = sums[0] if len(sums) == 1 else gated(sums[0], sums[1], gating)


def _matmul_panels(rows: tuple[int, ...], k: int, row_multiple: int, sums: int = 1) -> Iterator[Index]:
    """Sizes the panels by a row's columns or its `sums`, whichever are more. float64 counts double."""
    return panels((*rows, 2 * max(min(k, _BLOCK_K), sums)), row_multiple)


def _steps(x: torch.Tensor | FP4Tensor, in_fp8: bool) -> Iterator[torch.Tensor]:
    """The values of x in float64, as many columns at a time as one step takes."""
    fp8_scales = fp8.row_scales(x) if in_fp8 else None
    for start in range(0, x.shape[-1], _BLOCK_K):
        part = _columns(x, start, start + _BLOCK_K)
        if in_fp8:
            yield fp8.rounded(part, fp8_scales)
        else:
            yield part.double() if isinstance(part, torch.Tensor) else decoded(part, torch.float64)


def _columns(x: torch.Tensor | FP4Tensor, start: int, end: int) -> torch.Tensor | FP4Tensor:
    if isinstance(x, torch.Tensor):
        return x[..., start:end]
    block, codes, scales = FORMATS[x.format].block, x.codes.view(torch.uint8), x._scale_bytes()
    return x._like(
        codes[..., start // 2 : end // 2], scales[..., start // block : end // block], x.global_scale
    )
