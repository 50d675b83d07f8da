"""An MoE layer as a workload, with random weights and random routing."""

import math
from functools import partial
from typing import Any

import torch

from ..core.problems import DEFAULT_PROLOGUE, Epilogue, MoE, Projection, Prologue
from ..core.tensor import FP4Tensor
from ..ops import functional
from .model_layers import MoELayer
from .operands import Operands
from .suites import Routing
from .workloads import Call, Weights, Workload, options_of

_ZIPF_EXPONENT = 0.7


def weights(operands: Operands, layer: MoELayer) -> Weights:
    """Returns gate and up as one [E, 2, I, K] tensor, then down, then the biases of the two if it has any."""

    def arranged(part: torch.Tensor) -> torch.Tensor:
        if not layer.interleaved:
            return part
        # The rows are random, so reading the same memory in another order saves a copy.
        return part.view(layer.experts, layer.inner, 2, *part.shape[3:]).transpose(1, 2)

    both = matrices(operands, layer.format, layer.experts, 2, layer.inner, layer.hidden)
    both = both._like(arranged(both.codes), arranged(both.scales.view(torch.uint8)), both.global_scale)
    down = matrices(operands, layer.format, layer.experts, layer.hidden, layer.inner)
    if not layer.biased:
        return both, down
    return both, down, arranged(operands.gaussian(*both.shape[:-1])), operands.gaussian(*down.shape[:-1])


def matrices(operands: Operands, format: str, *shape: int) -> FP4Tensor:
    """With these weights, Gaussian inputs give outputs of about 3, and a few reach gpt-oss's limit.

    In NVFP4, each matrix has a global scale of its own.
    """
    q = operands.experts(format, *shape)
    shift = round(math.log2(math.sqrt(shape[-1]) / 3))
    if q.global_scale is None:
        return q._like(q.codes, q.scales.view(torch.uint8) - shift, None)
    return q._like(q.codes, q.scales, q.global_scale * 2.0**-shift * (0.5 + operands.uniform(*shape[:-2], 1)))


def _router_scores(operands: Operands, routing: Routing, tokens: int, experts: int) -> torch.Tensor:
    """With skewed routing, the experts' popularity follows Zipf's law, in a shuffled order."""
    if routing == Routing.EVEN:
        return operands.gaussian(tokens, experts, dtype=torch.float32)
    log_popularity = -_ZIPF_EXPONENT * (operands.permutation(experts) + 1).log()
    # With Gumbel noise, the top k scores are k draws by popularity, without replacement.
    gumbel = -(-operands.uniform(tokens, experts).log()).log()
    return log_popularity + gumbel


def workload(
    operands: Operands,
    layer: MoELayer,
    x: torch.Tensor | FP4Tensor,
    weights: Weights,
    routing: Routing = Routing.EVEN,
    prologue: Prologue = DEFAULT_PROLOGUE,
) -> Workload:
    """Each token takes the distinct experts with its highest scores, and weighs them by a softmax."""
    scores, chosen = _router_scores(operands, routing, len(x), layer.experts).topk(layer.top_k)
    chosen = chosen.int()
    shares = scores.softmax(-1)
    options = options_of(prologue)

    def projections(both: Any, down: Any, bias: Any = None, down_bias: Any = None) -> list[Projection]:
        halves = (Projection(both[:, half], None if bias is None else bias[:, half]) for half in range(2))
        return [*halves, Projection(down, down_bias)]

    def bind(*weights: Any, ids: torch.Tensor = chosen) -> Call:
        gate, up, down = projections(*weights)
        call = partial(functional.moe, x, gate.w, up.w, down.w, ids, shares, gating=layer.gating, **options)
        if layer.swiglu_limit is not None:
            call = partial(call, swiglu_limit=layer.swiglu_limit)
        return (
            partial(call, gate_bias=gate.bias, up_bias=up.bias, down_bias=down.bias) if layer.biased else call
        )

    gate, up, down = projections(*weights)
    problem = MoE(x, gate, up, down, chosen, shares, prologue, Epilogue(gating=layer.activation))
    return Workload(problem, weights, bind)
