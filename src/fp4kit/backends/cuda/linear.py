"""Plans linear and swiglu: which kernel takes a matmul, and what must happen before and after it."""

from dataclasses import replace
from functools import partial

import torch

from ...core.formats import FORMATS
from ...core.plans import Explanation, SelfTest, Sizes
from ...core.problems import Linear, float_dtype
from ...runtime.device import BLACKWELL, SM_100_FAMILY, GpuFacts, gpu_facts
from ..common import abi, linear_plans, slow_kernels
from ..common.abi import Layout
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsCopy
from ..common.linear_plans import LinearPlan
from . import grouped
from .heuristics import costs, gemv_config
from .heuristics.gemv_config import GEMV_MAX_M, GEMV_WARPS, GemvConfig
from .heuristics.mma_gemm_config import MmaGemmConfig, configure_mma_gemm
from .jit import driver
from .launch import gemm_launches, gemv_launches, generic_launches, mma_gemm_launches
from .traits import (
    multiplies_float32,
    require_fusable_activations,
    shape_of,
    tensor_core_obstacle,
    variant_of,
)
from .variants import Variant

_MAX_M_BESIDE_FP4_CORES = 16
# From here on, Triton decodes each weight only once, and multiplies on tcgen05, which outruns mma.sync.
_MIN_M_FOR_TCGEN05 = 505

_SELF_TEST_N = 176
_SELF_TEST_K = 1100
_STREAMING_SELF_TEST_K = 4400
# A self-test plans for only a few SMs, so that each warp of its small problem has several steps and tiles.
_SELF_TEST_MULTIPROCESSORS = 4


def reluctance(problem: Linear) -> str | None:
    architecture = gpu_facts(problem.w.device).architecture
    if (
        architecture in BLACKWELL
        and problem.m > _MAX_M_BESIDE_FP4_CORES
        and problem.x_format == problem.w.format
    ):
        return f"above {_MAX_M_BESIDE_FP4_CORES} tokens, FP4 tensor cores come first"
    if architecture in SM_100_FAMILY and problem.m >= _MIN_M_FOR_TCGEN05 and _suits_panels(problem):
        return f"from {_MIN_M_FOR_TCGEN05} tokens, tcgen05 comes before mma.sync"
    if multiplies_float32(problem):
        return "only Triton's kernel multiplies float32 tokens on tensor cores"
    return None


def _suits_panels(problem: Linear) -> bool:
    """For other problems, Triton's kernels are slower than mma_gemm at any M."""
    *_, n, k = problem.w.shape
    exceeds_float16 = problem.w.format == "mxfp4" and float_dtype(problem.x) == torch.float16
    return k % 32 == 0 and n % 8 == 0 and not exceeds_float16


def plan_linear(problem: Linear) -> LinearPlan:
    if problem.offsets is not None:
        return grouped.plan_linear(problem)
    device = problem.w.device
    gpu = gpu_facts(device)
    obstacle = tensor_core_obstacle(problem)
    if not gpu.is_hopper and (reason := obstacle or _obstacle_off_hopper(problem, gpu)):
        raise Declined(reason)
    require_fusable_activations(problem, obstacle)
    p = linear_plans.describe(problem)
    if obstacle is not None:
        slow_kernels.warn(problem, obstacle)
        launch = generic_launches.generic(p, problem.gated, device)
        explanation = Explanation("cuda", "generic", obstacle, (str(launch),))
        return linear_plans.plan(problem, launch, explanation, None)

    # Off Hopper a kernel must pass a self-test, and none has enough tokens for an x in aiter's layout.
    if not gpu.is_hopper and p.x.code_layout == Layout.AITER:
        raise NeedsCopy
    variant = variant_of(problem, p, gpu)
    if not (gpu.is_hopper or variant.suits_any_chip):
        raise Declined(f"on {gpu.architecture} it has no kernel for weights that are stored like these")
    shape = shape_of(problem, p, variant)
    if not gpu.is_hopper and p.m > GEMV_MAX_M and not shape.can_stream_x:
        raise NeedsCopy
    config = costs.choose(shape, driver.capacity(device))
    if config is None:
        raise Declined("the scales do not lie in whole aligned words, or K is too long for any tile")
    if isinstance(config, MmaGemmConfig):
        return _plan_mma_gemm(problem, p, variant, config)
    if isinstance(config, GemvConfig):
        return _plan_gemv(problem, p, variant, config, gemv_launches.x_is_aligned(p.x, p.k, variant.source))

    runner, launches = gemm_launches.gemm(p, shape, variant, config, device)
    in_fp8 = config.tile.fp8 and problem.prologue.fp8_activations
    tiles = "FP8 tiles" if config.tile.fp8 else "TMA and wgmma tiles"
    reason = f"at {linear_plans.sizes(p)}, these {tiles} are the cost model's best that suit the operands"
    explanation = Explanation("cuda", "gemm", reason, tuple(map(str, launches)), in_fp8)
    return linear_plans.plan(problem, runner, explanation, None)


