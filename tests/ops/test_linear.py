"""`linear` over shapes, dtypes, biases and global scales."""

import oracle
import pytest
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    TOKEN_KINDS,
    assert_equal,
    assert_linear_contract,
    assert_same_bytes,
    each,
    each_route,
    few_and_many_tokens,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
    runs_hopper_kernels,
)

from fp4kit import FP4Tensor, explain, linear, quantize


def check(x, w, bias=None):
    dtype = BF16 if isinstance(x, FP4Tensor) else x.dtype
    with guarded_output((*x.shape[:-1], w.shape[-2]), dtype, w.device) as out:
        assert linear(x, w, bias, out=out) is out
    assert_linear_contract(out, x, w, bias)


@each("m", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 600])
@each("kind", [BF16, FP16, "fp4"])
def test_every_token_count(device, format, kind, m):
    # Rows of the output are aligned only with the first shape.
    for n, k in (200, 576), (131, 2880):
        x = random_tokens(format if kind == "fp4" else kind, (m, k), device)
        check(x, random_fp4(format, (n, k), device))


@pytest.mark.heavy
@each("kind", [BF16, "fp4"])
def test_no_token_count_between_the_tiles_is_wrong(device, format, kind):
    x = random_tokens(format if kind == "fp4" else kind, (1025, 576), device)
    w = random_fp4(format, (200, 576), device)
    for m in *range(1, 137), 191, 192, 193, 255, 511, 512, 513, 1023, 1024, 1025:
        check(x[-m:], w)


@each_route
@each("n k", [(1, 16), (130, 464), (4304, 48), (7, 80)])
def test_odd_number_of_nvfp4_blocks(device, n, k, m, dtype):
    w = random_fp4("nvfp4", (n, k), device)
    check(random_floats((m, k), dtype, device), w)
    check(random_fp4("nvfp4", (m, k), device), w)


@each_route
@each("n k", [(1, 32), (15, 64), (17, 96), (63, 160), (65, 224), (129, 288), (257, 1056), (33, 2880)])
def test_shapes_off_the_tile_grid(device, format, n, k, m, dtype):
    check(random_floats((m, k), dtype, device), random_fp4(format, (n, k), device))


@each("m n k", [(1, 40, 16384), (8, 70, 14336), (9, 128, 7168), (40, 72, 16416), (130, 136, 8192)])
def test_long_rows(device, format, m, n, k):
    x, w = random_floats((m, k), BF16, device), random_fp4(format, (n, k), device)
    check(x, w, random_floats((n,), BF16, device))


@each("m n k", [(1, 40001, 64), (40, 40000, 96), (600, 8200, 160), (4100, 1027, 320), (70000, 8, 32)])
def test_more_tiles_than_multiprocessors(device, format, m, n, k):
    x, w = random_floats((m, k), BF16, device), random_fp4(format, (n, k), device)
    check(x, w, random_floats((n,), BF16, device))


@few_and_many_tokens
@each("kind", TOKEN_KINDS)
@each("out_dtype", [None, *FLOAT_DTYPES])
def test_token_and_output_dtypes(device, format, kind, out_dtype, m):
    x, w = random_tokens(kind, (m, 256), device), random_fp4(format, (136, 256), device)
    result = linear(x, w, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or (kind if kind in FLOAT_DTYPES else BF16))
    assert result.is_contiguous()
    assert_linear_contract(result, x, w)


@few_and_many_tokens
@each("dtype", FLOAT_DTYPES)
@each("activations", ["nvfp4", "mxfp4"])
def test_activations_are_quantized_on_the_way(device, format, activations, dtype, m):
    x, w = random_floats((m, 576), dtype, device), random_fp4(format, (136, 576), device)
    bias = random_floats((136,), dtype, device)
    result = linear(x, w, bias, activations=activations)
    assert result.dtype == dtype
    assert_linear_contract(result, quantize(x, activations), w, bias)


