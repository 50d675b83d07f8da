"""Plans grouped products, and lists of products."""

from collections import Counter

import torch

from ...core.plans import Explanation
from ...core.problems import Linear, LinearList
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_lists, linear_plans
from ..common.interface import Declined, NeedsQuantizedTokens
from ..common.linear_plans import LinearPlan
from . import variants
from .heuristics import grouped_config
from .heuristics.config import Decoding, Output
from .heuristics.grouped_costs import Group
from .jit import driver
from .launch import grouped_launches
from .traits import output_of, shape_of, tensor_core_obstacle, variant_of


def require_hopper(device: torch.device) -> GpuFacts:
    if not (gpu := gpu_facts(device)).is_hopper:
        raise Declined(f"on {gpu.architecture} it has no kernels for experts")
    return gpu


def plan_linear(problem: Linear) -> LinearPlan:
    gpu, obstacle, device = require_hopper(problem.device), tensor_core_obstacle(problem), problem.device
    if problem.prologue.activations == "nvfp4" or (problem.prologue.activations and obstacle):
        raise NeedsQuantizedTokens
    p = linear_plans.describe(problem)
    if obstacle is not None:
        launch = grouped_launches.generic(p, problem.gated, device)
        return linear_plans.plan(
            problem, launch, Explanation("cuda", "grouped_generic", obstacle, (str(launch),)), None
        )

    return _plan_gemm(problem, p, gpu)


def plan_on_permuted_tokens(problem: Linear, permutes_out: bool = False) -> LinearPlan:
    """They are dense, and in the order of `Decoding.PERMUTED`. A gated product can leave its result so."""
    if obstacle := tensor_core_obstacle(problem):
        raise Declined(obstacle)
    gpu, p = require_hopper(problem.device), linear_plans.describe(problem)
    return _plan_gemm(problem, p, gpu, come_permuted=True, permutes_out=permutes_out)


def _plan_gemm(
    problem: Linear, p: abi.LinearArgs, gpu: GpuFacts, come_permuted: bool = False, permutes_out: bool = False
) -> LinearPlan:
    variant, device = variant_of(problem, p, gpu), problem.device
    shape, output = shape_of(problem, p, variant), output_of(p, variant.gated)
    assert not permutes_out or (variant.gated and output is Output.PLAIN_16_BITS and p.n % 64 == 0)
    capacity, outcomes = driver.capacity(device), grouped_config.likely_outcomes(shape)
    decoding = Decoding.PERMUTED if come_permuted else grouped_config.choose_decoding(shape, output, capacity)
    tile = grouped_config.choose(outcomes, decoding, output, shape.float32_out, capacity)
    runner, steps = grouped_launches.gemm(
        p, variant, tile, decoding, output, device, come_permuted, permutes_out
    )
    reason = (
        f"at {linear_plans.sizes(p)}, these TMA and wgmma tiles are predicted to suit {p.batches} even groups"
    )
    return linear_plans.plan(
        problem, runner, Explanation("cuda", "grouped_gemm", reason, tuple(map(str, steps))), None
    )


def plan_list(problem: LinearList) -> linear_lists.ListPlan:
    device = problem.device
    gpu, ps = require_hopper(device), linear_lists.describe(problem)
    for product, p in zip(problem, ps, strict=True):
        if tensor_core_obstacle(product) or variant_of(product, p, gpu) != variants.LISTED:
            raise Declined("the weights must be aligned, with scales in the cuBLAS layout")
        if output_of(p) is not Output.PLAIN_16_BITS:
            raise Declined("the outputs must lie in aligned pairs")

    def prepare(ps: list[abi.LinearArgs]) -> tuple[linear_plans.Runner, tuple[driver.Launch, ...]]:
        groups = Counter(Group(p.m, p.n, p.k) for p in ps)
        tile = grouped_config.choose(
            [groups], Decoding.PERMUTED, Output.PLAIN_16_BITS, False, driver.capacity(device)
        )
        return grouped_launches.listed(ps, tile, device)

    return linear_lists.plan(ps, prepare, "cuda", "grouped_gemm", None)
