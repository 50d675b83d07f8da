"""The numerical contract: the float64 value of a product, how far each element may be from it, and
the judging of any op's result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import reference
from .problems import (
    Combination,
    Dequantization,
    Gathering,
    Gating,
    Mixture,
    Problem,
    Product,
    ProductList,
    Quantization,
    float_dtype,
)
from .tensor import FP4Tensor

Dequantize = Callable[[FP4Tensor], torch.Tensor]
Index = slice | torch.Tensor
ALL = slice(None)
Parts = Callable[[int, int], list[tuple[Index, Index]]]  # the rows and columns to check of an [m, n] result

# The error allowed to a sum, as a share of sum|x * w|. The second is tight enough to catch TF32.
_SUM_ERROR = 2.0**-13
_FLOAT32_SUM_ERROR = 2.0**-18
_STEEPEST_SILU_SLOPE = 1.1
_ACTIVATION_ERROR = 2.0**-20  # its few float32 roundings, which show where biases outweigh the sums


class WrongResult(Exception):
    pass


class Expected(NamedTuple):
    value: torch.Tensor
    bound: torch.Tensor

    def worst_share(self, result: torch.Tensor) -> float:
        """The largest error as a share of its element's bound. NaN if the result holds one."""
        return float(((result.to(self.value.device).double() - self.value).abs() / self.bound).max())


def expect(
    problem: Product | Mixture,
    rows: Index = ALL,
    columns: Index = ALL,
    dequantize: Dequantize = reference.dequantize,
) -> Expected:
    """Of these rows and columns of the result, on the problem's device. `dequantize` is for the weights.

    A mixture's tokens are a matrix, and it quantizes nothing.
    """
    x = problem.x
    if problem.activations is not None and isinstance(x, torch.Tensor):
        x = reference.quantize(x, problem.activations)
    sum_error = _FLOAT32_SUM_ERROR if isinstance(x, torch.Tensor) and x.dtype == torch.float32 else _SUM_ERROR
    tokens = (reference.dequantize(x) if isinstance(x, FP4Tensor) else x)[..., rows, :].double()
    layers = _Layers(dequantize, sum_error)
    if isinstance(problem, Mixture):
        value, slack = _mixed(problem, tokens, rows, columns, layers)
    elif problem.offsets is None:
        value, slack = layers.product(problem, tokens, ..., columns)
    else:
        indices = torch.arange(len(x), dtype=torch.int32, device=x.device)[rows]
        groups = torch.searchsorted(problem.offsets.contiguous(), indices.contiguous(), right=True)
        value, slack = _blank(problem, len(tokens), columns)
        for group in groups[groups < len(problem.w)].unique().tolist():
            own = groups == group
            value[own], slack[own] = layers.product(problem, tokens[own], group, columns)
    return _rounded(value, slack, problem.result_dtype)


class _Layers(NamedTuple):
    """Exact values, each with the error that it may have before it is rounded."""

    dequantize: Dequantize
    sum_error: float

    def linear(
        self, x: Expected, w: FP4Tensor, bias: torch.Tensor | None, matrix: Any, columns: Index
    ) -> Expected:
        weights = self.dequantize(w)[matrix][..., columns, :].double().mT
        sums = x.value @ weights
        if bias is not None:
            sums += bias.expand(w.shape[:-1])[matrix][..., columns].unsqueeze(-2)
        return Expected(sums, (x.bound + (x.value.abs() + x.bound) * self.sum_error) @ weights.abs())

    def product(self, problem: Product, tokens: torch.Tensor, matrix: Any, columns: Index) -> Expected:
        x = Expected(tokens, tokens.new_zeros(()))
        gate, gate_slack = self.linear(x, problem.w, problem.bias, matrix, columns)
        if problem.up is None:
            return Expected(gate, gate_slack)
        up, up_slack = self.linear(x, problem.up, problem.up_bias, matrix, columns)
        alpha, limit, shift = problem.gating or Gating()
        first = gate.clamp(max=limit) * (alpha * gate.clamp(max=limit)).sigmoid()
        second, first_slack = up.clamp(-limit, limit) + shift, _STEEPEST_SILU_SLOPE * gate_slack
        up_slack += _ACTIVATION_ERROR * shift  # adding it can cancel all but the rounding of `up`
        slack = first.abs() * up_slack + first_slack * (second.abs() + up_slack)
        return Expected(first * second, slack + _ACTIVATION_ERROR * (first * second).abs())


def _mixed(problem: Mixture, tokens: torch.Tensor, rows: Index, columns: Index, layers: _Layers) -> Expected:
    assert problem.activations is None
    ids, weights = problem.ids[rows], problem.weights[rows].double()
    projections = problem.gate, problem.gate_bias, problem.up, problem.up_bias
    gated = Product(problem.x, *projections, gating=problem.gating)
    value, slack = _blank(problem, len(tokens), columns)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero().unbind(1)
        hidden = _rounded(*layers.product(gated, tokens[token], expert, ALL), float_dtype(problem.x))
        own, own_slack = layers.linear(hidden, problem.down, problem.down_bias, expert, columns)
        weight = weights[token, slot, None]
        value.index_add_(0, token, own * weight)
        slack.index_add_(0, token, (own_slack + _ACTIVATION_ERROR * own.abs()) * weight.abs())
    return Expected(value, slack)