def _plan_gemv(
    problem: Linear, p: abi.LinearArgs, variant: Variant, config: GemvConfig, aligned_x: bool
) -> LinearPlan:
    device = problem.w.device
    runner, launches = gemv_launches.gemv(p, variant, config, device, aligned_x)
    reason = f"at {linear_plans.sizes(p)}, tokens are few enough for warps to stream weights into mma.sync"
    explanation = Explanation("cuda", "gemv", reason, tuple(map(str, launches)))
    self_test = None if gpu_facts(device).is_hopper else _gemv_self_test(problem, variant, config, aligned_x)
    return linear_plans.plan(problem, runner, explanation, self_test)


def _plan_mma_gemm(problem: Linear, p: abi.LinearArgs, variant: Variant, config: MmaGemmConfig) -> LinearPlan:
    runner, launches = mma_gemm_launches.mma_gemm(p, variant, config, problem.w.device)
    reason = f"at {linear_plans.sizes(p)}, these mma.sync tiles are the cost model's best"
    explanation = Explanation("cuda", "mma_gemm", reason, tuple(map(str, launches)))
    tile, stages, split_k = config.tile, config.stages, min(config.split_k, 2)

    def plan_small(problem: Linear) -> LinearPlan:
        p = linear_plans.describe(problem)
        small = configure_mma_gemm(shape_of(problem, p, variant), tile, stages, split_k)
        return _plan_mma_gemm(problem, p, variant, small)

    k = _self_test_k(problem, variant, _SELF_TEST_K, 32)
    sizes = Sizes(tile.block_m + 3, tile.block_n + 16, k)
    self_test = SelfTest(variant.mma_gemm_kernel(tile, stages), sizes, plan_small, (split_k, k))
    return linear_plans.plan(problem, runner, explanation, self_test)


def _self_test_k(problem: Linear, variant: Variant, least: int, least_unit: int) -> int:
    """Returns an odd multiple of a unit, so that rows are no better aligned than the kernel needs."""
    unit = max(FORMATS[problem.w.format].block * variant.scale_alignment, least_unit)
    odd_block = problem.w.shape[-1] % 32  # This is 16 if a row has an odd number of blocks.
    return unit * (ceil_div(least, unit) | 1) + odd_block


def _gemv_self_test(problem: Linear, variant: Variant, real: GemvConfig, aligned_x: bool) -> SelfTest:
    """Describes a small problem that runs the same kernel as the `real` config, along the same paths."""
    least_k = _STREAMING_SELF_TEST_K if real.streams_x else _SELF_TEST_K
    k = _self_test_k(problem, variant, least_k, 128 if aligned_x else 64)
    sizes = Sizes(5 if real.m_tiles == 1 else 9, _SELF_TEST_N, k)
    split_k = min(real.split_k, 2)
    plan = partial(_plan_self_test, variant=variant, real=replace(real, split_k=split_k), aligned_x=aligned_x)
    kernel = variant.gemv_kernel(real.m_tiles, real.stages, real.streams_x)
    return SelfTest(kernel, sizes, plan, (split_k, aligned_x, k))


def _plan_self_test(problem: Linear, variant: Variant, real: GemvConfig, aligned_x: bool) -> LinearPlan:
    p = linear_plans.describe(problem)
    # With streamed x, a CTA that has only one tile waits differently. With so many SMs, some CTAs get one
    # tile and some get two.
    sms = 8 * real.split_k * (1 + variant.gated) if real.streams_x else _SELF_TEST_MULTIPROCESSORS
    gpu = replace(driver.capacity(problem.w.device), multiprocessors=sms, resident_blocks={1: sms})
    small = gemv_config.configure_gemv(shape_of(problem, p, variant), gpu, 1, real.split_k, real.streams_x)
    assert small is not None
    shared_bytes = small.shared_bytes + (real.stages - small.stages) * GEMV_WARPS * variant.gemv_stage_bytes
    config = replace(small, stages=real.stages, shared_bytes=shared_bytes)
    return _plan_gemv(problem, p, variant, config, aligned_x)


def _obstacle_off_hopper(problem: Linear, gpu: GpuFacts) -> str | None:
    """Says why neither gemv nor mma_gemm can take a problem's tokens."""
    if problem.m > GEMV_MAX_M and problem.x_format is not None:
        return f"on {gpu.architecture} it takes at most {GEMV_MAX_M} tokens in FP4"
    # `mma_kind` in kernels/common/activations.cuh gives the reason.
    if (problem.x_format, problem.w.format) == ("mxfp4", "nvfp4"):
        return f"on {gpu.architecture} it takes no MXFP4 tokens for NVFP4 weights"
    return None
