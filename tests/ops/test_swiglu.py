import pytest
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    ROUTES,
    SHUFFLED_LAYOUTS,
    TOKEN_KINDS,
    arrange,
    arrange_fp4,
    assert_equal,
    assert_same_bytes,
    assert_swiglu_contract,
    constant_fp4,
    each,
    each_route,
    few_and_many_tokens,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
)

from fp4kit import FP4Tensor, quantize, swiglu


def random_pair(format, shape, device, **options):
    return [random_fp4(format, shape, device, **options) for _ in range(2)]


def check(x, gate, up, gate_bias=None, up_bias=None, arrangement="contiguous"):
    dtype = BF16 if isinstance(x, FP4Tensor) else x.dtype
    with guarded_output((*x.shape[:-1], gate.shape[-2]), dtype, x.device, arrangement) as out:
        assert swiglu(x, gate, up, gate_bias=gate_bias, up_bias=up_bias, out=out) is out
    assert_swiglu_contract(out, x, gate, up, gate_bias, up_bias)


@each("m", [1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 600])
@each("kind", [BF16, "fp4"])
def test_every_token_count(device, format, kind, m):
    for n, k in (200, 576), (67, 2880):
        x = random_tokens(format if kind == "fp4" else kind, (m, k), device)
        check(x, *random_pair(format, (n, k), device))


@each("m n k", [(1, 1, 32), (1, 40, 16384), (40, 72, 8224), (2, 20001, 64), (600, 4104, 96)])
def test_extreme_shapes(device, format, m, n, k):
    check(random_floats((m, k), BF16, device), *random_pair(format, (n, k), device))


@few_and_many_tokens
@each("n k", [(1, 16), (130, 464), (4304, 48), (33, 80)])
def test_odd_number_of_nvfp4_blocks(device, n, k, m):
    check(random_floats((m, k), BF16, device), *random_pair("nvfp4", (n, k), device))


@few_and_many_tokens
@each("kind", TOKEN_KINDS)
def test_token_and_output_dtypes(device, format, kind, m):
    x, (gate, up) = random_tokens(kind, (m, 256), device), random_pair(format, (136, 256), device)
    for out_dtype in None, *FLOAT_DTYPES:
        result = swiglu(x, gate, up, out_dtype=out_dtype)
        assert result.dtype == (out_dtype or (kind if kind in FLOAT_DTYPES else BF16))
        assert_swiglu_contract(result, x, gate, up)


@few_and_many_tokens
@each("activations", ["nvfp4", "mxfp4"])
def test_activations_are_quantized_on_the_way(device, format, activations, m):
    x, (gate, up) = random_floats((m, 256), BF16, device), random_pair(format, (136, 256), device)
    assert_swiglu_contract(swiglu(x, gate, up, activations=activations), quantize(x, activations), gate, up)


@each_route
@each("gate_dtype up_dtype", [(BF16, BF16), (FP32, FP16), (FP16, None), (None, FP32)])
def test_biases(device, gate_dtype, up_dtype, m, dtype):
    gate_bias = gate_dtype and 4 * random_floats((136,), gate_dtype, device)
    up_bias = up_dtype and (4 * random_floats((272,), up_dtype, device))[1::2]
    check(
        random_floats((m, 256), dtype, device), *random_pair("nvfp4", (136, 256), device), gate_bias, up_bias
    )


@each("m kind", [*ROUTES.values(), (600, BF16), (3, "fp4"), (70, "fp4")])
@each("gate_scale up_scale", [(1.0, 10.0), (None, 10.0), (0.3, None)])
def test_gate_and_up_keep_their_own_global_scales(device, format, gate_scale, up_scale, m, kind):
    scale_bytes = {"nvfp4": range(0x20, 0x38), "mxfp4": range(124, 127)}[format]
    w = random_fp4(format, (32, 64), device, scale_bytes=scale_bytes)
    gate, up = (FP4Tensor(w.codes, w.scales, format, scale) for scale in (gate_scale, up_scale))
    check(random_tokens(format if kind == "fp4" else kind, (m, 64), device), gate, up)


@few_and_many_tokens
def test_global_scale_of_the_tokens_applies_before_the_activation(device, m):
    x = random_fp4("nvfp4", (m, 256), device, global_scale=random_global_scale((m,), device))
    check(x, *random_pair("nvfp4", (136, 256), device), *random_floats((2, 136), FP32, device))


