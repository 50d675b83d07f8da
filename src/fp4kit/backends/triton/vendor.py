"""Plans FP4 x FP4 GEMMs through torch's `scaled_mm`, which reaches cuBLASLt or CUTLASS on Blackwell."""

import torch
from torch.nn.functional import ScalingType, SwizzleType, scaled_mm

from ...core.formats import FORMATS
from ...core.plans import Explanation, Plan, SelfTest, Sizes
from ...core.problems import Linear, Projection
from ...core.tensor import FP4Tensor
from ...runtime.device import SM_100_FAMILY, gpu_facts
from ..common import linear_plans
from ..common.interface import Declined, NeedsOwnResult, NeedsQuantizedX
from ..common.linear_plans import LinearPlan
from . import arguments, signs

_MIN_M = 129  # This is an estimate, since the project has run no Blackwell.
_SELF_TEST_SIZES = Sizes(131, 144, 1024)


def reluctance(problem: Linear) -> str | None:
    if problem.m < _MIN_M:
        return f"it is meant for M = {_MIN_M} or more"
    return None if problem.out is None else "it would need a copy to out"


def plan_linear(problem: Linear) -> LinearPlan:
    linear_plans.require_one_format(problem)
    if problem.gated or problem.w.ndim != 2:
        raise Declined("it has no gated, batched or grouped GEMM")
    if problem.w.format == "mxfp4" and gpu_facts(problem.w.device).architecture not in SM_100_FAMILY:
        raise Declined("torch has MXFP4 only on sm_100 and sm_103")
    if problem.w.shape[0] % 16:
        raise Declined("N must be a multiple of 16")
    _require_operand("weights", problem.w)
    if problem.prologue.activations is not None:
        raise NeedsQuantizedX("cublas")
    assert isinstance(problem.x, FP4Tensor)
    _require_operand("activations", problem.x)
    _require_epilogue(problem, problem.x)
    try:
        # On meta tensors, torch runs its own checks and computes nothing.
        _scaled_mm(problem._replace(x=problem.x.to("meta"), projection=Projection(problem.w.to("meta"))))
    except (RuntimeError, ValueError) as error:
        raise Declined(f"torch refuses it ({error})") from None
    if problem.out is not None:
        raise NeedsOwnResult
    args = linear_plans.describe(problem)
    repair = signs.repair_launch(problem, args) if problem.w.format == "nvfp4" else None

    def run(problem: Linear) -> torch.Tensor:
        result = _scaled_mm(problem)
        if repair is not None:
            repair(arguments.gemm_addresses(problem, result), arguments.address(problem.offsets))
        return result

    launches = "torch's scaled_mm", *([] if repair is None else [str(repair)])
    explanation = Explanation(
        "cublas", "scaled_mm", "both operands are as the vendor's kernels take them", launches
    )
    sizes = _SELF_TEST_SIZES._replace(k=min(args.k, _SELF_TEST_SIZES.k))
    return Plan(run, explanation, SelfTest(f"scaled_mm of {problem.w.format}", sizes, plan_linear))


def _require_operand(name: str, q: FP4Tensor) -> None:
    if (q.ndim, q.scale_layout, q.code_layout) != (2, "cublas", "plain"):
        raise Declined(f"the {name} must be a matrix with plain codes and scales in the cublas layout")
    if q.shape[-1] % (4 * FORMATS[q.format].block):  # A tile of scales would have padding, which may be NaN.
        raise Declined("K must be a multiple of 4 blocks")
    if not all(part.is_contiguous() and part.data_ptr() % 16 == 0 for part in (q.codes, q.scales)):
        raise Declined(f"the {name} must be contiguous and aligned")
    if q.global_scale is not None and q.global_scale.numel() > 1:
        raise Declined(f"the {name} have more than one global scale")


def _require_epilogue(problem: Linear, x: FP4Tensor) -> None:
    bias = problem.projection.bias
    dtype = problem.result_dtype
    has_global_scale = x.global_scale is not None or problem.w.global_scale is not None
    # torch's MXFP4 GEMM accepts a bias, and then ignores it.
    if problem.w.format == "mxfp4" and (dtype != torch.bfloat16 or bias is not None or has_global_scale):
        raise Declined("for MXFP4 it has only a bfloat16 result, with no bias or global scale")
    if has_global_scale and not _global_scales_are_safe():
        raise Declined("global scales need torch 2.14 or newer, and a process with one GPU")
    if bias is not None:
        usable = bias.dtype == dtype != torch.float32 and bias.is_contiguous() and bias.data_ptr() % 16 == 0
        if not usable:
            raise Declined("a bias must be contiguous and aligned, and have the result's 16-bit dtype")


def _global_scales_are_safe() -> bool:
    """Before 2.14, torch passes global scales through one buffer for all streams, so calls could mix them up.

    Every version keeps the constants that go with them on the first GPU that it uses.
    """
    return bool(torch.__version__ >= "2.14") and torch.cuda.device_count() <= 1


def _scaled_mm(problem: Linear) -> torch.Tensor:
    x, w = problem.x, problem.w
    assert isinstance(x, FP4Tensor)
    format = FORMATS[w.format]
    # torch takes a list of scales for each operand, with a recipe and a swizzle for each level of scaling.
    x_scales, w_scales = ([q.scales.view(format.scale_dtype).view(-1)] for q in (x, w))
    recipe = [ScalingType.BlockWise1x16 if format.block == 16 else ScalingType.BlockWise1x32]
    swizzle = [SwizzleType.SWIZZLE_32_4_4]
    if x.global_scale is not None or w.global_scale is not None:
        x_scales.append(_global_scale(x))
        w_scales.append(_global_scale(w))
        recipe.append(ScalingType.TensorWise)
        swizzle.append(SwizzleType.NO_SWIZZLE)
    a, b = (q.codes.view(torch.float4_e2m1fn_x2) for q in (x, w))
    bias = None if problem.projection.bias is None else problem.projection.bias.detach()
    return scaled_mm(a, b.T, x_scales, recipe, w_scales, recipe, swizzle, swizzle, bias, problem.result_dtype)


def _global_scale(q: FP4Tensor) -> torch.Tensor:
    if q.global_scale is None:
        return q.codes.new_ones(1, dtype=torch.float32)
    return q.global_scale.detach().view(1)
