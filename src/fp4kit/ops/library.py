"""The ops as torch.library operators, which tracing (torch.compile, export, fake tensors) can see.

An FP4Tensor crosses that boundary as three tensors and a string of its format and layouts.
`gradients` gives the operators their backward passes.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from .. import reference
from ..core import swizzles, validation
from ..core.formats import FORMATS, NVFP4
from ..core.problems import Dequantization, Gating, Linear, MoE, Quantization
from ..core.tensor import FP4Tensor, exports_e8m0_as_bytes
from ..core.torch_internals import (
    has_dispatch_modes,
    has_functorch_transforms,
    is_jit_tracing,
    may_have_tangents,
)
from ..dispatch import plan_cache

_Flat = tuple[Any, torch.Tensor | None, torch.Tensor | None, str]

_library = torch.library.Library("fp4kit", "DEF")


def is_traced(problem: tuple[Any, ...]) -> bool:
    """Whether something watches torch's dispatcher, which eager calls skip: it costs as much as a launch."""
    if torch.compiler.is_compiling():
        return True
    if may_have_tangents() and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in _tensors(problem)
    ):
        raise NotImplementedError("fp4kit's ops have no gradients in forward mode")
    return bool(has_dispatch_modes() or is_jit_tracing() or has_functorch_transforms())


def _tensors(problem: tuple[Any, ...]) -> list[torch.Tensor]:
    values = list(problem)
    for value in problem:
        if isinstance(value, FP4Tensor):
            values += value.codes, value.scales, value.global_scale
    return [value for value in values if value is not None and isinstance(value, torch.Tensor)]


def linear(problem: Linear) -> torch.Tensor:
    validation.check_linear(problem)
    x, w, bias, up, up_bias, activations, _, out, allow_fp8, offsets, _ = problem
    operands = (*_flatten(x), *_flatten(w), *_flatten(up))
    result: torch.Tensor = torch.ops.fp4kit._product(
        *operands, bias, up_bias, activations, problem.result_dtype, allow_fp8, offsets
    )
    return result if out is None else out.copy_(result)


def moe(problem: MoE) -> torch.Tensor:
    validation.check_moe(problem)
    operands = (part for operand in problem[:4] for part in _flatten(operand))
    result: torch.Tensor = torch.ops.fp4kit._mixture(
        *operands, *problem[4:9], *problem.gating, problem.activations, problem.result_dtype
    )
    return result if problem.out is None else problem.out.copy_(result)


def quantize(problem: Quantization) -> FP4Tensor:
    validation.check_quantization(problem)
    x, format, rule, global_scale, scale_layout = problem
    given = None if global_scale is None else global_scale.detach()
    codes, scales, *automatic = torch.ops.fp4kit._quantize(x.detach(), format, rule, given, scale_layout)
    if format != "mxfp4" or not exports_e8m0_as_bytes():
        scales = scales.view(FORMATS[format].scale_dtype)
    return FP4Tensor(
        codes, scales, format, automatic[0] if automatic else global_scale, scale_layout=scale_layout
    )


def dequantize(problem: Dequantization) -> torch.Tensor:
    validation.check_dequantization(problem)
    result: torch.Tensor = torch.ops.fp4kit._dequantize(*_flatten(problem.q), problem.dtype)
    return result


