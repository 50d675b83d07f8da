"""Verifies any op's result against the numerical contract, or against the reference's bytes."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import reference
from ..core.problems import (
    Dequantization,
    InputGradient,
    Linear,
    LinearList,
    MoE,
    Permute,
    Problem,
    Quantization,
    Unpermute,
    map_operands,
)
from ..core.tensor import FP4Tensor
from .bounds import (
    ALL,
    Dequantize,
    Expected,
    Index,
    Standard,
    expect,
    expect_input_gradient,
    expect_unpermute,
)

Parts = Callable[[int, int], list[tuple[Index, Index]]]  # the rows and columns to check of an [m, n] result


class WrongResult(Exception):
    pass


def verify_result(
    problem: Any,
    result: Any,
    parts: Parts = lambda m, n: [(ALL, ALL)],
    dequantize: Dequantize = reference.dequantize,
    finite: bool = True,
    in_fp8: bool = False,
) -> float | None:
    """The worst error as a share of the bound, or None from an op that must be bit-exact.

    The reference runs on the problem's device. Raises WrongResult if the result breaks the contract. Unless
    it must be `finite`, a matmul may overflow, or be NaN, where its exact value does. `in_fp8` is that of
    the plan's explanation.
    """
    if isinstance(problem, LinearList):
        return max(
            verify_result(*pair, parts, dequantize, finite) or 0.0
            for pair in zip(problem, result, strict=True)
        )
    if isinstance(problem, Quantization):
        _require_same_tokens(result, reference.quantize(**problem._asdict()))
        return None
    if isinstance(problem, Permute):
        expected = reference.permute(problem)
        _require_same_bytes("the offsets", result.offsets, expected.offsets)
        _require_same_bytes("the positions", result.positions, expected.positions)
        _require_same_tokens(result.tokens, expected.tokens)
        return None
    if isinstance(problem, Unpermute):
        _require_kind("the result", result, problem.result_shape, problem.result_dtype)
        return _require_within_bound(expect_unpermute(problem).worst_share(result))
    if isinstance(problem, InputGradient):
        _require_kind("the result", result, problem.result_shape, problem.result_dtype)
        return _require_within_bound(expect_input_gradient(problem).worst_share(result))
    if isinstance(problem, Dequantization):
        _require_same_bytes("the result", result, reference.dequantize(problem.q, problem.dtype))
        return None
    standard = Standard.tightest(problem, in_fp8)
    if finite:
        return _require_contract(problem, result, parts, dequantize, standard)
    return _require_match(problem, result, standard)


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, WrongResult) else f"{type(error).__name__}: {error}"


def moved(problem: Problem, device: torch.device) -> Problem:
    # An FP4Tensor's `to` always gives a new object, which a caching `dequantize` would not recognize.
    return map_operands(lambda operand: operand if operand.device == device else operand.to(device), problem)


def _require_contract(
    problem: Linear | MoE, result: torch.Tensor, parts: Parts, dequantize: Dequantize, standard: Standard
) -> float:
    _require_kind("the result", result, problem.result_shape, problem.result_dtype)
    if unwritten := int(result.isnan().sum()):
        raise WrongResult(f"{unwritten} of {result.numel()} elements are NaN or unwritten")
    shares = [
        expect(problem, rows, columns, dequantize, standard).worst_share(result[..., rows, columns])
        for rows, columns in parts(*result.shape[-2:])
    ]
    if any(map(math.isnan, shares)):
        raise WrongResult("the reference's result is not finite")
    return _require_within_bound(max(shares))


def _require_match(problem: Linear, result: torch.Tensor, standard: Standard) -> float:
    _require_kind("the result", result, problem.result_shape, problem.result_dtype)
    value, bound = expect(problem, standard=standard)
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
