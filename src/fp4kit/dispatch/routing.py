"""Gives a problem to the first back end that suits the device, accepts it and passes its self-test."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import reference
from ..backends import cpu, cuda, triton
from ..backends.common import composites, dry_run, slow_kernels
from ..backends.common.interface import (
    Backend,
    Declined,
    NeedsCopy,
    NeedsOwnResult,
    NeedsQuantizedX,
    Planner,
)
from ..core.checks import check_name
from ..core.plans import Explanation, Plan
from ..core.problems import (
    Dequantization,
    InputGradient,
    Linear,
    LinearList,
    MoE,
    Permute,
    Quantization,
    Unpermute,
    operands,
)
from ..runtime.device import is_gpu
from . import adapters, selftest

_BY_PREFERENCE = cuda.BACKEND, triton.VENDOR, triton.NATIVE, triton.PORTABLE, cpu.BACKEND
_BACKENDS = {backend.name: backend for backend in _BY_PREFERENCE}
NAMES = (*_BACKENDS, "reference")
_REFERENCES: dict[type, Callable[[Any], Any]] = {
    Linear: reference.linear,
    Quantization: lambda problem: reference.quantize(**problem._asdict()),
    Dequantization: lambda problem: reference.dequantize(**problem._asdict()),
    InputGradient: reference.input_gradient,
    Permute: reference.permute,
    Unpermute: reference.unpermute,
}
_COMPOSITES: dict[type, Callable[[Any, Planner], Plan[Any, Any]]] = {
    MoE: composites.moe,
    LinearList: composites.one_by_one,
}

VARIABLE = "FP4KIT_BACKEND"
_FROM_ENVIRONMENT = os.environ.get(VARIABLE) or None
forced: ContextVar[str | None] = ContextVar("fp4kit_backend", default=_FROM_ENVIRONMENT)


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Within the block, and in this thread, prefer one back end to all others.

    Calls that it cannot take go to the usual choice, and `explain` says why. A call on a device for which it
    has no kernels raises ValueError, except on the meta device. The environment variable FP4KIT_BACKEND does
    the same for a process.

    Args:
        name: "cuda", "cublas", "triton-fp4", "triton", "cpu" or "reference"; or None for the usual choice.
    """
    if name is not None:
        check_name("name", name, NAMES)
    token = forced.set(name)
    try:
        yield
    finally:
        forced.reset(token)


def usable(device: torch.device) -> list[str]:
    """The back ends that have kernels for a device, the forced one first."""
    first = forced.get()
    if first == "reference" or device.type == "meta":  # Shapes alone need no kernel.
        return []
    names = [name for name, backend in _BACKENDS.items() if backend.obstacle(device) is None]
    if first is not None and first not in names:
        check_name(VARIABLE, first, NAMES)
        raise ValueError(f"the back end {first!r} is forced, but {_BACKENDS[first].obstacle(device)}")
    return sorted(names, key=lambda name: name != first)


def _last_obstacle(device: torch.device) -> str | None:
    """Names what a user can install, or else says why the device has no kernels."""
    if is_gpu(device):
        return triton.PORTABLE.obstacle(device)
    if device.type == "cpu":
        return cpu.BACKEND.obstacle(device)
    return f"there are no kernels for the {device.type} device"


def _is_empty(problem: Any) -> bool:
    return any(0 in operand.shape for operand in operands(problem))


def _reluctance(backend: Backend, problem: Any) -> str | None:
    is_asked = isinstance(problem, Linear) and backend.name != forced.get()
    return backend.reluctance(problem) if is_asked else None


def _permits_fp8(problem: Any) -> bool:
    return isinstance(problem, Linear | MoE) and problem.prologue.fp8_activations