def input_gradient(gradient: torch.Tensor, w: FP4Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
    """`gradient w`, batched or grouped as the product was."""
    result: torch.Tensor = torch.ops.fp4kit._input_gradient(gradient, *_flatten(w), offsets)
    return result


def _flatten(operand: torch.Tensor | FP4Tensor | None) -> _Flat:
    if not isinstance(operand, FP4Tensor):
        return operand, None, None, ""
    packing = f"{operand.format} {operand.scale_layout} {operand.code_layout}"
    return operand.codes.view(torch.uint8), operand.scales.view(torch.uint8), operand.global_scale, packing


def _unflatten(values: Any, scales: Any, global_scale: torch.Tensor | None, packing: str) -> Any:
    if scales is None:
        return values
    format, scale_layout, code_layout = packing.split()
    return FP4Tensor(values, scales, format, global_scale, scale_layout=scale_layout, code_layout=code_layout)


def _flat_schema(name: str) -> str:
    return f"Tensor? {name}, Tensor? {name}_scales, Tensor? {name}_global_scale, str {name}_packing"


def as_product(*arguments: Any) -> Linear:
    x, w, up = (_unflatten(*arguments[start : start + 4]) for start in (0, 4, 8))
    bias, up_bias, activations, out_dtype, allow_fp8, offsets = arguments[12:]
    return Linear(x, w, bias, up, up_bias, activations, out_dtype, allow_fp8=allow_fp8, offsets=offsets)


def _run_product(*arguments: Any) -> torch.Tensor:
    problem = as_product(*arguments)
    return plan_cache.linear.plan(problem, validation.check_linear).run(problem)


def _fake_product(*arguments: Any) -> torch.Tensor:
    problem = as_product(*arguments)
    return problem.w.codes.new_empty(problem.result_shape, dtype=problem.result_dtype)


def as_mixture(*arguments: Any) -> MoE:
    operands = (_unflatten(*arguments[start : start + 4]) for start in (0, 4, 8, 12))
    return MoE._make((*operands, *arguments[16:21], Gating(*arguments[21:24]), *arguments[24:], None))


def _run_mixture(*arguments: Any) -> torch.Tensor:
    problem = as_mixture(*arguments)
    return plan_cache.moe.plan(problem, validation.check_moe).run(problem)


def _fake_mixture(*arguments: Any) -> torch.Tensor:
    problem = as_mixture(*arguments)
    return problem.ids.new_empty(problem.result_shape, dtype=problem.result_dtype)


def _run_quantize(*arguments: Any) -> list[torch.Tensor]:
    problem = Quantization(*arguments)
    q = plan_cache.quantize.plan(problem, validation.check_quantization).run(problem)
    automatic = [] if q.global_scale is None or problem.global_scale is not None else [q.global_scale]
    return [q.codes, q.scales.view(torch.uint8), *automatic]


def _fake_quantize(*arguments: Any) -> list[torch.Tensor]:
    x, format, _, global_scale, scale_layout = Quantization(*arguments)
    spec = FORMATS[format]
    shapes = (*x.shape[:-1], x.shape[-1] // 2), swizzles.scales_shape(x.shape, spec.block, scale_layout)
    automatic = [x.new_empty((), dtype=torch.float32)] if spec is NVFP4 and global_scale is None else []
    return [x.new_empty(shape, dtype=torch.uint8) for shape in shapes] + automatic


def _run_dequantize(*arguments: Any) -> torch.Tensor:
    problem = Dequantization(_unflatten(*arguments[:4]), arguments[4])
    return plan_cache.dequantize.plan(problem, validation.check_dequantization).run(problem)


def _fake_dequantize(*arguments: Any) -> torch.Tensor:
    q: FP4Tensor = _unflatten(*arguments[:4])
    return q.codes.new_empty(q.shape, dtype=arguments[4])


def _run_input_gradient(gradient: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """One matrix at a time is expanded, for torch's own matmul."""
    w, offsets = _unflatten(*arguments[:4]), arguments[4]
    result = gradient.new_zeros((*gradient.shape[:-1], w.shape[-1]))
    dtype = torch.float32 if gradient.is_cpu else gradient.dtype  # most CPUs emulate 16-bit products
    parts: list[tuple[FP4Tensor, Any]]
    if offsets is None:
        parts = [(w, ...)] if w.ndim == 2 else [(w[entry], entry) for entry in range(len(w))]
    elif (runs := reference.groups(offsets, len(gradient))) is None:
        return result.fill_(torch.nan)
    else:
        parts = [(w[group], rows) for group, rows in runs]
    with torch.autocast(gradient.device.type, enabled=False):
        for matrix, rows in parts:
            result[rows] = gradient[rows].to(dtype) @ _run_dequantize(*_flatten(matrix), dtype)
    return result


def _fake_input_gradient(gradient: torch.Tensor, codes: torch.Tensor, *_: Any) -> torch.Tensor:
    return gradient.new_empty((*gradient.shape[:-1], 2 * codes.shape[-1]))


def _register(name: str, schema: str, run: Any, fake: Any) -> None:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4kit::{name}", fake, lib=_library)


_register(
    "_product",
    f"({_flat_schema('x')}, {_flat_schema('w')}, {_flat_schema('up')}, "
    "Tensor? bias, Tensor? up_bias, str? activations, ScalarType out_dtype, bool allow_fp8, "
    "Tensor? offsets) -> Tensor",
    _run_product,
    _fake_product,
)
_register(
    "_mixture",
    f"({', '.join(map(_flat_schema, ('x', 'gate', 'up', 'down')))}, Tensor ids, Tensor weights, "
    "Tensor? gate_bias, Tensor? up_bias, Tensor? down_bias, float alpha, float limit, float shift, "
    "str? activations, ScalarType out_dtype) -> Tensor",
    _run_mixture,
    _fake_mixture,
)
_register(
    "_quantize",
    "(Tensor x, str format, str? rule, Tensor? global_scale, str scale_layout) -> Tensor[]",
    _run_quantize,
    _fake_quantize,
)
_register(
    "_dequantize", f"({_flat_schema('q')}, ScalarType dtype) -> Tensor", _run_dequantize, _fake_dequantize
)
_register(
    "_input_gradient",
    f"(Tensor gradient, {_flat_schema('w')}, Tensor? offsets) -> Tensor",
    _run_input_gradient,
    _fake_input_gradient,
)
