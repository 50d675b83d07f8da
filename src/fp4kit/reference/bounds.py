"""The numerical contract: the float64 value of a matmul, and how far each element may be from it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from .. import reference
from ..core.problems import Gating, InputGradient, Linear, MoE, Projection, Unpermute, float_dtype
from ..core.tensor import FP4Tensor
from . import fp8

Dequantize = Callable[[FP4Tensor], torch.Tensor]
Index = slice | torch.Tensor
ALL = slice(None)

# The error allowed to a sum, as a share of sum|x * w|. The second is tight enough to catch TF32.
_SUM_ERROR = 2.0**-13
_FLOAT32_SUM_ERROR = 2.0**-18
# Hopper's FP8 accumulator truncates. It meets the first of these on any data, and the second on Gaussians.
FP8_WORST_SUM_ERROR = 2.0**-2
FP8_USUAL_SUM_ERROR = 2.0**-10
_STEEPEST_SILU_SLOPE = 1.1
_ACTIVATION_ERROR = 2.0**-20  # Its few float32 roundings show where the biases outweigh the sums.
# A slot's result may be rounded to the nearest bfloat16, after a division by 256 that keeps it finite.
_SLOT_ROUNDING, _SLOT_UNDERFLOW = 2.0**-8, 2.0**-126


class Standard(Enum):
    """What a result is compared with, and how closely."""

    CONTRACT = auto()
    # This is what `activations="fp8"` guarantees. It is about the weight-only value, and any route meets it.
    FP8_GUARANTEE = auto()
    # This is about the value for the operands as FP8 rounds them. It is tight enough to show a kernel's bug,
    # but holds only for a plan that is `in_fp8`, on Gaussian data.
    FP8_OPERANDS = auto()

    @classmethod
    def tightest(cls, problem: Linear | MoE, in_fp8: bool) -> "Standard":
        """The tightest standard that a plan must meet on Gaussian data.

        An MoE layer's rounded operands are not known: a hidden value may round to its neighbour, and one of
        the two matmuls may have stayed exact.
        """
        if not in_fp8:
            return cls.CONTRACT
        return cls.FP8_GUARANTEE if isinstance(problem, MoE) else cls.FP8_OPERANDS


_FP8_SUM_ERRORS = {Standard.FP8_GUARANTEE: FP8_WORST_SUM_ERROR, Standard.FP8_OPERANDS: FP8_USUAL_SUM_ERROR}


class Expected(NamedTuple):
    value: torch.Tensor
    bound: torch.Tensor

    def worst_share(self, result: torch.Tensor) -> float:
        """The largest error as a share of its element's bound. NaN if the result holds one."""
        return float(((result.to(self.value.device).double() - self.value).abs() / self.bound).max())


def expect(
    problem: Linear | MoE,
    rows: Index = ALL,
    columns: Index = ALL,
    dequantize: Dequantize = reference.dequantize,
    standard: Standard = Standard.CONTRACT,
) -> Expected:
    """The exact value and the bound for these rows and columns of the result, on the problem's device.

    `dequantize` is used for the weights, and gets experts one at a time. An MoE problem must have a matrix
    as x, and must quantize nothing to FP4.
    """
    x = problem.x
    if problem.prologue.activations is not None and isinstance(x, torch.Tensor):
        x = reference.quantize(x, problem.prologue.activations, problem.prologue.activation_rule)
    sum_error = _FLOAT32_SUM_ERROR if isinstance(x, torch.Tensor) and x.dtype == torch.float32 else _SUM_ERROR
    tokens = (reference.dequantize(x) if isinstance(x, FP4Tensor) else x)[..., rows, :].double()
    layers = _Layers(dequantize, _FP8_SUM_ERRORS.get(standard, sum_error), standard)
    if isinstance(problem, MoE):
        value, slack = _moe(problem, tokens, rows, columns, layers)
    elif problem.offsets is None:
        value, slack = layers.linear(problem, tokens, ..., columns)
    else:
        indices = torch.arange(len(x), dtype=torch.int32, device=x.device)[rows]
        groups = torch.searchsorted(problem.offsets.contiguous(), indices.contiguous(), right=True)
        value, slack = _blank(problem, len(tokens), columns)
        for group in groups[groups < len(problem.w)].unique().tolist():
            own = groups == group
            value[own], slack[own] = layers.linear(problem, tokens[own], group, columns)
    return _rounded(value, slack, problem.result_dtype)