class Router:
    """Plans one problem, and the smaller problems that its plan is made of."""

    def __init__(self, cached_plan: Planner) -> None:
        self._cached_plan = cached_plan
        self._postponed = dry_run.is_active()  # A dry run skips the self-tests, so its plans are not kept.

    def plan(self, problem: Any) -> Plan[Any, Any]:
        plan = self._plan(problem)
        if _permits_fp8(problem) and not plan.explanation.in_fp8:
            reason = f"{plan.explanation.reason}; FP8 activations were asked for, but the exact route runs"
            return replace(plan, explanation=replace(plan.explanation, reason=reason))
        return plan

    def _plan(self, problem: Any) -> Plan[Any, Any]:
        device, passed_over = problem.device, []
        names = usable(device)
        if any(map(adapters.shares_scale_tiles, operands(problem))):
            return adapters.separating_scales(problem, self._plan)
        if type(problem) in _COMPOSITES:
            return self._plan_composite(problem, names[:1] if forced.get() else names)
        if _is_empty(problem):
            return self._on_reference(problem, "an input is empty")
        # A back end that leaves a problem to the later ones is asked again if none of them takes it.
        reluctant = [name for name in names if _reluctance(_BACKENDS[name], problem)]
        for turn, name in enumerate((*names, *reluctant)):
            try:
                plan = self._plan_on(_BACKENDS[name], problem, insist=turn >= len(names))
            except Declined as reason:
                self._postponed |= isinstance(reason, selftest.Postponed)
                passed_over.append(f"{name}: {reason}")
                continue
            reasons = "; not ".join((plan.explanation.reason, *passed_over))
            explanation = replace(plan.explanation, reason=reasons)
            return replace(plan, explanation=explanation, self_test=None, provisional=self._postponed)
        if forced.get() == "reference":
            return self._on_reference(problem, "it is forced", in_fp8=_permits_fp8(problem))
        if self._postponed and isinstance(problem, Linear) and problem.grouped and not dry_run.is_active():
            raise RuntimeError(
                "fp4kit's kernel for these groups is untested, and a graph can capture neither its test nor "
                "the reference. Make the same call once before capturing it."
            )
        reasons = "; ".join(filter(None, (*passed_over, _last_obstacle(device))))
        if isinstance(problem, Linear) and is_gpu(device) and not self._postponed:
            slow_kernels.warn(problem, f"only the reference takes it ({reasons})")
        return self._on_reference(problem, reasons)

    def _plan_composite(self, problem: Any, names: list[str]) -> Plan[Any, Any]:
        """Asks each back end to take the whole problem, and otherwise plans its steps one by one.

        If a back end is forced, `names` has no other, since another could take the steps away from it.
        """
        plan = None
        for name in [] if _is_empty(problem) else names:
            try:
                plan = plan or self._plan_on(_BACKENDS[name], problem)
            except Declined as reason:
                self._postponed |= isinstance(reason, selftest.Postponed)
        plan = plan or _COMPOSITES[type(problem)](problem, self._plan)
        if isinstance(problem, MoE) and problem.out is not None:
            plan = adapters.guarding_out(problem, plan, self._cached_plan)
        return replace(plan, self_test=None, provisional=self._postponed)

    def _on_reference(self, problem: Any, reason: str, in_fp8: bool = False) -> Plan[Any, Any]:
        """Rounding to FP8 gains the reference no speed, so it stays exact where it stands in for a kernel."""
        run = partial(reference.linear, in_fp8=True) if in_fp8 else _REFERENCES[type(problem)]
        explanation = Explanation("reference", "torch", reason, in_fp8=in_fp8)
        return Plan(run, explanation, provisional=self._postponed)

    def _plan_on(self, backend: Backend, problem: Any, insist: bool = False) -> Plan[Any, Any]:
        again = partial(self._plan_on, backend, insist=insist)
        if type(problem) not in backend.planners:
            raise Declined("it has no kernels for this op")
        if not insist and (reluctance := _reluctance(backend, problem)):
            raise Declined(reluctance)
        if isinstance(problem, Quantization) and problem.scale_layout == "aiter" and problem.x.ndim > 2:
            return adapters.quantizing_as_one_matrix(problem, again)
        try:
            plan = backend.planners[type(problem)](problem)
        except NeedsQuantizedX as need:
            return adapters.quantizing_first(problem, need.scale_layout, self._plan, again)
        except NeedsCopy:
            return adapters.copying_first(problem, again)
        except NeedsOwnResult:
            return adapters.copying_to_out(problem, again)
        if plan.self_test is not None and not dry_run.is_active():
            selftest.require_pass(problem, plan.explanation, plan.self_test)
        if isinstance(problem, Linear) and problem.out is not None:
            return adapters.guarding_out(problem, plan, self._cached_plan)
        return plan
