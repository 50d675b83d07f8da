"""Finds out what a matmul's operands allow: which kernels can take them, and in which variant."""

import math

import torch

from ...core.formats import FORMATS
from ...core.problems import Linear
from ...core.tensor import FP4Tensor
from ...runtime.device import GpuFacts
from ..common import abi
from ..common.abi import Kind, Layout
from ..common.interface import NeedsQuantizedX
from .heuristics import gemm_config
from .heuristics.config import Decoding, Output, Shape, XSource
from .launch import gemv_launches
from .variants import GEMV_SCALE_ALIGNMENTS, SCALE_ALIGNMENTS, Variant


def output_of(p: abi.LinearArgs, gated: bool = False) -> Output:
    size = 4 if p.out_kind == Kind.FLOAT32 else 2
    in_pairs = p.out.rows_aligned(2 * size, size) and p.out.has_narrow_pitch and p.n % 2 == 0
    if not in_pairs or p.x.global_scale.row != 0 or (gated and size == 4):
        return Output.ANY_OUTPUT
    return Output.PLAIN_FLOAT32 if size == 4 else Output.PLAIN_16_BITS


def shape_of(problem: Linear, p: abi.LinearArgs, variant: Variant) -> Shape:
    float32_out = p.out_kind == Kind.FLOAT32
    decodings = [Decoding.INTERLEAVED]
    if variant.source.copies and p.x.values.suits_tma(2, p.batches if problem.batch_axes else 1, p.m):
        decodings.append(Decoding.IN_ORDER)
    x_is_mxfp4 = variant.source is XSource.QUANTIZE_MXFP4 or p.x.kind == Kind.MXFP4
    may_use_fp8 = (
        problem.prologue.allow_fp8 and not (float32_out or problem.grouped) and p.m >= gemm_config.FP8_MIN_M
    )
    if problem.prologue.fp8_activations or (may_use_fp8 and x_is_mxfp4 and variant.format is Kind.MXFP4):
        decodings.append(Decoding.TO_FP8)
    has_whole_words = scales_end_on_words(problem)
    copies_x = variant.source.copies and gemv_launches.x_is_aligned(p.x, p.k, variant.source)
    return Shape(
        p.batches,
        p.m,
        p.n,
        p.k,
        projections=1 + variant.gated,
        source=variant.source,
        decodings=tuple(decodings),
        gemv_stage_bytes=variant.gemv_stage_bytes if has_whole_words else None,
        can_stream_x=copies_x,
        suits_mma_gemm=copies_x and has_whole_words and _swizzled_scales_are_aligned(p),
        has_simple_scales=variant.has_simple_scales,
        float32_out=float32_out,
        plain_output=output_of(p) is Output.PLAIN_16_BITS,
    )


def require_fusable_activations(problem: Linear, obstacle: str | None) -> None:
    """Only the tensor-core kernels quantize x themselves, and only to MXFP4 by the rule "even".

    `obstacle` is that of `tensor_core_obstacle`.
    """
    if problem.prologue.needs_own_pass or (problem.prologue.activations and obstacle):
        raise NeedsQuantizedX


def multiplies_float32(problem: Linear) -> bool:
    x = problem.x
    return isinstance(x, torch.Tensor) and x.dtype == torch.float32 and problem.prologue.activations is None


def tensor_core_obstacle(problem: Linear) -> str | None:
    """Says why only the generic kernels can take a problem, or returns None."""
    w, up = problem.w, problem.projections[-1].w
    if multiplies_float32(problem):
        return "the CUDA back end multiplies float32 tokens without tensor cores, unlike Triton's"
    if (w.code_layout, w.scale_layout) != (up.code_layout, up.scale_layout):
        return "gate and up are in different layouts"
    may_be_odd = (w.format, w.code_layout) == ("nvfp4", "plain")
    for weights in (abi.operand(q, q.ndim - 2) for q, _ in problem.projections):
        if not (_suits_tma(weights, w) or (may_be_odd and weights.values.rows_aligned(8))):
            return "the rows of codes are not all contiguous, distinct and aligned to 16 bytes (NVFP4: 8)"
        if weights.scales.column != 1:
            return "the rows of the weights' scales are not contiguous"
        if not (weights.values.has_narrow_pitch and weights.scales.has_narrow_pitch):
            return "the weights' rows are 4 GiB or more apart"
    return None


def _suits_tma(weights: abi.Operand, like: FP4Tensor) -> bool:
    return bool(weights.values.suits_tma(1, math.prod(like.shape[:-2]), like.shape[-2]))


def scales_end_on_words(problem: Linear) -> bool:
    """gemv and mma_gemm copy scales in whole aligned words, and must not read past their tensor's end."""
    scales = (projection.w.scales for projection in problem.projections)
    return all((tensor.data_ptr() + abi.span(tensor)) % 4 == 0 for tensor in scales)


def _swizzled_scales_are_aligned(p: abi.LinearArgs) -> bool:
    """Unlike plain rows, a swizzle's groups of four scales cannot be pieced together from two words."""
    weights = (projection.weights for projection in p.projections)
    return all(w.scale_layout == Layout.PLAIN or (w.scales.data | w.scales.batch) % 4 == 0 for w in weights)


def variant_of(problem: Linear, p: abi.LinearArgs, gpu: GpuFacts) -> Variant:
    w = p.projections[0].weights
    gated = problem.gated
    if problem.prologue.activations is not None:
        assert not problem.prologue.needs_own_pass
        source = XSource.QUANTIZE_MXFP4
    elif isinstance(problem.x, FP4Tensor):
        source = XSource.EXPAND_FP4
    elif problem.x.dtype == torch.bfloat16:
        source = XSource.COPY_BFLOAT16
    else:
        source = XSource.COPY_FLOAT16
    weights = [projection.weights for projection in p.projections[: 1 + gated]]
    offsets = (
        offset for each in weights for offset in (each.scales.data, each.scales.batch, each.scales.row)
    )
    alignment = math.gcd(p.k // FORMATS[problem.w.format].block, *offsets)
    if not all(_suits_tma(each, problem.w) for each in weights):
        alignment = 1  # This makes it a variant that has odd rows.
    compiled = (SCALE_ALIGNMENTS if gpu.is_hopper else GEMV_SCALE_ALIGNMENTS)[w.scale_layout]
    best = next((each for each in compiled if alignment % each == 0), 1)
    return Variant(Kind(w.kind), source, gated, Layout(w.code_layout), Layout(w.scale_layout), best)
