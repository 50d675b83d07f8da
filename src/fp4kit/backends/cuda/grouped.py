"""Plans grouped products, and lists of products."""

from collections import Counter

import torch

from ...problems import Explanation, Plan, Product, ProductList
from ...runtime.device import GpuFacts, gpu_facts
from ...tensor import FP4Tensor
from .. import products
from ..interface import Declined, NeedsCopy, NeedsOwnResult, NeedsQuantizedTokens
from ..products import ProductPlan
from . import driver, grouped_config, grouped_launches, variants
from .config import Decoding, Output
from .grouped_config import LIST_CAPACITIES, Group
from .traits import output_of, shape_of, tensor_core_obstacle, variant_of


def require_hopper(device: torch.device) -> GpuFacts:
    if not (gpu := gpu_facts(device)).is_hopper:
        raise Declined(f"on {gpu.architecture} it has no kernels for experts")
    return gpu


def plan_product(problem: Product) -> ProductPlan:
    gpu, obstacle, device = require_hopper(problem.device), tensor_core_obstacle(problem), problem.device
    if problem.activations == "nvfp4" or (problem.activations and obstacle):
        raise NeedsQuantizedTokens
    p = products.describe(problem)
    if obstacle is not None:
        launch = grouped_launches.generic(p, problem.up is not None, device)
        return products.plan(
            problem, launch, Explanation("cuda", "grouped_generic", obstacle, (str(launch),)), None
        )

    variant = variant_of(problem, p, gpu)
    shape = shape_of(problem, p, variant)
    decoding = Decoding.IN_ORDER if Decoding.IN_ORDER in shape.decodings else Decoding.PERMUTED
    groups = grouped_config.likely_groups(shape)
    tile = grouped_config.choose(groups, decoding, shape.float32_out, driver.capacity(device))
    runner, steps = grouped_launches.gemm(p, variant, tile, decoding, output_of(p, variant.gated), device)
    reason = (
        f"at {products.sizes(p)}, these TMA and wgmma tiles are predicted to suit {p.batches} even groups"
    )
    return products.plan(
        problem, runner, Explanation("cuda", "grouped_gemm", reason, tuple(map(str, steps))), None
    )


def plan_list(problem: ProductList) -> Plan[ProductList, list[torch.Tensor]]:
    device = problem[0].device
    gpu = require_hopper(device)
    try:
        ps = [products.describe(product) for product in problem]
    except (NeedsCopy, NeedsOwnResult):
        raise Declined("a product needs a copy") from None
    for product, p in zip(problem, ps, strict=True):
        if tensor_core_obstacle(product) or variant_of(product, p, gpu) != variants.LISTED:
            raise Declined("the weights must be aligned, with scales in the cuBLAS layout")
        if output_of(p) is not Output.PLAIN_16_BITS:
            raise Declined("the outputs must lie in aligned pairs")

    # The largest tiles first, so that the last round has the smallest.
    order = sorted(range(len(ps)), key=lambda at: (ps[at].k, ps[at].tokens), reverse=True)
    parts = []
    for start in range(0, len(order), LIST_CAPACITIES[-1]):
        members = order[start : start + LIST_CAPACITIES[-1]]
        groups = Counter(Group(ps[at].tokens, ps[at].rows, ps[at].k) for at in members)
        tile = grouped_config.choose(groups, Decoding.PERMUTED, False, driver.capacity(device))
        parts.append((members, *grouped_launches.listed([ps[at] for at in members], tile, device)))

    def run(problem: ProductList) -> list[torch.Tensor]:
        for members, runner, _ in parts:
            runner(*[tensor for at in members for tensor in _listed_tensors(problem[at])])
        return [product.out for product in problem if product.out is not None]

    launches = tuple(str(launch) for _, _, launches in parts for launch in launches)
    return Plan(run, Explanation("cuda", "grouped_gemm", "the products share their launches", launches))


def _listed_tensors(product: Product) -> tuple[torch.Tensor | None, ...]:
    assert isinstance(product.x, FP4Tensor)
    return product.x.codes, product.x.scales, product.w.codes, product.w.scales, product.out
