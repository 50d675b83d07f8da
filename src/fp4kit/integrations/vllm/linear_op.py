"""One operator for all of a served linear layer, so that vLLM's compiler sees a single node."""

from typing import Any, NamedTuple

import torch

from ...core.formats import MXFP4, NVFP4
from ...core.problems import Epilogue, Linear, Projection, Prologue
from ...core.tensor import FP4Tensor
from ...dispatch import plan_cache
from ...ops import autograd, library
from ...ops.functional import quantize


class Arguments(NamedTuple):
    x: torch.Tensor  # [..., K], contiguous
    codes: torch.Tensor
    scales: torch.Tensor
    row_scales: torch.Tensor | None  # NVFP4's global scale for each row. MXFP4 has None.
    bias: torch.Tensor | None
    activations: str | None
    activation_rule: str | None
    activation_scale: torch.Tensor | None  # NVFP4 activations have this global scale.
    max_tokens: int  # The kernels are ready for so many tokens. A longer x is multiplied in parts.
    gated: bool  # The first half of the rows is the gate, the second is up, and the result is SwiGLU's.

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.codes.shape[0] // (1 + self.gated))


def _run(*values: Any) -> torch.Tensor:
    """Takes the fields of `Arguments`."""
    x, codes, scales, row_scales, bias, activations, rule, activation_scale, max_tokens, gated = values
    # A replay compares the tensors itself, so its name holds the rest: the format, and the options.
    name = row_scales is None, activations, rule, max_tokens, gated
    tensors = [own for own in (x, codes, scales, row_scales, bias) if own is not None]
    if (result := plan_cache.replays.run(name, tensors)) is not None:
        return result
    if x.ndim != 2:
        return _run(x.view(-1, x.shape[-1]), *values[1:]).view(Arguments(*values).result_shape)
    if x.shape[0] > max_tokens:
        return torch.cat([_run(part, *values[1:]) for part in x.split(max_tokens)])

    format = MXFP4.name if row_scales is None else NVFP4.name
    weights = codes, scales, row_scales, bias
    if gated:
        first, up = map(_projection, (format, format), *map(_halves, weights))
    else:
        first, up = _projection(format, *weights), None
    if activations == NVFP4.name:
        tokens = quantize(x, activations, rule=rule, global_scale=activation_scale)
        return autograd.linear(Linear(tokens, first, up, epilogue=Epilogue(x.dtype)))
    problem = Linear(x, first, up, Prologue.of(activations, rule))
    plan = plan_cache.linear.eager_plan(problem)
    return (
        library.linear(problem) if plan is None else plan_cache.replays.record(name, tensors, problem, plan)
    )


def _projection(format: str, codes: Any, scales: Any, row_scales: Any, bias: Any) -> Projection:
    return Projection(FP4Tensor._unchecked(codes, scales, format, row_scales), bias)


def _halves(tensor: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return (None, None) if tensor is None else tensor.chunk(2)


def _fake(call: Arguments) -> torch.Tensor:
    return call.x.new_empty(call.result_shape)


_library = torch.library.Library("fp4kit", "FRAGMENT")
_library.define(
    "_served_linear(Tensor x, Tensor codes, Tensor scales, Tensor? row_scales, Tensor? bias, "
    "str? activations, str? activation_rule, Tensor? activation_scale, int max_tokens, bool gated) -> Tensor"
)
_library.impl("_served_linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fp4kit::_served_linear", lambda *values: _fake(Arguments(*values)), lib=_library)
OPERATOR = torch.ops.fp4kit._served_linear.default
