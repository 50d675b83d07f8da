"""The rules that the arguments of each op must meet. They look at metadata only, never at content."""

import torch

from . import swizzles
from .checks import check_blocks, check_broadcasts, check_device, check_dtype, check_name, check_tensor
from .formats import ACTIVATIONS, FLOAT_DTYPES, FORMATS, FP8, ID_DTYPES, NVFP4
from .problems import (
    GATINGS,
    Dequantization,
    Gating,
    Linear,
    LinearList,
    MoE,
    Projection,
    Prologue,
    Quantization,
)
from .tensor import FP4Tensor, check_global_scale, is_number


def check_quantization(problem: Quantization) -> None:
    check_tensor("x", problem.x, FLOAT_DTYPES)
    check_name("format", problem.format, FORMATS)
    check_name("scale_layout", problem.scale_layout, swizzles.SCALE_LAYOUTS)
    spec = FORMATS[problem.format]
    check_blocks("x", problem.x.shape, spec.name, spec.block)
    if problem.rule is not None:
        check_name(f"rule for {spec.name}", problem.rule, spec.rules)
    if problem.global_scale is not None:
        if spec is not NVFP4:
            raise ValueError(
                f"global_scale must be None for {spec.name}, whose scales need none, got a value"
            )
        check_global_scale(problem.global_scale, "x", problem.x)


def check_dequantization(problem: Dequantization) -> None:
    check_fp4("q", problem.q)
    check_dtype("dtype", problem.dtype, FLOAT_DTYPES)


def check_activations(activations: str | None, rule: str | None) -> None:
    if activations is not None:
        check_name("activations", activations, ACTIVATIONS)
    if rule is None:
        return
    if activations is None:
        raise ValueError(f"activation_rule must be None without activations, got {rule!r}")
    if activations == FP8:
        raise ValueError(f"activation_rule must be None for fp8, which has only one rounding, got {rule!r}")
    check_name(f"activation_rule for {activations}", rule, FORMATS[activations].rules)


def check_linear(problem: Linear) -> None:
    x, w, offsets = problem.x, problem.w, problem.offsets
    prologue, allow_fp8 = problem.prologue, problem.prologue.allow_fp8
    w_name, bias_name = ("gate", "gate_bias") if problem.gated else ("w", "bias")
    check_fp4(w_name, w)
    if offsets is not None:
        _check_offsets(offsets, w_name, w)
    elif w.ndim not in (2, 3):
        raise ValueError(f"{w_name} must have shape [N, K] or [L, N, K], got {tuple(w.shape)}")
    _check_x(x, w_name, w, ("M",) if offsets is not None else (w.shape[0], "M") if w.ndim == 3 else None)
    if prologue.public_activations is not None and isinstance(x, FP4Tensor):
        raise ValueError(
            f"activations must be None when x is already an FP4Tensor, got {prologue.public_activations!r}"
        )
    _check_prologue(prologue, x=x)
    _check_bias(bias_name, problem.projection.bias, w_name, w)
    if problem.up is not None:
        _check_up(problem.up, w)
    _check_result(problem)
    if not isinstance(allow_fp8, bool):
        raise TypeError(f"allow_fp8 must be True or False, got {type(allow_fp8).__name__} {allow_fp8!r}")


def check_linear_list(problem: LinearList) -> None:
    for entry in problem:
        check_linear(entry)
        check_device("every group", entry.device, "the first", problem.device)


def check_moe(problem: MoE) -> None:
    x, ids, weights = problem.x, problem.ids, problem.weights
    check_experts(problem.gate, problem.up, problem.down, problem.prologue)
    _check_x(x, "gate", problem.gate.w, None)
    if problem.prologue.fp8_activations and isinstance(x, FP4Tensor):
        raise ValueError(f"activations must not be {FP8!r} when x is already an FP4Tensor")
    check_tensor("topk_ids", ids, ID_DTYPES)
    check_device("topk_ids", ids.device, "x", x.device)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        expected = ", ".join(map(str, (*x.shape[:-1], "top k")))
        raise ValueError(
            f"topk_ids must have shape [{expected}] for x of shape {tuple(x.shape)}, got {tuple(ids.shape)}"
        )
    check_tensor("topk_weights", weights, FLOAT_DTYPES)
    check_device("topk_weights", weights.device, "x", x.device)
    if weights.shape != ids.shape:
        raise ValueError(
            f"topk_weights must have the shape of topk_ids, {tuple(ids.shape)}, got {tuple(weights.shape)}"
        )
    _check_result(problem)


def check_linear_layer(weight: FP4Tensor, bias: torch.Tensor | None, prologue: Prologue) -> None:
    check_fp4("weight", weight)
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape [N, K], got {tuple(weight.shape)}")
    _check_bias("bias", bias, "weight", weight)
    _check_prologue(prologue, weight=weight)


def check_experts(gate: Projection, up: Projection, down: Projection, prologue: Prologue) -> None:
    check_fp4("gate", gate.w)
    _check_stack("gate", gate.w)
    _check_bias("gate_bias", gate.bias, "gate", gate.w)
    _check_up(up, gate.w)
    check_fp4("down", down.w)
    check_device("down", down.w.device, "gate", gate.w.device)
    experts, inner, _ = gate.w.shape
    if down.w.ndim != 3 or (down.w.shape[0], down.w.shape[2]) != (experts, inner):
        raise ValueError(
            f"down must have shape [{experts}, N, {inner}] for gate of shape {tuple(gate.w.shape)}, "
            f"got {tuple(down.w.shape)}"
        )
    _check_bias("down_bias", down.bias, "down", down.w)
    _check_prologue(prologue, gate=gate.w, down=down.w)


