"""The route through torch's scaled_mm: torch's own checks on meta tensors, and what its arguments mean."""

import oracle
import pytest
import simulator
import torch
from operands import BF16, FP16, FP32, assert_linear_contract, each, random_floats, random_fp4
from torch.nn.functional import ScalingType, SwizzleType

from fp4kit import FP4Tensor, explain, linear, use_backend
from fp4kit.backends.triton import VENDOR, vendor
from fp4kit.dispatch import routing
from fp4kit.runtime.device import GpuFacts

M, N, K = 130, 32, 1024
TORCH = torch.__version__


@pytest.fixture(autouse=True)
def _blackwell(monkeypatch):
    """Its scaled_mm passes torch's checks, then computes what torch documents."""
    simulator.simulate(monkeypatch, "sm_100")
    monkeypatch.setattr(routing, "_BACKENDS", {"cublas": VENDOR, **routing._BACKENDS})
    monkeypatch.setattr(torch, "__version__", type(TORCH)("2.14.0"))
    real = vendor.scaled_mm

    def scaled_mm(*arguments):
        checked = real(*torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments))
        a, b, a_scales, a_recipe, b_scales, b_recipe, a_swizzle, b_swizzle, bias, dtype = arguments
        if a.is_meta:
            return checked
        x, w = decode(a, a_scales, a_recipe, a_swizzle), decode(b.T, b_scales, b_recipe, b_swizzle)
        alpha = a_scales[1] * b_scales[1] if len(a_scales) > 1 else 1  # in float32
        result = (x @ w.T * alpha + (0 if bias is None else bias)).to(dtype)
        assert (result.shape, result.dtype) == (checked.shape, checked.dtype)
        return result

    monkeypatch.setattr(vendor, "scaled_mm", scaled_mm)


def decode(codes, scales, recipe, swizzle):
    assert swizzle == [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE][: len(scales)]
    assert recipe[1:] == [ScalingType.TensorWise] * (len(scales) - 1)
    format = {ScalingType.BlockWise1x16: "nvfp4", ScalingType.BlockWise1x32: "mxfp4"}[recipe[0]]
    blocks = scales[0].view(torch.uint8) & (0x7F if format == "nvfp4" else 0xFF)  # the hardware has no sign
    return oracle.decode(FP4Tensor(codes, blocks, format, scale_layout="cublas"))


def operand(format, rows, k=K, **options):
    options = {"scale_layout": "cublas", "scale_bytes": range(0x7F) if format == "nvfp4" else None} | options
    return random_fp4(format, (rows, k), "cpu", **options)


def assert_vendor_is_right(x, w, bias=None, tokens=None, **options):
    explanation = explain(x, w, bias, **options)
    assert explanation.backend == "cublas"
    assert_linear_contract(linear(x, w, bias, **options), x if tokens is None else tokens, w, bias)


@each("k", [128, K])
def test_both_formats(format, k):
    x, w = operand(format, M, k), operand(format, N, k)
    if format == "mxfp4" and k > 128 and TORCH < "2.14":  # its meta check takes K/2 for K
        assert "torch refuses it (for MX scaling" in explain(x, w).reason
    else:
        assert_vendor_is_right(x, w)


@each("dtype", [BF16, FP16, FP32])
@each("x_global w_global", [("auto", "auto"), (None, "auto"), ("auto", None)])
def test_global_scales_and_a_bias(dtype, x_global, w_global):
    x, w = operand("nvfp4", M, global_scale=x_global), operand("nvfp4", N, global_scale=w_global)
    assert_vendor_is_right(
        x, w, None if dtype == FP32 else random_floats((N,), dtype, "cpu"), out_dtype=dtype
    )


def test_float_tokens_of_several_axes_are_quantized_into_its_layout():
    x = random_floats((2, M // 2, K), BF16, "cpu")
    global_scale = torch.tensor(oracle.automatic_global_scale(x))
    tokens = FP4Tensor(*oracle.quantize(x, "nvfp4"), "nvfp4", global_scale)
    assert_vendor_is_right(x, operand("nvfp4", N), tokens=tokens, activations="nvfp4")


def test_a_negative_scale_is_repaired():
    x, w = operand("nvfp4", M), operand("nvfp4", N, scale_bytes=range(0x70, 0x7F))
    w.scales.view(torch.uint8).view(-1)[0] |= 0x80
    assert_vendor_is_right(x, w)


def test_global_scales_whose_product_underflows():
    large = {"scale_bytes": range(0x70, 0x7F)}
    x, w = (
        operand("nvfp4", M, 64, global_scale=2.0**-75, **large),
        operand("nvfp4", N, 64, global_scale=2.0**-76, **large),
    )
    assert_vendor_is_right(x, w, out_dtype=FP32)


@each("version gpus", [("2.13.0", 1), ("2.14.0", 2)])
def test_global_scales_stay_out_of_a_buffer_that_calls_share(monkeypatch, version, gpus):
    monkeypatch.setattr(torch, "__version__", type(TORCH)(version))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    bare = operand("nvfp4", M, global_scale=None), operand("nvfp4", N, global_scale=None)
    assert explain(*bare).backend == "cublas"
    assert explain(bare[0], operand("nvfp4", N)).backend == "triton-fp4"


def test_sm_120_has_no_mxfp4(monkeypatch):
    simulator.pretend(monkeypatch, GpuFacts.typical("sm_120"))
    assert "only on sm_100" in explain(operand("mxfp4", M, 128), operand("mxfp4", N, 128)).reason


def test_few_tokens_and_an_out_reach_it_only_when_forced():
    x, w, out = operand("nvfp4", 20), operand("nvfp4", N), torch.empty(20, N, dtype=BF16)
    assert explain(x, w).backend == "triton-fp4"
    with use_backend("cublas"):
        assert_vendor_is_right(x, w, out=out)


REFUSALS = {
    "cublas layout": lambda: (operand("nvfp4", M), operand("nvfp4", N, scale_layout="plain")),
    "multiple of 4 blocks": lambda: (operand("mxfp4", M, 192), operand("mxfp4", N, 192)),
    "more than one global scale": lambda: (
        operand("nvfp4", M),
        operand("nvfp4", N, global_scale=torch.ones(N)),
    ),
    "no bias": lambda: (operand("mxfp4", M), operand("mxfp4", N), torch.ones(N, dtype=BF16)),
    "result's 16-bit dtype": lambda: (operand("nvfp4", M), operand("nvfp4", N), torch.ones(N)),
    "multiple of 16": lambda: (operand("nvfp4", M), operand("nvfp4", 24)),
}


@each("reason", list(REFUSALS))
def test_what_it_cannot_take_goes_to_our_kernel(reason):
    explanation = explain(*REFUSALS[reason]())
    assert explanation.backend == "triton-fp4"
    assert reason in explanation.reason
