"""Bad input raises TypeError for types and dtypes and ValueError for the rest, naming the argument."""

import math
import re

import pytest
import torch
from numpy import s_
from operands import BF16, FP16, FP32, each, guarded_output, random_fp4

from fp4kit import (
    FP4Experts,
    FP4Tensor,
    dequantize,
    explain,
    gpumode,
    grouped_linear,
    layouts,
    linear,
    moe,
    quantize,
    swiglu,
)

U8, I32 = torch.uint8, torch.int32


def zeros(*shape, dtype=BF16):
    """On the default device, which each test sets."""
    return torch.zeros(shape, dtype=dtype)


def fp4(*shape, format="nvfp4"):
    blocks = shape[-1] // {"nvfp4": 16, "mxfp4": 32}[format]
    return FP4Tensor(
        zeros(*shape[:-1], shape[-1] // 2, dtype=U8), zeros(*shape[:-1], blocks, dtype=U8), format
    )


def altered(q, **attributes):
    for name, value in attributes.items():
        setattr(q, name, value)
    return q


def cases(*rows):
    """Rows of: the argument, a function that makes its bad value, the error, and words of its message."""
    return pytest.mark.parametrize("case", rows, ids=[f"{row[0]}-{row[3]}" for row in rows])


def assert_refused(function, device, good, case):
    argument, make_value, error, words = case
    with torch.device(device):
        arguments, value = good(), make_value()
    # The second time, a good call that differs in this argument alone has left its plan behind.
    for _ in range(2):
        with pytest.raises(error, match=rf"^{argument}\b.*{re.escape(words)}"):
            function(**{**arguments, argument: value})
        function(**arguments)


PRODUCT_CASES = [
    ("x", lambda: None, TypeError, "NoneType"),
    ("x", lambda: [0.0] * 64, TypeError, "list"),
    ("x", lambda: zeros(3, 64, dtype=torch.float64), TypeError, "got torch.float64"),
    ("x", lambda: zeros(3, 64, dtype=torch.int16), TypeError, "got torch.int16"),
    ("x", lambda: zeros(3, 64).to_sparse(), TypeError, "sparse"),
    ("x", lambda: zeros(3, 32), ValueError, "got (3, 32)"),
    ("x", lambda: fp4(3, 128), ValueError, "got (3, 128)"),
    ("x", lambda: zeros(), ValueError, "got ()"),
    ("x", lambda: zeros(3, 64).to("meta"), ValueError, "got meta"),
    ("activations", lambda: "int8", ValueError, "'nvfp4', 'mxfp4' or 'fp8', got 'int8'"),
    ("activations", lambda: True, TypeError, "bool"),
    ("activations", lambda: ["nvfp4"], TypeError, "list"),
    ("out_dtype", lambda: torch.float64, TypeError, "got torch.float64"),
    ("out_dtype", lambda: "bfloat16", TypeError, "got 'bfloat16'"),
    ("out", lambda: [], TypeError, "list"),
    ("out", lambda: zeros(3, 8, dtype=FP16), TypeError, "got torch.float16"),
    ("out", lambda: zeros(8, 3), ValueError, "(3, 8), got (8, 3)"),
    ("out", lambda: zeros(1, 3, 8), ValueError, "got (1, 3, 8)"),
    ("out", lambda: zeros(8).expand(3, 8), ValueError, "overlap"),
    ("out", lambda: zeros(24).as_strided((3, 8), (4, 1)), ValueError, "strides (4, 1)"),
    ("out", lambda: zeros(3, 8).to("meta"), ValueError, "got meta"),
]


def weight_cases(name):
    return [
        (name, lambda: None, TypeError, "None"),
        (name, lambda: zeros(8, 64), TypeError, "got Tensor"),
        (name, lambda: fp4(64), ValueError, "got (64,)"),
        (name, lambda: fp4(1, 1, 8, 64), ValueError, "got (1, 1, 8, 64)"),
    ]


def bias_cases(name):
    return [
        (name, lambda: 1.0, TypeError, "float"),
        (name, lambda: zeros(8, dtype=torch.int32), TypeError, "got torch.int32"),
        (name, lambda: zeros(7), ValueError, "got shape (7,)"),
        (name, lambda: zeros(1), ValueError, "got shape (1,)"),
        (name, lambda: zeros(), ValueError, "got shape ()"),
        (name, lambda: zeros(3, 8), ValueError, "got shape (3, 8)"),
        (name, lambda: zeros(8).to("meta"), ValueError, "got meta"),
    ]


@pytest.mark.parametrize("function", [linear, explain])
@cases(*PRODUCT_CASES, *weight_cases("w"), *bias_cases("bias"))
def test_linear(device, function, case):
    assert_refused(function, device, lambda: {"x": zeros(3, 64), "w": fp4(8, 64)}, case)


@cases(
    *PRODUCT_CASES,
    *weight_cases("gate"),
    *weight_cases("up"),
    *bias_cases("gate_bias"),
    *bias_cases("up_bias"),
    ("up", lambda: fp4(9, 64), ValueError, "(8, 64), got (9, 64)"),
    ("up", lambda: fp4(8, 64, format="mxfp4"), ValueError, "'nvfp4', got 'mxfp4'"),
    ("up", lambda: fp4(8, 64).to("meta"), ValueError, "got meta"),
)
def test_swiglu(device, case):
    assert_refused(swiglu, device, lambda: {"x": zeros(3, 64), "gate": fp4(8, 64), "up": fp4(8, 64)}, case)


@cases(
    ("x", lambda: zeros(3, 64), ValueError, "[2, M, 64]"),
    ("x", lambda: zeros(1, 3, 64), ValueError, "got (1, 3, 64)"),
    ("bias", lambda: zeros(3, 8), ValueError, "got shape (3, 8)"),
)
def test_batched_linear(device, case):
    assert_refused(linear, device, lambda: {"x": zeros(2, 3, 64), "w": fp4(2, 8, 64)}, case)


@cases(
    *PRODUCT_CASES,
    *weight_cases("w"),
    *bias_cases("bias"),
    ("x", lambda: zeros(2, 3, 64), ValueError, "[M, 64]"),
    ("x", lambda: zeros(64), ValueError, "got (64,)"),
    ("w", lambda: fp4(8, 64), ValueError, "[E, N, K], got (8, 64)"),
    ("offsets", lambda: None, TypeError, "None"),
    ("offsets", lambda: [1, 3], TypeError, "list"),
    ("offsets", lambda: zeros(2, dtype=torch.int64), TypeError, "got torch.int64"),
    ("offsets", lambda: zeros(3, dtype=I32), ValueError, "no leading 0, got shape (3,)"),
    ("offsets", lambda: zeros(2, 1, dtype=I32), ValueError, "got shape (2, 1)"),
    ("offsets", lambda: zeros(2, dtype=I32).to("meta"), ValueError, "got meta"),
)
@pytest.mark.once_on_cpu
def test_grouped_linear(device, case):
    assert_refused(grouped_linear, device, grouped_arguments, case)


def grouped_arguments():
    return {"x": zeros(3, 64), "w": fp4(2, 8, 64), "offsets": zeros(2, dtype=I32)}


def expert_arguments():
    return {"gate": fp4(2, 32, 64), "up": fp4(2, 32, 64), "down": fp4(2, 8, 32)}


def moe_arguments():
    routing = {"topk_ids": zeros(3, 2, dtype=I32), "topk_weights": zeros(3, 2)}
    return {"x": zeros(3, 64), **expert_arguments(), **routing}


EXPERT_CASES = [
    *weight_cases("gate"),
    *weight_cases("up"),
    *weight_cases("down"),
    *bias_cases("down_bias"),
    ("gate", lambda: fp4(32, 64), ValueError, "[E, N, K], got (32, 64)"),
    ("up", lambda: fp4(3, 32, 64), ValueError, "(2, 32, 64), got (3, 32, 64)"),
    ("up", lambda: fp4(2, 32, 64, format="mxfp4"), ValueError, "'nvfp4', got 'mxfp4'"),
    ("down", lambda: fp4(3, 8, 32), ValueError, "[2, N, 32]"),
    ("down", lambda: fp4(2, 32, 64), ValueError, "got (2, 32, 64)"),
    ("down", lambda: fp4(2, 8, 32).to("meta"), ValueError, "got meta"),
    ("gate_bias", lambda: zeros(2, 64), ValueError, "got shape (2, 64)"),
    ("up_bias", lambda: zeros(3, 32), ValueError, "got shape (3, 32)"),
    ("gating", lambda: "gelu", ValueError, "'swiglu' or 'gpt-oss', got 'gelu'"),
    ("gating", lambda: None, TypeError, "None"),
    ("swiglu_alpha", lambda: 0, ValueError, "got 0"),
    ("swiglu_alpha", lambda: math.nan, ValueError, "got nan"),
    ("swiglu_alpha", lambda: zeros(), TypeError, "Tensor"),
    ("swiglu_limit", lambda: -7.0, ValueError, "got -7.0"),
    ("swiglu_limit", lambda: math.nan, ValueError, "got nan"),
    ("swiglu_limit", lambda: True, TypeError, "bool"),
]


@cases(
    *PRODUCT_CASES,
    *EXPERT_CASES,
    ("topk_ids", lambda: None, TypeError, "NoneType"),
    ("topk_ids", lambda: zeros(3, 2), TypeError, "got torch.bfloat16"),
    ("topk_ids", lambda: zeros(3, 2, dtype=U8), TypeError, "got torch.uint8"),
    ("topk_ids", lambda: zeros(3, dtype=I32), ValueError, "[3, top k]"),
    ("topk_ids", lambda: zeros(2, 3, dtype=I32), ValueError, "got (2, 3)"),
    ("topk_ids", lambda: zeros(3, 2, dtype=I32).to("meta"), ValueError, "got meta"),
    ("topk_weights", lambda: None, TypeError, "NoneType"),
    ("topk_weights", lambda: zeros(3, 2, dtype=I32), TypeError, "got torch.int32"),
    ("topk_weights", lambda: zeros(3, 1), ValueError, "(3, 2), got (3, 1)"),
    ("topk_weights", lambda: zeros(3, 2).to("meta"), ValueError, "got meta"),
)
@pytest.mark.once_on_cpu
def test_moe(device, case):
    assert_refused(moe, device, moe_arguments, case)


@cases(*EXPERT_CASES, ("activations", lambda: "int8", ValueError, "got 'int8'"))
def test_experts_module(case):
    assert_refused(FP4Experts, "cpu", expert_arguments, case)


def group_data(sizes=(8, 8, 64, 1), **changes):
    """A good group, and then one with the changes."""
    codes, blocked = zeros(8, 32, 1, dtype=U8), zeros(32, 4, 1, 4, 1, 1, dtype=U8)
    good = {"a": codes, "b": codes, "c": zeros(8, 8, 1, dtype=FP16), "sfa_b": blocked, "sfb_b": blocked}
    groups = [tuple(group.values()) for group in (good, good | {"c": good["c"].clone()} | changes)]
    return [own[:3] for own in groups], [None] * 2, [own[3:] for own in groups], [(8, 8, 64, 1), sizes]


@cases(
    ("data", lambda: None, TypeError, "NoneType"),
    ("data", lambda: group_data()[:3], ValueError, "got 3 entries"),
    ("data", lambda: (*group_data()[:3], [(8, 8, 64, 1)]), ValueError, "one entry for each group"),
    ("data", lambda: (None, *group_data()[1:]), ValueError, "four lists"),
    ("in group 1, its sizes", lambda: group_data((8, 8, 64)), ValueError, "got 3 entries"),
    ("in group 1, its sizes", lambda: group_data(None), TypeError, "NoneType"),
    ("in group 1, a", lambda: group_data((9, 8, 64, 1)), ValueError, "(9, 32, 1)"),
    ("in group 1, a", lambda: group_data((8, 8, 128, 1)), ValueError, "(8, 64, 1)"),
    ("in group 1, a", lambda: group_data((8, 8, 64, 2)), ValueError, "(8, 32, 2)"),
    ("in group 1, a", lambda: group_data(a=zeros(8, 32, 1)), TypeError, "got torch.bfloat16"),
    ("in group 1, b", lambda: group_data(b=zeros(7, 32, 1, dtype=U8)), ValueError, "got (7, 32, 1)"),
    ("in group 1, c", lambda: group_data(c=zeros(8, 8, 1)), TypeError, "got torch.bfloat16"),
    ("in group 1, c", lambda: group_data(c=zeros(8, 8, dtype=FP16)), ValueError, "got (8, 8)"),
    ("in group 1, sfb_b", lambda: group_data(sfb_b=zeros(8, 4, 1, dtype=U8)), ValueError, "got (8, 4, 1)"),
    ("out", lambda: group_data(c=zeros(8, 8, 1, dtype=FP16).to("meta")), ValueError, "got meta"),
)
def test_group_gemm(case):
    argument, make_data, error, words = case
    gpumode.nvfp4_group_gemm(group_data())
    with pytest.raises(error, match=rf"^{argument}\b.*{re.escape(words)}"):
        gpumode.nvfp4_group_gemm(make_data())


@cases(
    ("x", lambda: None, TypeError, "NoneType"),
    ("x", lambda: fp4(3, 64), TypeError, "FP4Tensor"),
    ("x", lambda: zeros(3, 64, dtype=torch.float64), TypeError, "got torch.float64"),
    ("x", lambda: zeros(3, 24), ValueError, "16, got K = 24"),
    ("x", lambda: zeros(), ValueError, "scalar"),
    ("format", lambda: "NVFP4", ValueError, "got 'NVFP4'"),
    ("format", lambda: None, TypeError, "None"),
    ("rule", lambda: "even", ValueError, "got 'even'"),
    ("rule", lambda: 1, TypeError, "int"),
    ("scale_layout", lambda: "swizzled", ValueError, "got 'swizzled'"),
    ("global_scale", lambda: 0.0, ValueError, "got 0.0"),
    ("global_scale", lambda: -1, ValueError, "got -1"),
    ("global_scale", lambda: math.nan, ValueError, "got nan"),
    ("global_scale", lambda: 1e39, ValueError, "got 1e+39"),
    ("global_scale", lambda: 1e-50, ValueError, "got 1e-50"),
    ("global_scale", lambda: "1", TypeError, "str"),
    ("global_scale", lambda: zeros(), TypeError, "got torch.bfloat16"),
    ("global_scale", lambda: zeros(3, 1, dtype=FP32), ValueError, "got shape (3, 1)"),
    ("global_scale", lambda: zeros(dtype=FP32).to("meta"), ValueError, "got meta"),
)
def test_quantize(device, case):
    assert_refused(quantize, device, lambda: {"x": zeros(3, 64)}, case)


@cases(
    ("x", lambda: zeros(3, 48), ValueError, "32, got K = 48"),
    ("rule", lambda: "nearest", ValueError, "got 'nearest'"),
    ("global_scale", lambda: 1.0, ValueError, "None for mxfp4"),
)
def test_quantize_to_mxfp4(device, case):
    assert_refused(quantize, device, lambda: {"x": zeros(3, 64), "format": "mxfp4"}, case)


@cases(
    ("q", lambda: zeros(3, 64), TypeError, "got Tensor"),
    ("dtype", lambda: torch.int8, TypeError, "got torch.int8"),
    ("dtype", lambda: None, TypeError, "got None"),
)
def test_dequantize(device, case):
    assert_refused(dequantize, device, lambda: {"q": fp4(3, 64)}, case)


def parts(scale_rows=8, **others):
    codes, scales = zeros(8, 32, dtype=U8), zeros(scale_rows, 4, dtype=U8)
    return {"codes": codes, "scales": scales, "format": "nvfp4", **others}


PART_CASES = [
    ("codes", lambda: zeros(8, 32, dtype=torch.int8), TypeError, "got torch.int8"),
    ("codes", lambda: zeros(8, 12, dtype=U8), ValueError, "got K = 24"),
    ("codes", lambda: zeros(dtype=U8), ValueError, "scalar"),
    ("scales", lambda: None, TypeError, "NoneType"),
    (
        "scales",
        lambda: zeros(8, 4, dtype=U8).view(torch.float8_e8m0fnu),
        TypeError,
        "got torch.float8_e8m0fnu",
    ),
    ("scales", lambda: zeros(8, 2, dtype=U8), ValueError, "got (8, 2)"),
    ("scales", lambda: zeros(8, 4, dtype=U8).to("meta"), ValueError, "got meta"),
    ("format", lambda: "fp4", ValueError, "got 'fp4'"),
    ("global_scale", lambda: zeros(dtype=torch.float64), TypeError, "got torch.float64"),
    ("global_scale", lambda: zeros(8, 1, dtype=FP32), ValueError, "got shape (8, 1)"),
    ("global_scale", lambda: zeros(dtype=FP32).to("meta"), ValueError, "got meta"),
    ("scale_layout", lambda: "tiled", ValueError, "got 'tiled'"),
    ("code_layout", lambda: "cublas", ValueError, "got 'cublas'"),
]


@cases(*PART_CASES, ("codes", lambda: b"\0", TypeError, "bytes"))
def test_tensor(case):
    assert_refused(FP4Tensor, "cpu", parts, case)


@cases(*PART_CASES)
def test_attributes_replaced_after_construction(device, case):
    def call(x, w, **attributes):
        return linear(x, altered(w[:], **attributes))

    assert_refused(call, device, lambda: {"x": zeros(3, 64), "w": fp4(8, 64)}, case)


@cases(
    ("scales", lambda: zeros(8, 4, dtype=U8), ValueError, "512 bytes"),
    ("scales", lambda: zeros(4, 128, dtype=U8).T, ValueError, "contiguous"),
)
def test_shuffled_tensor(case):
    assert_refused(FP4Tensor, "cpu", lambda: parts(128, scale_layout="cublas"), case)


@each(
    "scale_layout index error",
    [
        ("plain", s_[:, :16], ValueError),
        ("plain", s_[..., 0], ValueError),
        ("plain", s_[0, :, :], ValueError),
        ("plain", [True] * 4, TypeError),
        ("cublas", 1, ValueError),
        ("cublas", s_[1:], ValueError),
        ("aiter", s_[::2], ValueError),
    ],
)
def test_index(scale_layout, index, error):
    with pytest.raises(error, match=r"^index"):
        random_fp4("nvfp4", (4, 64), "cpu", scale_layout=scale_layout)[index]


def gemm_data(**changes):
    codes, scales = zeros(8, 32, 1, dtype=U8), zeros(8, 4, 1, dtype=U8)
    data = {"a": codes, "b": codes, "sfa": scales, "sfb": scales, "sfa_b": None, "sfb_b": None}
    return tuple({**data, "c": zeros(8, 8, 1, dtype=FP16), **changes}.values())


@cases(
    ("activations", lambda: linear(fp4(3, 64), fp4(8, 64), activations="nvfp4"), ValueError, "already"),
    ("x", lambda: linear(zeros(3, 48), fp4(8, 48), activations="mxfp4"), ValueError, "got K = 48"),
    ("up_bias", lambda: explain(zeros(3, 64), fp4(8, 64), up_bias=zeros(8)), ValueError, "without up"),
    ("offsets", lambda: explain(**grouped_arguments(), up=fp4(2, 8, 64)), ValueError, "None with up"),
    ("topk_ids", lambda: explain(zeros(3, 64), fp4(2, 32, 64), down=fp4(2, 8, 32)), TypeError, "NoneType"),
    (
        "down",
        lambda: FP4Experts(fp4(2, 48, 64), fp4(2, 48, 64), fp4(2, 8, 48), activations="mxfp4"),
        ValueError,
        "got K = 48",
    ),
    ("device", lambda: fp4(8, 64).to(BF16), TypeError, "got torch.bfloat16"),
    ("codes", lambda: FP4Tensor(**parts(code_layout="aiter")), ValueError, "multiples of 16"),
    ("codes", lambda: layouts.to_aiter_codes(zeros(16, 24, dtype=U8)), ValueError, "got (16, 24)"),
    ("codes", lambda: layouts.from_aiter_codes(zeros(16, 16)), TypeError, "got torch.bfloat16"),
    ("scales", lambda: layouts.to_cublas_scales(zeros(4, dtype=U8)), ValueError, "got (4,)"),
    ("scales", lambda: layouts.to_aiter_scales(zeros(4, 4)), TypeError, "got torch.bfloat16"),
    ("scales", lambda: layouts.from_cublas_scales(zeros(128, 4, dtype=U8), 129, 4), ValueError, "got 512"),
    ("rows", lambda: layouts.from_aiter_scales(zeros(256, 8, dtype=U8), -1, 4), ValueError, "got -1"),
    ("columns", lambda: layouts.from_aiter_scales(zeros(256, 8, dtype=U8), 1, 4.0), TypeError, "float"),
    ("data", lambda: gpumode.nvfp4_gemv(None), TypeError, "NoneType"),
    ("data", lambda: gpumode.nvfp4_dual_gemm(gemm_data()), ValueError, "got 7"),
    ("a", lambda: gpumode.nvfp4_gemm(gemm_data(a=zeros(8, 32, dtype=U8))), ValueError, "got (8, 32)"),
    ("b", lambda: gpumode.nvfp4_gemm(gemm_data(b=zeros(8, 64, 1, dtype=U8))), ValueError, "and sfb"),
    ("sfa", lambda: gpumode.nvfp4_gemm(gemm_data(sfa=zeros(8, 4, 1))), TypeError, "got torch.bfloat16"),
    ("c", lambda: gpumode.nvfp4_gemm(gemm_data(c=zeros(8, 8, 1))), TypeError, "got torch.bfloat16"),
    (
        "a",
        lambda: gpumode.nvfp4_gemm(gemm_data(c=zeros(8, 7, 1, dtype=FP16))),
        ValueError,
        "and c do not fit",
    ),
    ("global_scale", lambda: FP4Tensor(**parts(global_scale=1e39)), ValueError, "got 1e+39"),
    ("global_scale", lambda: FP4Tensor(**parts(global_scale=float("nan"))), ValueError, "got nan"),
    ("global_scale", lambda: quantize(zeros(2, 16), global_scale=True), TypeError, "got bool"),
    ("A", lambda: gpumode.mxfp4_mm([None] * 5), TypeError, "NoneType"),
)
def test_other_calls(case):
    argument, call, error, words = case
    with pytest.raises(error, match=rf"^{argument}\b.*{re.escape(words)}"):
        call()


def test_refused_call_writes_nothing(device):
    with torch.device(device):
        x, w, bias = zeros(3, 64), fp4(8, 64), zeros(7)
    with guarded_output((3, 8), BF16, device) as out, pytest.raises(ValueError, match=r"^bias"):
        linear(x, w, bias, out=out)
    assert out.isnan().all()


@pytest.mark.gpu
@cases(
    ("x", lambda: zeros(3, 64).cpu(), ValueError, "got cpu"),
    ("bias", lambda: zeros(8).cpu(), ValueError, "got cpu"),
    ("out", lambda: zeros(3, 8).cpu(), ValueError, "got cpu"),
)
def test_cpu_tensor_beside_cuda_weights(case):
    assert_refused(linear, "cuda", lambda: {"x": zeros(3, 64), "w": fp4(8, 64)}, case)


@pytest.mark.gpu
def test_routing_on_the_cpu_beside_cuda_weights():
    for function, good, name in (
        (grouped_linear, grouped_arguments, "offsets"),
        (moe, moe_arguments, "topk_ids"),
        (moe, moe_arguments, "topk_weights"),
    ):
        assert_refused(function, "cuda", good, (name, good()[name].cpu, ValueError, "got cpu"))