def gating_of(name: str, alpha: float | None, limit: float | None) -> Gating:
    check_name("gating", name, GATINGS)
    for argument, value in ("swiglu_alpha", alpha), ("swiglu_limit", limit):
        if value is not None and not is_number(value):
            raise TypeError(f"{argument} must be a number or None, got {type(value).__name__}")
    if alpha is not None and not 2.0**-20 <= alpha <= 2.0**20:
        raise ValueError(f"swiglu_alpha must be from 2^-20 to 2^20, got {alpha}")
    if limit is not None and not limit > 0:
        raise ValueError(f"swiglu_limit must be positive, got {limit}")
    usual = GATINGS[name]
    return Gating(
        usual.alpha if alpha is None else float(alpha),
        usual.limit if limit is None else float(limit),
        usual.shift,
    )


def check_fp4(argument: str, value: object) -> None:
    if not isinstance(value, FP4Tensor):
        raise TypeError(f"{argument} must be an FP4Tensor, got {type(value).__name__}")
    value._check()  # Its attributes may have been replaced since it was made.


def _check_prologue(prologue: Prologue, **operands: torch.Tensor | FP4Tensor) -> None:
    """The activations that are quantized to FP4 have the K of the `operands`, which must be whole blocks."""
    check_activations(prologue.public_activations, prologue.activation_rule)
    if (format := prologue.activations) is not None:
        for name, operand in operands.items():
            check_blocks(name, operand.shape, format, FORMATS[format].block)


def _check_stack(argument: str, w: FP4Tensor) -> None:
    if w.ndim != 3:
        raise ValueError(f"{argument} must have shape [E, N, K], got {tuple(w.shape)}")


def _check_offsets(offsets: torch.Tensor, w_name: str, w: FP4Tensor) -> None:
    _check_stack(w_name, w)
    check_tensor("offsets", offsets, (torch.int32,))
    check_device("offsets", offsets.device, w_name, w.device)
    if offsets.shape != (w.shape[0],):
        raise ValueError(
            f"offsets must hold the end of each of the {w.shape[0]} groups of {w_name}, with no leading 0, "
            f"got shape {tuple(offsets.shape)}"
        )


def _check_up(up: Projection, gate: FP4Tensor) -> None:
    check_fp4("up", up.w)
    check_device("up", up.w.device, "gate", gate.device)
    if up.w.shape != gate.shape:
        raise ValueError(f"up must have gate's shape {tuple(gate.shape)}, got {tuple(up.w.shape)}")
    if up.w.format != gate.format:
        raise ValueError(f"up must have gate's format {gate.format!r}, got {up.w.format!r}")
    _check_bias("up_bias", up.bias, "up", up.w)


def _check_x(
    x: torch.Tensor | FP4Tensor, w_name: str, w: FP4Tensor, leading: tuple[int | str, ...] | None
) -> None:
    """`leading` has a size or a name for each axis of x but the last. None allows any leading axes."""
    if isinstance(x, FP4Tensor):
        check_fp4("x", x)
    else:
        check_tensor("x", x, FLOAT_DTYPES)
    check_device("x", x.device, w_name, w.device)
    k = w.shape[-1]
    if leading is None:
        fits = x.ndim > 0
    else:
        fits = x.ndim == len(leading) + 1 and (isinstance(leading[0], str) or x.shape[0] == leading[0])
    if not fits or x.shape[-1] != k:
        expected = ", ".join(map(str, (*(leading or ("...",)), k)))
        raise ValueError(
            f"x must have shape [{expected}] for {w_name} of shape {tuple(w.shape)}, got {tuple(x.shape)}"
        )


def _check_bias(argument: str, bias: torch.Tensor | None, w_name: str, w: FP4Tensor) -> None:
    if bias is not None:
        check_tensor(argument, bias, FLOAT_DTYPES)
        check_device(argument, bias.device, w_name, w.device)
        if bias.shape[-1:] != w.shape[-2:-1]:
            raise ValueError(
                f"{argument} must have one entry for each of the {w.shape[-2]} rows of {w_name}, "
                f"got shape {tuple(bias.shape)}"
            )
        check_broadcasts(argument, bias.shape, w.shape[:-1], f"{w_name}.shape[:-1]")


def _check_result(problem: Linear | MoE) -> None:
    if problem.epilogue.out_dtype is not None:
        check_dtype("out_dtype", problem.epilogue.out_dtype, FLOAT_DTYPES)
    if (out := problem.out) is None:
        return
    check_tensor("out", out, FLOAT_DTYPES)
    if out.dtype != problem.result_dtype:
        raise TypeError(
            f"out must have the result's dtype {problem.result_dtype} (out_dtype changes it), got {out.dtype}"
        )
    check_device("out", out.device, "x", problem.x.device)
    if out.shape != problem.result_shape:
        raise ValueError(f"out must have the result's shape {problem.result_shape}, got {tuple(out.shape)}")
    if not torch.compiler.is_compiling() and out.numel() and _may_overlap_itself(out):
        raise ValueError(
            f"out must not overlap itself, got strides {out.stride()} for shape {tuple(out.shape)}"
        )


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
