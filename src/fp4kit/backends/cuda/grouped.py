"""Plans grouped GEMMs, and lists of matmuls."""

from collections import Counter

import torch

from ...core.plans import Explanation
from ...core.problems import Linear, LinearList
from ...runtime.device import GpuFacts, gpu_facts
from ..common import abi, linear_lists, linear_plans, slow_kernels
from ..common.interface import Declined
from ..common.linear_plans import LinearPlan
from . import variants
from .heuristics import grouped_config
from .heuristics.config import Decoding, Output
from .heuristics.grouped_costs import Group
from .jit import driver
from .launch import grouped_launches
from .launch.gemm_launches import Launches
from .traits import output_of, require_fusable_activations, shape_of, tensor_core_obstacle, variant_of


def require_hopper(device: torch.device) -> GpuFacts:
    if not (gpu := gpu_facts(device)).is_hopper:
        raise Declined(f"on {gpu.architecture} it has no kernels for experts")
    return gpu


def plan_linear(problem: Linear) -> LinearPlan:
    gpu = require_hopper(problem.device)
    obstacle = tensor_core_obstacle(problem)
    require_fusable_activations(problem, obstacle)
    if obstacle is None:
        return _plan_gemm(problem, gpu)
    slow_kernels.warn(problem, obstacle)
    launch = grouped_launches.generic(linear_plans.describe(problem), problem.gated, problem.device)
    explanation = Explanation("cuda", "grouped_generic", obstacle, (str(launch),))
    return linear_plans.plan(problem, launch, explanation, None)


def _plan_gemm(problem: Linear, gpu: GpuFacts) -> LinearPlan:
    p = linear_plans.describe(problem)
    variant = variant_of(problem, p, gpu)
    shape = shape_of(problem, p, variant).bucketed()
    output = output_of(p, variant.gated)
    capacity = driver.capacity(problem.device)
    decoding = grouped_config.choose_decoding(shape, output, capacity)
    tile = grouped_config.choose_tile(shape, decoding, output, capacity)
    runner, launches = grouped_launches.gemm(p, variant, tile, decoding, output, problem.device)
    sizes = linear_plans.sizes(p)
    reason = f"at {sizes}, these TMA and wgmma tiles are predicted to suit {p.batches} even groups"
    explanation = Explanation("cuda", "grouped_gemm", reason, tuple(map(str, launches)), tile.fp8)
    return linear_plans.plan(problem, runner, explanation, None)


def plan_list(problem: LinearList) -> linear_lists.ListPlan:
    device = problem.device
    gpu = require_hopper(device)
    ps = linear_lists.describe(problem)
    for entry, p in zip(problem, ps, strict=True):
        if tensor_core_obstacle(entry) or variant_of(entry, p, gpu) != variants.LISTED:
            raise Declined("the weights must be aligned, with scales in the cuBLAS layout")
        if output_of(p) is not Output.PLAIN_16_BITS:
            raise Declined("the outputs must lie in aligned pairs")

    def prepare(ps: list[abi.LinearArgs]) -> Launches:
        groups = Counter(Group(p.m, p.n, p.k) for p in ps)
        capacity = driver.capacity(device)
        tile = grouped_config.choose([groups], Decoding.INTERLEAVED, Output.PLAIN_16_BITS, False, capacity)
        return grouped_launches.listed(ps, tile, device)

    return linear_lists.plan(ps, prepare, "cuda", "grouped_gemm", None)
