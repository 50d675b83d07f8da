"""Plans linear and swiglu."""

from functools import partial

import torch

from ...problems import Explanation, Product, Sizes, Trial
from ...runtime import memory
from .. import abi, products
from ..interface import Declined, NeedsQuantizedTokens
from ..products import ProductPlan, Runner
from . import panels, structs, variants
from .calls import Call

SLAB_BYTES = 8 << 20


def plan_product(problem: Product) -> ProductPlan:
    if problem.offsets is not None:
        raise Declined("it has no grouped product")
    if problem.activations is not None:
        raise NeedsQuantizedTokens
    return _plan(problem, by_panels=problem.token_count >= variants.chosen().panel_tokens)


def _plan(problem: Product, by_panels: bool) -> ProductPlan:
    p = products.describe(problem)
    multiply, launches = _multiply(p)
    kernel = "gemv" if p.tokens <= variants.chosen().gemv_tokens else "gemm"
    if by_panels:
        kernel, (multiply, launches) = "panels", panels.runner(p, problem.up is not None, multiply)
    trial = None
    if not variants.is_proven():
        sizes = Sizes(p.tokens if kernel == "gemv" else 29, 64, 2368)
        trial = Trial(f"cpu {kernel}", sizes, partial(_plan, by_panels=by_panels), mode=sizes)
    return products.plan(problem, multiply, Explanation("cpu", kernel, products.sizes(p), launches), trial)


def _multiply(p: abi.Product) -> tuple[Runner, tuple[str, ...]]:
    pitch = 4 * panels.pitch(p.k)
    tokens = min(p.tokens, max(1, SLAB_BYTES // pitch))
    batches = min(p.batches, max(1, SLAB_BYTES // (tokens * pitch)))
    arguments = structs.Multiplication(p, abi.Strided(0, tokens * pitch, pitch, 4), batches, tokens)
    slots = *arguments.product.slots, arguments.staged
    call = Call("multiply", "multiply", arguments, slots, batches * tokens * p.rows * p.k)
    new_slab = memory.allocator((batches * tokens * pitch // 4,), torch.float32, torch.device("cpu"))
    return lambda *tensors: call(*tensors, new_slab()), (str(call),)