@few_and_many_tokens
@each("k", [16, 80, 464])
def test_activations_with_an_odd_number_of_blocks(device, k, m):
    x, w = random_floats((m, k), BF16, device), random_fp4("nvfp4", (33, k), device)
    assert_linear_contract(linear(x, w, activations="nvfp4"), quantize(x), w)


@each_route
@each("bias_dtype", FLOAT_DTYPES)
@each("step", [0, 1, 3])
def test_bias(device, bias_dtype, step, m, dtype):
    bias = (8 * random_floats((409,), bias_dtype, device)).as_strided((136,), (step,), 1)
    check(random_floats((m, 256), dtype, device), random_fp4("nvfp4", (136, 256), device), bias)


@each_route
@each("shape", [None, (), (1,), (136,)])
def test_global_scale_of_the_weights(device, format, shape, m, dtype):
    global_scale = None if shape is None else random_global_scale(shape, device)
    w = random_fp4(format, (136, 256), device, global_scale=global_scale)
    check(random_floats((m, 256), dtype, device), w, random_floats((136,), dtype, device))


@few_and_many_tokens
@each("k", [80, 256])
@each("tokens", [(), (2,), (2, 1)])
def test_global_scale_for_each_token(device, tokens, k, m):
    x = random_fp4("nvfp4", (*tokens, m, k), device, global_scale=random_global_scale((*tokens, m), device))
    w = random_fp4("nvfp4", (136, k), device, global_scale=random_global_scale((272,), device)[::2])
    check(x, w, random_floats((136,), FP32, device))


@each("shape", [(1,), (3, 1), (5,), (3, 5)])
def test_global_scale_that_broadcasts_over_token_axes(device, format, shape):
    x = random_fp4(format, (3, 5, 64), device, global_scale=random_global_scale(shape, device))
    check(x, random_fp4(format, (24, 64), device))


@each("kind", [BF16, FP32, "nvfp4"])
@each("tokens", [(), (1, 1), (2, 3), (2, 5, 7)])
def test_leading_axes_of_x(device, kind, tokens):
    x, w = random_tokens(kind, (*tokens, 256), device), random_fp4("nvfp4", (136, 256), device)
    bias = random_floats((136,), BF16, device)
    assert_linear_contract(linear(x, w, bias), x, w, bias)


@few_and_many_tokens
@each("kind", TOKEN_KINDS)
@each("batch n", [(1, 136), (2, 136), (3, 37)])
def test_batched_product(device, format, kind, batch, n, m):
    check(random_tokens(kind, (batch, m, 288), device), random_fp4(format, (batch, n, 288), device))


@each_route
@each("scale_shape bias_shape", [((3, 1), (3, 40)), ((3, 40), (40,)), ((40,), (1, 40))])
def test_batched_global_scale_and_bias(device, scale_shape, bias_shape, m, dtype):
    w = random_fp4("nvfp4", (3, 40, 256), device, global_scale=random_global_scale(scale_shape, device))
    check(random_floats((3, m, 256), dtype, device), w, random_floats(bias_shape, dtype, device))


@few_and_many_tokens
def test_batched_activations_share_one_global_scale(device, format, m):
    x, w = random_floats((3, m, 256), BF16, device), random_fp4(format, (3, 40, 256), device)
    x[1] *= 50
    assert_linear_contract(linear(x, w, activations=format), quantize(x, format), w)


@each("kind", [BF16, FP32, "nvfp4"])
def test_batch_above_65535(device, kind):
    batch = 65539
    w = random_fp4("nvfp4", (batch, 3, 32), device, global_scale=random_global_scale((batch, 1), device))
    check(random_tokens(kind, (batch, 1, 32), device), w)


def test_batch_above_65535_is_quantized_on_the_way(device, format):
    x, w = random_floats((65539, 1, 32), BF16, device), random_fp4(format, (65539, 3, 32), device)
    assert_linear_contract(linear(x, w, activations=format), quantize(x, format), w)


