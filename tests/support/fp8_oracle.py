"""What each op may give with `activations="fp8"`, in float64. Like the oracle, it never calls fp4kit."""

import itertools
import math
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import oracle
import torch

WORST_SUM_ERROR = 2.0**-2  # Hopper's FP8 accumulator meets this share of sum|x w| on any data.
# It meets this one on Gaussian data. Cutting each product to 14 bits below the running sum, as it does, costs
# the worst of two million NVFP4 outputs about 2^-10.5.
USUAL_SUM_ERROR = 2.0**-10
# Where the magnitudes span many binades, a few products make up sum|x w|, and all the others are truncated
# beside them. The errors of K products add up to about sqrt(K) * 2^-13 of the largest.
HEAVY_TAILED_SUM_ERROR = 2.0**-7
_EPS = torch.finfo(torch.float32).eps
_TWO_ONES = 0x22  # a byte with two codes of the value 1


class Range(NamedTuple):
    """Values, and how far from them each element may be."""

    middle: torch.Tensor
    radius: torch.Tensor

    def __call__(self, index):
        return Range(self.middle[index], self.radius[index])


def _e4m3(values):
    return values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


@np.errstate(all="ignore")
def rounded_tokens(x):
    values = x.detach().float().cpu().numpy()
    amax = np.abs(values).max(-1, keepdims=True, initial=np.float32(0))
    scale = np.maximum(amax / np.float32(448), np.float32(2.0**-126))
    scale = np.where(np.isfinite(amax), scale, np.float32(np.nan))
    return torch.from_numpy(_e4m3(values * (np.float32(1) / scale)) * scale).to(x.device)


def _nvfp4_parts(w):
    """The weights without their global scale, each row's power of two, and the global scale."""
    layouts = {name: getattr(w, name) for name in ("format", "scales", "scale_layout", "code_layout")}
    unscaled, block_scales = (
        oracle.decode(SimpleNamespace(codes=codes, global_scale=None, **layouts))
        for codes in (w.codes, torch.full(w.codes.shape, _TWO_ONES, dtype=torch.uint8, device=w.codes.device))
    )
    largest = np.abs(block_scales.cpu().numpy()).max(-1, keepdims=True, initial=2.0**-9)
    power = torch.from_numpy(np.exp2(np.floor(np.log2(largest)) - 5)).to(unscaled.device)
    return unscaled, power, 1 if w.global_scale is None else w.global_scale.double().unsqueeze(-1)


@np.errstate(all="ignore")
def rounded_weights(w):
    if w.format == "mxfp4":
        return oracle.decode(w)
    unscaled, power, global_scale = _nvfp4_parts(w)
    return torch.from_numpy(_e4m3((unscaled / power).cpu().numpy())).to(power.device) * power * global_scale


def _token_range(x, radius=0):
    """Where tokens lie after any rounding, if they lay within `radius` of x before it."""
    x = oracle.decode(x)
    sizes = x.abs() + radius
    amax = torch.nn.functional.pad(sizes, (0, 1)).amax(-1, keepdim=True)
    return Range(x, radius + 2.0**-4 * sizes + 2.0**-10 * (amax / 448).clamp(min=2.0**-126))


def _weight_range(w):
    values = oracle.decode(w)
    if w.format == "mxfp4":
        return Range(values, torch.zeros_like(values))
    _, power, global_scale = _nvfp4_parts(w)
    return Range(values, 2.0**-4 * values.abs() + 2.0**-10 * (power * global_scale).abs())


def _product(x, w, bias, sum_error):
    exact, _ = oracle.linear(x.middle, w.middle, bias)
    x_sizes, w_sizes = (own.middle.abs() + own.radius for own in (x, w))
    return exact, (x.radius + sum_error * x_sizes) @ w_sizes.mT + x.middle.abs() @ w.radius.mT


class Standard(NamedTuple):
    """Its methods return a value and an error, as the oracle's functions of the same names do."""

    tokens: object
    weights: object
    sum_error: float

    def linear(self, x, w, bias=None):
        return _product(self.tokens(x), self.weights(w), bias, self.sum_error)

    def swiglu(self, x, gate, up, gate_bias=None, up_bias=None):
        return oracle.gated(self.linear(x, gate, gate_bias), self.linear(x, up, up_bias))

    def grouped_linear(self, x, w, offsets, bias=None):
        tokens, weights = self.tokens(x), self.weights(w)
        exact, error = tokens.middle.new_zeros(2, len(x), w.shape[1])
        for group, ends in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            rows, own_bias = slice(*ends), oracle.bias_of(group, bias, w)
            exact[rows], error[rows] = _product(tokens(rows), weights(group), own_bias, self.sum_error)
        return exact, error


def _exactly(values_of):
    return lambda operand: Range(values := values_of(operand), torch.zeros_like(values))


# The stated bound is about the weight-only result, and every route meets it on any data.
GUARANTEE = Standard(_token_range, _weight_range, WORST_SUM_ERROR)
# The route in FP8 meets this on Gaussian data.
ROUNDED = Standard(_exactly(rounded_tokens), _exactly(rounded_weights), USUAL_SUM_ERROR)
UNROUNDED = Standard(_exactly(oracle.decode), _exactly(oracle.decode), USUAL_SUM_ERROR)


def moe(
    first,
    second,
    x,
    gate,
    up,
    down,
    topk_ids,
    topk_weights,
    *,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
    gating="swiglu",
    swiglu_alpha=None,
    swiglu_limit=None,
):
    """A layer whose two matmuls have these standards. Only with GUARANTEE for both is the error a bound."""
    alpha, limit, shift = oracle.GATINGS[gating]
    tokens = first.tokens(x.unsqueeze(-2).expand(*topk_ids.shape, x.shape[-1]))
    gates, ups, downs = first.weights(gate), first.weights(up), second.weights(down)
    values, errors = tokens.middle.new_zeros(2, *topk_ids.shape, down.shape[1])
    for e in range(len(gate)):
        slots = topk_ids == e
        sums = (
            _product(tokens(slots), weights(e), oracle.bias_of(e, bias, gate), first.sum_error)
            for weights, bias in ((gates, gate_bias), (ups, up_bias))
        )
        hidden, slack = oracle.gated(*sums, swiglu_alpha or alpha, swiglu_limit or limit, shift)
        if second is GUARANTEE:
            info = torch.finfo(x.dtype)
            hidden = _token_range(hidden, slack + info.eps * (hidden.abs() + slack + info.smallest_normal))
        else:
            hidden = second.tokens(hidden.float().to(x.dtype))
        bias = oracle.bias_of(e, down_bias, down)
        values[slots], errors[slots] = _product(hidden, downs(e), bias, second.sum_error)
    # Each slot's result may be rounded to bfloat16, and then the slots are added in float32.
    errors += (2.0**-8 + topk_ids.shape[-1] * _EPS) * (values.abs() + errors) + 2.0**-126
    values[topk_ids.long() >= len(gate)] = math.nan
    weights = torch.where(topk_ids < 0, 0, oracle.decode(topk_weights)).unsqueeze(-1)
    return (weights * values).sum(-2), (weights.abs() * errors).sum(-2)


def moe_routes(*operands, **options):
    """The layer's values with both matmuls in FP8, and with either of them alone."""
    routes = (ROUNDED, ROUNDED), (ROUNDED, UNROUNDED), (UNROUNDED, ROUNDED)
    return [moe(*route, *operands, **options)[0] for route in routes]