def _combined(problem: Combination) -> Expected:
    exact = problem._replace(values=problem.values.double(), result_dtype=torch.float64, out=None)
    sizes = reference.combine(exact._replace(values=exact.values.abs(), weights=exact.weights.abs()))
    return _rounded(reference.combine(exact), _ACTIVATION_ERROR * sizes, problem.result_dtype)


def _blank(problem: Product | Mixture, rows: int, columns: Index) -> tuple[torch.Tensor, torch.Tensor]:
    row = torch.zeros(problem.result_shape[-1], dtype=torch.float64, device=problem.x.device)[columns]
    return row.repeat(rows, 1), row.repeat(rows, 1)


def _rounded(value: torch.Tensor, slack: torch.Tensor, dtype: torch.dtype) -> Expected:
    info = torch.finfo(dtype)
    return Expected(value, info.eps * (value.abs() + info.smallest_normal) + slack)


def judge(
    problem: Any,
    result: Any,
    parts: Parts = lambda m, n: [(ALL, ALL)],
    dequantize: Dequantize = reference.dequantize,
    finite: bool = True,
) -> float | None:
    """The worst error as a share of the bound, or None from an op that must be bit-exact.

    The reference runs on the problem's device. Raises WrongResult if the result breaks the contract. Unless
    it must be `finite`, a product may overflow, or be NaN, where its exact value does.
    """
    if isinstance(problem, ProductList):
        return max(
            judge(*pair, parts, dequantize, finite) or 0.0 for pair in zip(problem, result, strict=True)
        )
    if isinstance(problem, Quantization):
        _require_same_tokens(result, reference.quantize(*problem))
        return None
    if isinstance(problem, Gathering):
        tokens, offsets, positions = reference.gather(problem)
        _require_same_bytes("the offsets", result.offsets, offsets)
        _require_same_bytes("the positions", result.positions, positions)
        _require_same_tokens(result.tokens, tokens)
        return None
    if isinstance(problem, Combination):
        _require_kind("the result", result, problem.result_shape, problem.result_dtype)
        return _require_within_bound(_combined(problem).worst_share(result))
    if isinstance(problem, Dequantization):
        _require_same_bytes("the result", result, reference.dequantize(*problem))
        return None
    return (
        _require_contract(problem, result, parts, dequantize) if finite else _require_match(problem, result)
    )


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"


def moved(problem: Problem, device: torch.device) -> Problem:
    def move(field: Any) -> Any:
        # An FP4Tensor's `to` always gives a new object, which a caching `dequantize` would not know.
        elsewhere = isinstance(field, torch.Tensor | FP4Tensor) and field.device != device
        return field.to(device) if elsewhere else field

    if isinstance(problem, ProductList):
        return ProductList(moved(product, device) for product in problem)  # type: ignore[return-value]
    return type(problem)(*map(move, problem))  # type: ignore[call-overload]


def _require_contract(
    problem: Product | Mixture, result: torch.Tensor, parts: Parts, dequantize: Dequantize
) -> float:
    _require_kind("the result", result, problem.result_shape, problem.result_dtype)
    if unwritten := int(result.isnan().sum()):
        raise WrongResult(f"{unwritten} of {result.numel()} elements are NaN or unwritten")
    shares = [
        expect(problem, rows, columns, dequantize).worst_share(result[..., rows, columns])
        for rows, columns in parts(*result.shape[-2:])
    ]
    if any(map(math.isnan, shares)):
        raise WrongResult("the reference's result is not finite")
    return _require_within_bound(max(shares))


def _require_match(problem: Product, result: torch.Tensor) -> float:
    _require_kind("the result", result, problem.result_shape, problem.result_dtype)
    value, bound = expect(problem)
    got = result.to(value.device).double()
    if wrong := int((got.isnan() != value.isnan()).sum()):
        raise WrongResult(f"{wrong} of {got.numel()} elements are wrongly NaN, unwritten, or not NaN")
    overflowed = (value.abs() + bound > torch.finfo(result.dtype).max) & (got == value.sign() * math.inf)
    judged = ~(value.isnan() | overflowed)
    return _require_within_bound(Expected(value[judged], bound[judged]).worst_share(got[judged]))


def _require_within_bound(share: float) -> float:
    if not share <= 1:
        raise WrongResult(f"the worst error is {share:.3g} times the bound")
    return share


def _require_same_tokens(result: Any, expected: torch.Tensor | FP4Tensor) -> None:
    if isinstance(expected, torch.Tensor):
        _require_same_bytes("the tokens", result, expected)
        return
    for part in ("codes", "scales", "global_scale"):
        _require_same_bytes(part, getattr(result, part), getattr(expected, part))


def _require_same_bytes(name: str, result: torch.Tensor | None, expected: torch.Tensor | None) -> None:
    if result is None or expected is None:
        if result is not expected:
            raise WrongResult(f"{name} is {result}, expected {expected}")
        return
    _require_kind(name, result, expected.shape, expected.dtype)
    ours, theirs = (torch.atleast_1d(tensor).view(torch.uint8) for tensor in (result, expected))
    if wrong := int((ours.to(theirs.device) != theirs).sum()):
        raise WrongResult(f"{wrong} of {theirs.numel()} bytes of {name} differ from the reference")


def _require_kind(name: str, result: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if (result.shape, result.dtype) != (shape, dtype):
        raise WrongResult(f"{name} is {result.dtype} {tuple(result.shape)}, expected {dtype} {tuple(shape)}")