@each("kind", [BF16, FP32, "mxfp4"])
@each(
    "x_shape w_shape",
    [
        ((0, 64), (8, 64)),
        ((2, 0, 64), (8, 64)),
        ((3, 64), (0, 64)),
        ((0, 3, 64), (0, 8, 64)),
        ((2, 0, 64), (2, 8, 64)),
        ((0, 0), (0, 0)),
    ],
)
def test_empty_result(device, format, kind, x_shape, w_shape):
    result = linear(random_tokens(kind, x_shape, device), random_fp4(format, w_shape, device))
    assert result.shape == (*x_shape[:-1], w_shape[-2])
    assert result.device.type == device


@each_route
@each("activations", [None, "nvfp4", "mxfp4"])
@pytest.mark.usefixtures("poisoned_allocations")
def test_empty_rows_give_the_bias(device, format, activations, m, dtype):
    x, w = random_floats((m, 0), dtype, device), random_fp4(format, (9, 0), device)
    bias = random_floats((9,), dtype, device)
    assert_equal(linear(x, w, bias, activations=activations), bias.expand(m, 9))
    assert_equal(linear(x, w, activations=activations), torch.zeros(m, 9, dtype=dtype))


@each_route
def test_same_inputs_give_the_same_bits(device, format, m, dtype):
    # Few long rows, so that K is split; float32 shows any change in the order of the sum.
    x, w = random_floats((m, 8192), dtype, device), random_fp4(format, (72, 8192), device)
    first, *others = (linear(x, w, out_dtype=FP32) for _ in range(6))
    for other in others:
        assert_same_bytes(other, first)


@each_route
def test_operands_changed_in_place_are_read_again(device, m, dtype):
    x, w = random_floats((m, 256), dtype, device), random_fp4("nvfp4", (136, 256), device)
    first = linear(x, w)
    before = first.clone()
    x.neg_()
    w.codes.add_(1)
    w.scales.view(torch.uint8).bitwise_and_(0xFE)
    w.global_scale.mul_(3)
    assert_linear_contract(linear(x, w), x, w)
    assert_same_bytes(first, before)


@each_route
@each("activations", [None, "nvfp4"])
def test_operands_are_left_unchanged(device, activations, m, dtype):
    x, w = random_floats((m, 256), dtype, device), random_fp4("nvfp4", (136, 256), device)
    x_before, w_before = x.clone(), oracle.decode(w)
    linear(x, w, activations=activations)
    assert_same_bytes(x, x_before)
    assert_equal(oracle.decode(w), w_before)


@pytest.mark.skipif("config.getoption('--simulate')", reason="the CPU stands in for a GPU")
def test_explain_names_the_kernel_on_the_cpu():
    explanation = explain(random_floats((3, 64), BF16, "cpu"), random_fp4("nvfp4", (8, 64), "cpu"))
    assert (explanation.backend, explanation.kernel) == ("cpu", "gemv")
    assert explanation.kernel in str(explanation)
    assert explanation.reason in str(explanation)


@pytest.mark.gpu
@pytest.mark.skipif(not runs_hopper_kernels(), reason="needs the Hopper kernels")
@each("k", [576, 2880, 4096])
@each("kind", [BF16, FP16, "fp4", FP32])
@each("m kernel", [(1, "gemv"), (2, "gemv"), (33, "gemm"), (600, "gemm")])
def test_real_shapes_stay_on_the_fast_kernels(format, k, kind, m, kernel):
    x = random_tokens(format if kind == "fp4" else kind, (m, k), "cuda")
    w = random_fp4(format, (192, k), "cuda")
    for explanation in explain(x, w), explain(x, w, up=w):
        assert explanation.kernel == ("decoding_gemm" if kind == FP32 else kernel)
        assert "slow" not in explanation.reason
