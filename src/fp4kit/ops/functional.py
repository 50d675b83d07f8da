"""The public functions."""

import torch

from ..core import validation
from ..core.checks import check_tensor
from ..core.formats import FLOAT_DTYPES, ID_DTYPES
from ..core.plans import Explanation
from ..core.problems import (
    DEFAULT_EPILOGUE,
    DEFAULT_PROLOGUE,
    Dequantization,
    Epilogue,
    Linear,
    MoE,
    Projection,
    Prologue,
    Quantization,
)
from ..core.tensor import FP4Tensor, is_number, number_to_tensor
from ..dispatch import plan_cache
from . import autograd, library


def quantize(
    x: torch.Tensor,
    format: str = "nvfp4",
    *,
    rule: str | None = None,
    global_scale: torch.Tensor | float | None = None,
    scale_layout: str = "plain",
) -> FP4Tensor:
    """Quantize along the last axis. Every device gives the same bytes.

    A block that holds NaN or Inf gets a NaN scale.

    Args:
        x: [..., K] in bfloat16, float16 or float32, with K a multiple of the format's block.
        format: "nvfp4" or "mxfp4".
        rule: how block scales are chosen. MXFP4: "even" (default), "floor", "ceil" or "rceil".
            NVFP4: "nearest" (default). Both: "mse", which tries nearby scales too.
        global_scale: NVFP4 only. A positive number, or a float32 tensor that broadcasts against
            `x.shape[:-1]`. `None` takes the largest finite magnitude over 2688; pass 1.0 for none.
        scale_layout: "plain", "cublas" or "aiter", which like aiter takes [E, N, K] as [E * N, K].
    """
    if is_number(global_scale):
        check_tensor("x", x, FLOAT_DTYPES)
        if not global_scale > 0:
            raise ValueError(f"global_scale must be positive and finite in float32, got {global_scale}")
    problem = Quantization(x, format, rule, number_to_tensor(global_scale, x), scale_layout)
    return library.run(problem, plan_cache.quantize, library.quantize)