@each_route
@each("gate_rows up_rows", [(slice(0, 67), slice(67, 134)), (slice(0, None, 2), slice(1, None, 2))])
@each("batch", [(), (3,)])
def test_concatenated_and_interleaved_views(device, format, batch, gate_rows, up_rows, m, dtype):
    fused = random_fp4(format, (*batch, 134, 288), device)
    if format == "nvfp4":
        fused.global_scale = random_global_scale((*batch, 134), device)
    bias = random_floats((*batch, 134), dtype, device)
    x, gate, up = (
        random_floats((*batch, m, 288), dtype, device),
        fused[..., gate_rows, :],
        fused[..., up_rows, :],
    )
    check(x, gate, up, bias[..., gate_rows], bias[..., up_rows])


@few_and_many_tokens
@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_shuffled_weights(device, scale_layout, code_layout, m):
    x, plain = random_floats((m, 288), BF16, device), random_fp4("mxfp4", (144, 288), device)
    gate, up = random_pair("mxfp4", (144, 288), device, scale_layout=scale_layout, code_layout=code_layout)
    for pair in (gate, up), (plain, up), (gate, plain):
        check(x, *pair)


@few_and_many_tokens
@each("arrangement", ARRANGEMENTS)
def test_each_operand_has_its_own_strides(device, arrangement, m):
    x, (gate, up) = random_floats((m, 256), BF16, device), random_pair("nvfp4", (136, 256), device)
    check(arrange(x, arrangement), gate, up, arrangement=arrangement)
    check(x, gate, arrange_fp4(up, codes=arrangement))
    check(x, gate, arrange_fp4(up, scales=arrangement))
    check(x, arrange_fp4(gate, arrangement, arrangement), up)


@each("tokens", [(), (2, 3), (2, 5, 7)])
def test_leading_axes_of_x(device, tokens):
    check(random_floats((*tokens, 256), BF16, device), *random_pair("nvfp4", (136, 256), device))


@each("kind", [BF16, FP32, "nvfp4"])
def test_batch_above_65535(device, kind):
    check(random_tokens(kind, (65539, 1, 32), device), *random_pair("nvfp4", (65539, 2, 32), device))


@each_route
def test_output_over_the_tokens(device, m, dtype):
    x, (gate, up) = random_floats((m, 512), dtype, device), random_pair("nvfp4", (512, 512), device)
    original = x.clone()
    assert_swiglu_contract(swiglu(x, gate, up, out=x), original, gate, up)


@each("x_shape w_shape", [((0, 64), (8, 64)), ((3, 64), (0, 64)), ((0, 3, 64), (0, 8, 64)), ((3, 0), (8, 0))])
def test_empty_operands(device, format, x_shape, w_shape):
    biases = random_floats((2, w_shape[-2]), BF16, device)
    check(random_floats(x_shape, BF16, device), *random_pair(format, w_shape, device), *biases)


@each_route
def test_activation_is_float32_over_the_whole_range(device, m, dtype):
    gate_bias = torch.cat(
        (torch.linspace(-20, 20, 128), torch.tensor([-1e30, -200, -89, 1e-20, 89, 200, 1e30]))
    )
    gate_bias, up_bias = gate_bias.to(device), random_floats((135,), FP32, device)
    x, zeros = random_floats((m, 64), dtype, device), constant_fp4("nvfp4", (135, 64), device, 0, 1)
    result = swiglu(x, zeros, zeros, gate_bias=gate_bias, up_bias=up_bias, out_dtype=FP32)
    assert_swiglu_contract(result, x, zeros, zeros, gate_bias, up_bias)


@each("m", [3, 70, 600])
@each("kind", [FP16, FP32, "fp4"])
def test_sums_beyond_float16_are_not_rounded_to_it(device, format, kind, m):
    x = constant_fp4(format, (m, 256), device, 6, 8)
    if kind != "fp4":
        x = torch.full((m, 256), 48.0, dtype=kind, device=device)
    gate, up = (constant_fp4(format, (40, 256), device, code, 8) for code in (-6, 6))
    assert_equal(swiglu(x, gate, up, out_dtype=FP16), torch.zeros(m, 40, dtype=FP16))


@each_route
@pytest.mark.usefixtures("poisoned_allocations")
def test_same_inputs_give_the_same_bits(device, m, dtype):
    x, (gate, up) = random_floats((m, 8192), dtype, device), random_pair("nvfp4", (40, 8192), device)
    first, *others = (swiglu(x, gate, up, out_dtype=FP32) for _ in range(4))
    assert_swiglu_contract(first, x, gate, up)
    for other in others:
        assert_same_bytes(other, first)