class _Layers(NamedTuple):
    """Exact values, each with the error that it may have before it is rounded."""

    dequantize: Dequantize
    sum_error: float
    standard: Standard

    def project(self, x: Expected, projection: Projection, matrix: Any, columns: Index) -> Expected:
        w, bias = projection.w if matrix is ... else projection.w[matrix], projection.bias
        if self.standard is Standard.FP8_OPERANDS:
            x, weights = x._replace(value=fp8.rounded(x.value)), fp8.rounded(w)[..., columns, :].mT
        else:
            weights = self.dequantize(w)[..., columns, :].double().mT
        if self.standard is Standard.FP8_GUARANTEE:
            x = x._replace(bound=x.bound + fp8.token_errors(x.value.abs() + x.bound))
        sums, sizes = x.value @ weights, x.value.abs() + x.bound
        if bias is not None:
            sums += bias.expand(projection.w.shape[:-1])[matrix][..., columns].unsqueeze(-2)
        slack = (x.bound + sizes * self.sum_error) @ weights.abs()
        if self.standard is Standard.FP8_GUARANTEE:
            slack += (1 + self.sum_error) * sizes @ fp8.weight_errors(w)[..., columns, :].mT
        return Expected(sums, slack)

    def linear(self, problem: Linear, tokens: torch.Tensor, matrix: Any, columns: Index) -> Expected:
        x = Expected(tokens, tokens.new_zeros(()))
        gate, gate_slack = self.project(x, problem.projection, matrix, columns)
        if problem.up is None:
            return Expected(gate, gate_slack)
        up, up_slack = self.project(x, problem.up, matrix, columns)
        alpha, limit, shift = problem.epilogue.gating or Gating()
        first = gate.clamp(max=limit) * (alpha * gate.clamp(max=limit)).sigmoid()
        second, first_slack = up.clamp(-limit, limit) + shift, _STEEPEST_SILU_SLOPE * gate_slack
        up_slack += _ACTIVATION_ERROR * shift  # Adding the shift can cancel all but the rounding of `up`.
        slack = first.abs() * up_slack + first_slack * (second.abs() + up_slack)
        return Expected(first * second, slack + _ACTIVATION_ERROR * (first * second).abs())


def _moe(problem: MoE, tokens: torch.Tensor, rows: Index, columns: Index, layers: _Layers) -> Expected:
    assert problem.prologue.activations is None
    ids, weights = problem.ids[rows], problem.weights[rows].double()
    gated = Linear(problem.x, problem.gate, problem.up, epilogue=problem.epilogue)
    value, slack = _blank(problem, len(tokens), columns)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero().unbind(1)
        hidden = _rounded(*layers.linear(gated, tokens[token], expert, ALL), float_dtype(problem.x))
        own, own_slack = layers.project(hidden, problem.down, expert, columns)
        if problem.may_round_slots:
            own_slack += _SLOT_ROUNDING * (own.abs() + own_slack) + _SLOT_UNDERFLOW
        weight = weights[token, slot, None]
        value.index_add_(0, token, own * weight)
        slack.index_add_(0, token, (own_slack + _ACTIVATION_ERROR * own.abs()) * weight.abs())
    return Expected(value, slack)


def expect_unpermute(problem: Unpermute) -> Expected:
    exact = problem._replace(values=problem.values.double(), result_dtype=torch.float64, out=None)
    sizes = reference.unpermute(exact._replace(values=exact.values.abs(), weights=exact.weights.abs()))
    return _rounded(reference.unpermute(exact), _ACTIVATION_ERROR * sizes, problem.result_dtype)


def expect_input_gradient(problem: InputGradient) -> Expected:
    """The bound allows for weights that are rounded to the gradient's dtype."""
    exact = problem._replace(gradient=problem.gradient.double(), result_dtype=torch.float64)
    sizes = reference.input_gradient(
        exact._replace(gradient=exact.gradient.abs()), lambda w, dtype: reference.dequantize(w, dtype).abs()
    )
    share = max(torch.finfo(problem.gradient.dtype).eps, _FLOAT32_SUM_ERROR)
    return _rounded(reference.input_gradient(exact), share * sizes, problem.result_dtype)


def _blank(problem: Linear | MoE, rows: int, columns: Index) -> tuple[torch.Tensor, torch.Tensor]:
    row = torch.zeros(problem.result_shape[-1], dtype=torch.float64, device=problem.x.device)[columns]
    return row.repeat(rows, 1), row.repeat(rows, 1)


def _rounded(value: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> Expected:
    info = torch.finfo(dtype)
    return Expected(value, info.eps * (value.abs() + info.smallest_normal) + slack)
