"""`linear` on operands however they are stored: vendors' layouts, strides, alignment and aliasing."""

import pytest
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FP16,
    FP32,
    SCALE_LAYOUTS,
    SHUFFLED_LAYOUTS,
    arrange,
    arrange_fp4,
    assert_linear_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    each_route,
    few_and_many_tokens,
    guarded_output,
    random_floats,
    random_fp4,
)

from fp4kit import FP4Tensor, linear, quantize, swiglu

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


@each_route
@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_shuffled_weights(device, format, scale_layout, code_layout, m, dtype):
    for *batch, n, k in (272, 1024), (48, 96), (2, 144, 576):
        x = random_floats((*batch, m, k), dtype, device)
        w = random_fp4(format, (*batch, n, k), device, scale_layout=scale_layout, code_layout=code_layout)
        assert_linear_contract(linear(x, w), x, w)


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
@each("tokens batch", [((16,), ()), ((272,), ()), ((3, 16), ()), ((2, 48), (2,))])
def test_shuffled_tokens(device, format, scale_layout, code_layout, tokens, batch):
    x = random_fp4(format, (*tokens, 288), device, scale_layout=scale_layout, code_layout=code_layout)
    w = random_fp4(format, (*batch, 40, 288), device)
    assert_linear_contract(linear(x, w), x, w)


@each("m", [1, 33, 129])
@each("k", [80, 96])
@each("scale_layout", SCALE_LAYOUTS)
def test_padding_never_reaches_the_result(device, scale_layout, k, m):
    def products():
        return linear(x, w), linear(floats, w), linear(floats, w, activations="nvfp4"), swiglu(x, w, w)

    x, w = (random_fp4("nvfp4", (rows, k), device, scale_layout=scale_layout) for rows in (m, 130))
    floats = random_floats((m, k), BF16, device)
    *results, gated = products()
    for result, tokens in zip(results, (x, floats, quantize(floats)), strict=True):
        assert_linear_contract(result, tokens, w)
    assert_swiglu_contract(gated, x, w, w)
    for q in x, w:
        scales = q.scales.view(torch.uint8)
        scales.masked_fill_(scales == 0xFF, 0)
    torch.set_deterministic_debug_mode("default")  # scratch is no longer poisoned either
    for again, result in zip(products(), (*results, gated), strict=True):
        assert_same_bytes(again, result)


@each_route
@each("scale_layout rows", [("cublas", slice(128, 200)), ("aiter", slice(32, 70)), ("plain", slice(3, 70))])
def test_rows_cut_from_larger_weights(device, format, scale_layout, rows, m, dtype):
    x = random_floats((m, 96), dtype, device)
    w = random_fp4(format, (2, 300, 96), device, scale_layout=scale_layout)[1, rows]
    assert_linear_contract(linear(x, w), x, w)


@each_route
def test_storage_dtypes_do_not_matter(device, format, m, dtype):
    x, w = random_floats((m, 256), dtype, device), random_fp4(format, (136, 256), device)
    other = FP4Tensor(
        w.codes.view(torch.float4_e2m1fn_x2), w.scales.view(torch.uint8), format, w.global_scale
    )
    assert_same_bytes(linear(x, other), linear(x, w))


@each_route
@each("arrangement", ARRANGEMENTS)
@each("activations", [None, "nvfp4", "mxfp4"])
def test_strided_tokens(device, activations, arrangement, m, dtype):
    x, w = random_floats((m, 256), dtype, device), random_fp4("nvfp4", (136, 256), device)
    expected = x if activations is None else quantize(x, activations)
    # The contiguous call comes first: its plan must not be reused.
    for tokens in x, arrange(x, arrangement):
        assert_linear_contract(linear(tokens, w, activations=activations), expected, w)


@each_route
@each("arrangement", ARRANGEMENTS)
@each("part", ["codes", "scales"])
def test_strided_weights(device, format, part, arrangement, m, dtype):
    x, w = random_floats((m, 256), dtype, device), random_fp4(format, (136, 256), device)
    for weights in w, arrange_fp4(w, **{part: arrangement}):
        assert_linear_contract(linear(x, weights), x, w)


@few_and_many_tokens
@each("arrangement", ARRANGEMENTS)
@each("part", ["codes", "scales"])
def test_strided_fp4_tokens(device, format, part, arrangement, m):
    x, w = random_fp4(format, (m, 256), device), random_fp4(format, (136, 256), device)
    assert_linear_contract(linear(arrange_fp4(x, **{part: arrangement}), w), x, w)


@each_route
@each("arrangement", ARRANGEMENTS)
@each("out_dtype", [FP16, FP32])
@each("batch", [(), (2,)])
def test_strided_output(device, batch, out_dtype, arrangement, m, dtype):
    x, w = random_floats((*batch, m, 256), dtype, device), random_fp4("nvfp4", (*batch, 136, 256), device)
    with guarded_output((*batch, m, 136), out_dtype, device, arrangement) as out:
        assert linear(x, w, out_dtype=out_dtype, out=out) is out
    assert_linear_contract(out, x, w)


@each_route
@each("batch", [(), (3,)])
def test_leading_axes_that_cannot_be_merged(device, batch, m, dtype):
    x = random_floats((m, 3, 256), dtype, device).transpose(0, 1)
    w = random_fp4("nvfp4", (*batch, 136, 256), device)
    with guarded_output((m, 3, 136), dtype, device) as out:
        linear(x, w, out=out.transpose(0, 1))
    assert_linear_contract(out.transpose(0, 1), x, w)


@each_route
@each("axis", [0, 1, 2])
def test_expanded_tokens(device, axis, m, dtype):
    x = random_floats((2, m, 256), dtype, device).narrow(axis, 0, 1).expand(2, m, 256)
    w = random_fp4("nvfp4", (2, 136, 256), device)
    assert_linear_contract(linear(x, w), x, w)


@each_route
@each("axis", [0, 1])
def test_expanded_weights(device, format, axis, m, dtype):
    x, w = random_floats((2, m, 256), dtype, device), random_fp4(format, (2, 136, 256), device)
    codes, scales = (part.narrow(axis, 0, 1).expand(part.shape) for part in (w.codes, w.scales))
    w = FP4Tensor(codes, scales, format, w.global_scale)
    assert_linear_contract(linear(x, w), x, w)


@each_route
@each("shift", [0, 1])
def test_output_over_the_tokens(device, shift, m, dtype):
    buffer, w = random_floats((m + 1, 1024), dtype, device), random_fp4("nvfp4", (1024, 1024), device)
    x, out = buffer[:m], buffer[shift : m + shift]
    original = x.clone()
    assert_linear_contract(linear(x, w, out=out), original, w)


@each_route
def test_output_over_the_bias(device, m, dtype):
    x, w = random_floats((m, 256), dtype, device), random_fp4("nvfp4", (1024, 256), device)
    out = 8 * random_floats((m, 1024), dtype, device)
    original = out[0].clone()
    assert_linear_contract(linear(x, w, out[0], out=out), x, w, original)


@few_and_many_tokens
@each("first_row", [0, 512])
def test_output_over_the_weights(device, first_row, m):
    x, w = random_floats((m, 256), BF16, device), random_fp4("nvfp4", (1024, 256), device)
    buffer = torch.cat((w.codes, w.codes, w.codes))
    out = buffer[first_row:].view(-1).view(BF16)[: m * 1024].view(m, 1024)
    aliased = FP4Tensor(buffer[:1024], w.scales, "nvfp4", w.global_scale)
    assert_linear_contract(linear(x, aliased, out=out), x, w)
