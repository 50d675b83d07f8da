"""Checks and plans a problem, and keeps its plan for every later problem of the same signature."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic

import torch

from ..core import validation
from ..core.plans import Plan, Result
from ..core.problems import (
    Dequantization,
    Epilogue,
    InputGradient,
    Linear,
    LinearList,
    MoE,
    Permute,
    Permuted,
    Problem,
    Projection,
    Prologue,
    Quantization,
    Unpermute,
)
from ..core.tensor import FP4Tensor
from ..core.torch_internals import tensor_guards_work
from ..runtime.device import share_of
from . import guards, routing
from .direct_launches import DirectLaunches
from .guards import OPTION_TYPES, ORDINARY_TYPES
from .replays import Replays

# A server meets a new signature with every new token count, so the cache must not grow for ever.
_MAX_ENTRIES = 1024
_MAX_GUARDS = 8  # Trying more guards for one key would take longer than building the signature.

_OPTIONS = tuple(OPTION_TYPES)
_PARTS = Linear, Projection, Prologue, Epilogue  # A Linear is a part of a LinearList.


class _NeedsOperator(Exception):
    """A tensor means something that a kernel, which sees only memory, would miss."""


class PlanCache(Generic[Problem, Result]):
    """Checks and plans one type of problem, once for each signature."""

    def __init__(self, check: Callable[[Problem], None]) -> None:
        self._check = check
        # A signature leads to its plan. A guard key, which is always longer, leads to (guard, plan) pairs.
        self._plans: dict[Hashable, Any] = {}

    def run(self, problem: Problem) -> Result:
        return self.plan(problem).run(problem)

    def plan(self, problem: Problem) -> Plan[Problem, Result]:
        key = _key(problem, eager=False)  # type: ignore[arg-type]
        return self._plans.get(key) or self._add_plan(key, problem)

    def eager_plan(self, problem: Problem) -> Plan[Problem, Result] | None:
        """The plan, or None if one of the tensors must go through the operator."""
        found = guards.key_and_tensors(problem, routing.forced.get())  # type: ignore[arg-type]
        if found is None:
            return self._eager_plan_by_signature(problem)
        key, tensors = found
        known: tuple[tuple[guards.Guard, Plan[Problem, Result]], ...] = self._plans.get(key, ())
        for accepts, known_plan in known:
            if accepts(*tensors):
                return known_plan
        plan = self._eager_plan_by_signature(problem)
        if plan is not None and not plan.provisional and len(known) < _MAX_GUARDS and tensor_guards_work():
            self._remember(key, (*known, (guards.guard(tensors), plan)))
        return plan

    def _eager_plan_by_signature(self, problem: Problem) -> Plan[Problem, Result] | None:
        try:
            key = _key(problem, eager=True)  # type: ignore[arg-type]
        except _NeedsOperator:
            return None
        return self._plans.get(key) or self._add_plan(key, problem)

    def _add_plan(self, key: Hashable, problem: Problem) -> Plan[Problem, Result]:
        self._check(problem)
        plan = routing.Router(self.plan).plan(problem)
        if not plan.provisional:
            self._remember(key, plan)
        return plan

    def _remember(self, key: Hashable, entry: object) -> None:
        if len(self._plans) >= _MAX_ENTRIES:
            self._plans.clear()
        self._plans[key] = entry


def _key(problem: Sequence[Any], eager: bool) -> Hashable:
    """A plan also depends on the back end that is forced, and on the caller's share of the GPU."""
    # The arguments are not checked yet, so the first one may be anything.
    device = getattr(problem[0], "device", None) if problem else None
    share = share_of(device) if isinstance(device, torch.device) else None
    return routing.forced.get(), share, _signature(problem, eager)


def _signature(values: Iterable[Any], eager: bool) -> Hashable:
    """Everything that checks and plans may depend on. That includes alignment, but no address or content."""
    parts: list[Hashable] = []
    for value in values:
        if value is None:
            parts.append(None)
        elif type(value) in ORDINARY_TYPES or (not eager and isinstance(value, torch.Tensor)):
            # Only the operator records a call for the backward pass.
            if eager and (value.is_neg() or (value.requires_grad and torch.is_grad_enabled())):
                raise _NeedsOperator
            try:
                address = value.data_ptr()
                parts.append((value.shape, value.stride(), value.dtype, value.device, address & 15))
                if address < guards.LOW_ADDRESS:
                    guards.check_storage(value)
            except RuntimeError:  # The tensor has no plain memory.
                parts.append(object())
        elif isinstance(value, FP4Tensor):
            tensors = _signature((value.codes, value.scales, value.global_scale), eager)
            parts.append((tensors, value.format, value.scale_layout, value.code_layout))
        elif isinstance(value, _OPTIONS):
            parts.append(value)
        elif type(value) is int:
            parts.append((int, value))  # Without its type, 1 would pass for True.
        elif isinstance(value, torch.Tensor):  # It is a subclass, in an eager call.
            raise _NeedsOperator
        elif isinstance(value, _PARTS):
            parts.append(_signature(value, eager))
        else:
            parts.append(object())  # A new object matches no plan.
    return tuple(parts)


linear = PlanCache[Linear, torch.Tensor](validation.check_linear)
linear_list = PlanCache[LinearList, list[torch.Tensor]](validation.check_linear_list)
moe = PlanCache[MoE, torch.Tensor](validation.check_moe)
quantize = PlanCache[Quantization, FP4Tensor](validation.check_quantization)
dequantize = PlanCache[Dequantization, torch.Tensor](validation.check_dequantization)
# These are the steps of a backward pass, whose operands the forward pass has checked.
input_gradient = PlanCache[InputGradient, torch.Tensor](lambda problem: None)
permute = PlanCache[Permute, Permuted](lambda problem: None)
unpermute = PlanCache[Unpermute, torch.Tensor](lambda problem: None)
direct = DirectLaunches()
replays = Replays()
ALL = linear, linear_list, moe, quantize, dequantize, input_gradient, permute, unpermute, direct, replays