def dequantize(q: FP4Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Expand to bfloat16, float16 or float32: `code * block scale * global scale`, computed in float32."""
    return library.run(Dequantization(q, dtype), plan_cache.dequantize, library.dequantize)


def linear(
    x: torch.Tensor | FP4Tensor,
    w: FP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    activation_rule: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    allow_fp8: bool = False,
) -> torch.Tensor:
    """`x w^T + bias`, like `torch.nn.functional.linear`, with exact products and one final rounding.

    Args:
        x: [..., K]. A bfloat16, float16 or float32 tensor (weight-only), or an FP4Tensor (FP4 x FP4).
        w: [N, K]; or [L, N, K] with x [L, M, K], for a batched matmul.
        bias: [N], or [L, N] in a batched matmul, in any of the three float dtypes.
        activations: "nvfp4" or "mxfp4" quantizes a float x on the way, as `quantize(x, activations)` would.
            "fp8" lets each token, and NVFP4 weights, be rounded to FP8 where that is quicker, which is for
            many tokens on Hopper. Other calls stay exact, and `explain` says which route runs.
        activation_rule: the `rule` of that quantization. Any but the default may cost one more launch.
        out_dtype: the result's dtype. By default x's, or bfloat16 for an FP4Tensor.
        out: a tensor of the result's shape and dtype to fill and return.
        allow_fp8: lets a large MXFP4 x MXFP4 matmul with a 16-bit result run on Hopper's FP8 tensor cores.
            That is quicker, but their accumulator is narrower, so the numerical contract no longer holds.
    """
    prologue, epilogue = _options(activations, activation_rule, allow_fp8, out_dtype)
    problem = Linear(x, Projection(w, bias), None, prologue, epilogue, None, out)
    return autograd.linear(problem)


def swiglu(
    x: torch.Tensor | FP4Tensor,
    gate: FP4Tensor,
    up: FP4Tensor,
    *,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    activations: str | None = None,
    activation_rule: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    allow_fp8: bool = False,
) -> torch.Tensor:
    """`silu(x gate^T + gate_bias) * (x up^T + up_bias)`, fused, and float32 until the last rounding.

    `gate` and `up` share a shape and a format. Each keeps its own global scale, and they may be strided
    views of one tensor. The other arguments are those of `linear`.
    """
    prologue, epilogue = _options(activations, activation_rule, allow_fp8, out_dtype)
    problem = Linear(x, Projection(gate, gate_bias), Projection(up, up_bias), prologue, epilogue, None, out)
    return autograd.linear(problem)


def grouped_linear(
    x: torch.Tensor | FP4Tensor,
    w: FP4Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    activation_rule: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear` with other weights for each group of consecutive rows of x, whose sizes stay on the device.

    Rows past the last offset give zeros. Offsets that fall, or lie outside 0 to M, raise ValueError on the
    CPU. On a GPU they make the whole result NaN. NVFP4 `activations` take their global scale from all rows,
    so fill the unused ones with zeros.

    Args:
        x: [M, K].
        w: [E, N, K].
        offsets: int32 [E], on x's device. The end of each group; the first starts at row 0.
        bias: [E, N] or [N].

    The other arguments are those of `linear`.
    """
    if offsets is None:
        raise TypeError("offsets must be a torch.Tensor, got None")
    prologue, epilogue = _options(activations, activation_rule, False, out_dtype)
    problem = Linear(x, Projection(w, bias), None, prologue, epilogue, offsets, out)
    return autograd.linear(problem)


def moe(
    x: torch.Tensor | FP4Tensor,
    gate: FP4Tensor,
    up: FP4Tensor,
    down: FP4Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    gating: str = "swiglu",
    swiglu_alpha: float | None = None,
    swiglu_limit: float | None = None,
    activations: str | None = None,
    activation_rule: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A mixture-of-experts layer: for each token, the weighted sum of its experts' gated MLPs.

    The hidden values between the two matmuls are rounded to x's dtype, or to bfloat16 for an FP4Tensor. If x
    and the result are both bfloat16, each expert's result may be rounded to that too. All else is float32
    until the last rounding. Only experts that have tokens are read, and the routing stays on the device.

    Args:
        x: [..., K], a float tensor or an FP4Tensor.
        gate, up: [E, I, K], in one format. They may be views of one concatenated or interleaved tensor.
        down: [E, N, I].
        topk_ids: [..., top k], int32 or int64. A negative id is an empty slot, and a repeated one counts each
            time. One of E or more raises ValueError on the CPU. On a GPU it makes that token's result NaN.
        topk_weights: the shape of `topk_ids`, in any float dtype. They also weigh `down_bias`.
        gate_bias, up_bias, down_bias: [E, I], [E, I] and [E, N].
        gating: with `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`, "swiglu" is
            `g * sigmoid(alpha * g) * u`, and "gpt-oss" is `g * sigmoid(alpha * g) * (u + 1)`.
        swiglu_alpha, swiglu_limit: by default 1 and no limit for "swiglu", and 1.702 and 7 for "gpt-oss".
        activations: "nvfp4" or "mxfp4" quantizes the hidden values, and x unless it is an FP4Tensor. NVFP4's
            global scale comes from all tokens, so fill any padding with zeros. "fp8" applies to both
            matmuls, as in `linear`.
        activation_rule: the `rule` by which both are quantized, as in `quantize`.
        out_dtype, out: as in `linear`.
    """
    prologue, epilogue = _options(activations, activation_rule, False, out_dtype)
    if not (gating == "swiglu" and swiglu_alpha is None and swiglu_limit is None):
        epilogue = Epilogue(out_dtype, validation.gating_of(gating, swiglu_alpha, swiglu_limit))
    problem = MoE(
        x,
        Projection(gate, gate_bias),
        Projection(up, up_bias),
        Projection(down, down_bias),
        topk_ids,
        topk_weights,
        prologue,
        epilogue,
        out,
    )
    return autograd.moe(problem)


def explain(
    x: torch.Tensor | FP4Tensor,
    w: FP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    up: FP4Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    activations: str | None = None,
    activation_rule: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    allow_fp8: bool = False,
    offsets: torch.Tensor | None = None,
    down: FP4Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
) -> Explanation:
    """Say which kernel `linear` would run, and why; with `up`, which `swiglu` would, `w` being its gate.

    With `offsets` it answers for `grouped_linear`, and with `up`, `down` and `topk_ids` for `moe`.

    Nothing is computed. Print the result, or read its `backend`, `kernel`, `reason` and `launches`.
    Its `in_fp8` says whether a call with `activations="fp8"` is rounded to FP8.
    """
    if up is None and up_bias is not None:
        raise ValueError("up_bias must be None without up, got a tensor")
    if offsets is not None and not (up is None and down is None and topk_ids is None):
        raise ValueError("offsets must be None with up, down or topk_ids, got a tensor")
    first, epilogue = Projection(w, bias), Epilogue(out_dtype)
    if down is not None or topk_ids is not None:
        check_tensor("topk_ids", topk_ids, ID_DTYPES)
        validation.check_fp4("up", up)
        validation.check_fp4("down", down)
        assert up is not None
        assert down is not None
        assert topk_ids is not None
        weights = torch.empty_like(topk_ids, dtype=torch.float32)
        projections = first, Projection(up, up_bias), Projection(down)
        layer = MoE(
            x, *projections, topk_ids, weights, Prologue.of(activations, activation_rule), epilogue, out
        )
        return plan_cache.moe.plan(layer).explanation
    second = None if up is None else Projection(up, up_bias)
    problem = Linear(
        x, first, second, Prologue.of(activations, activation_rule, allow_fp8), epilogue, offsets, out
    )
    return plan_cache.linear.plan(problem).explanation


def _options(
    activations: str | None, rule: str | None, allow_fp8: bool, out_dtype: torch.dtype | None
) -> tuple[Prologue, Epilogue]:
    is_default = activations is None and rule is None and allow_fp8 is False
    return (
        DEFAULT_PROLOGUE if is_default else Prologue.of(activations, rule, allow_fp8),
        DEFAULT_EPILOGUE if out_dtype is None else Epilogue(out_dtype),
    )
