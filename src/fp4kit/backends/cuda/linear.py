"""Plans linear and swiglu: which kernel takes a product, and what must happen round it."""

from dataclasses import replace
from functools import partial

from ...core.formats import FORMATS
from ...core.plans import Explanation, SelfTest, Sizes
from ...core.problems import Linear
from ...runtime.device import BLACKWELL, GpuFacts, gpu_facts
from ..common import abi, linear_plans
from ..common.abi import Layout
from ..common.counting import ceil_div
from ..common.interface import Declined, NeedsCopy, NeedsQuantizedTokens
from ..common.linear_plans import LinearPlan
from . import grouped
from .heuristics import costs, gemv_config
from .heuristics.gemv_config import GEMV_MOST_TOKENS, GEMV_WARPS, GemvConfig
from .jit import driver
from .launch import gemm_launches, gemv_launches
from .traits import shape_of, tensor_core_obstacle, variant_of
from .variants import Variant

_MOST_TOKENS_BESIDE_FP4_CORES = 16
# Few SMs give each warp of a small problem several steps and tiles.
_SELF_TEST_ROWS, _SELF_TEST_K, _STREAMING_SELF_TEST_K, _SELF_TEST_MULTIPROCESSORS = 176, 1100, 4400, 4


def reluctance(problem: Linear) -> str | None:
    has_fp4_cores = gpu_facts(problem.w.device).architecture in BLACKWELL
    many = problem.m > _MOST_TOKENS_BESIDE_FP4_CORES
    if has_fp4_cores and many and problem.x_format == problem.w.format:
        return f"above {_MOST_TOKENS_BESIDE_FP4_CORES} tokens, FP4 tensor cores come first"
    return None


def plan_linear(problem: Linear) -> LinearPlan:
    if problem.offsets is not None:
        return grouped.plan_linear(problem)
    obstacle, device = tensor_core_obstacle(problem), problem.w.device
    gpu = gpu_facts(device)
    if not gpu.is_hopper and (reason := obstacle or _gemv_obstacle(problem, gpu)):
        raise Declined(reason)
    # NVFP4's global scale needs a pass over all tokens, so that quantization cannot be fused.
    if problem.prologue.activations == "nvfp4" or (problem.prologue.activations and obstacle):
        raise NeedsQuantizedTokens
    p = linear_plans.describe(problem)
    if obstacle is not None:
        launch = gemv_launches.generic(p, problem.gated, device)
        return linear_plans.plan(
            problem, launch, Explanation("cuda", "generic", obstacle, (str(launch),)), None
        )

    if not gpu.is_hopper and p.x.code_layout == Layout.AITER:  # no self_test has that many tokens
        raise NeedsCopy
    variant = variant_of(problem, p, gpu)
    if not (gpu.is_hopper or variant.suits_any_chip):
        raise Declined(f"on {gpu.architecture} it has no kernel for weights that are stored like these")
    shape = shape_of(problem, p, variant)
    chosen = costs.choose(shape, driver.capacity(device))
    if chosen is None:
        raise Declined("the tokens must fit shared memory, and the scales end on an aligned word")
    if isinstance(chosen, GemvConfig):
        return _plan_gemv(
            problem, p, variant, chosen, gemv_launches.can_stage_in_place(p.x, p.k, variant.source)
        )
    runner, steps = gemm_launches.gemm(p, shape, variant, chosen, device)
    tiles = "FP8 tiles, which allow_fp8 permits," if chosen.tile.fp8 else "TMA and wgmma tiles"
    reason = f"at {linear_plans.sizes(p)}, these {tiles} are the cost model's best that suit the operands"
    return linear_plans.plan(
        problem, runner, Explanation("cuda", "gemm", reason, tuple(map(str, steps))), None
    )


def _plan_gemv(
    problem: Linear, p: abi.LinearArgs, variant: Variant, chosen: GemvConfig, in_place: bool
) -> LinearPlan:
    runner, steps = gemv_launches.gemv(p, variant, chosen, problem.w.device, in_place)
    reason = f"at {linear_plans.sizes(p)}, tokens are few enough for warps to stream weights into mma.sync"
    self_test = (
        None if gpu_facts(problem.w.device).is_hopper else _gemv_trial(problem, variant, chosen, in_place)
    )
    return linear_plans.plan(
        problem, runner, Explanation("cuda", "gemv", reason, tuple(map(str, steps))), self_test
    )


def _gemv_trial(problem: Linear, variant: Variant, real: GemvConfig, in_place: bool) -> SelfTest:
    # An odd multiple, so that rows of scales are no better aligned than the kernel needs.
    unit = max(FORMATS[problem.w.format].block * variant.scale_width, 128 if in_place else 64)
    k = unit * (ceil_div(_STREAMING_SELF_TEST_K if real.streams_tokens else _SELF_TEST_K, unit) | 1)
    sizes, split = Sizes(5 if real.token_tiles == 1 else 9, _SELF_TEST_ROWS, k), min(real.split, 2)
    plan = partial(_plan_small_gemv, variant=variant, real=replace(real, split=split), in_place=in_place)
    kernel = variant.gemv_kernel(real.token_tiles, real.depth, real.streams_tokens)
    return SelfTest(kernel, sizes, plan, (split, in_place))


def _plan_small_gemv(problem: Linear, variant: Variant, real: GemvConfig, in_place: bool) -> LinearPlan:
    p, few, depth = linear_plans.describe(problem), _SELF_TEST_MULTIPROCESSORS, real.depth
    if real.streams_tokens:  # a block with one tile waits differently, so some get one and some two
        few = 8 * real.split * (1 + variant.gated)
    gpu = replace(driver.capacity(problem.w.device), multiprocessors=few, resident_blocks={1: few})
    small = gemv_config.configure_gemv(shape_of(problem, p, variant), gpu, 1, real.split, real.streams_tokens)
    assert small is not None
    shared_bytes = small.shared_bytes + (depth - small.depth) * GEMV_WARPS * variant.gemv_slot_bytes
    return _plan_gemv(problem, p, variant, replace(small, depth=depth, shared_bytes=shared_bytes), in_place)


def _gemv_obstacle(problem: Linear, gpu: GpuFacts) -> str | None:
    """For chips on which we have no other product."""
    if problem.m > GEMV_MOST_TOKENS:
        return f"on {gpu.architecture} it takes at most {GEMV_MOST_TOKENS} tokens"
    if (problem.x_format, problem.w.format) == ("mxfp4", "nvfp4"):  # see kernels/tokens.cuh
        return f"on {gpu.architecture} it takes no MXFP4 tokens for NVFP4 weights"
    return None
