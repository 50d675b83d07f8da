"""The numerical contract at the edges of the formats' ranges."""

import math

import oracle
import pytest
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    assert_equal,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_swiglu_contract,
    constant_fp4,
    each,
    each_route,
    few_and_many_tokens,
    lowest_e8m0,
    offsets_of,
    random_floats,
    random_fp4,
)

from fp4kit import FP4Linear, FP4Tensor, grouped_linear, linear, moe, quantize, swiglu

POSITIVE_CODE_PAIRS = [low | high << 4 for low in range(1, 8) for high in range(1, 8)]
SILU_GIVES_ONE = 1.2784645


def every_code_and_scale(format, device):
    """[256, 64], where row r has scale byte r. Codes whose value would overflow float32 are zeros."""
    nibbles = torch.arange(16, dtype=torch.uint8).repeat(256, 4)
    overflows = (oracle.SCALE_VALUES[format][:, None] * oracle.CODE_VALUES[nibbles.int()]).float().isinf()
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 64 // oracle.BLOCK[format])
    if format == "mxfp4":
        scales.clamp_(min=lowest_e8m0(device))
    return FP4Tensor(oracle.pack(nibbles.masked_fill(overflows, 0)), scales, format).to(device)


def fp4_identity(format, size, device):
    ones = constant_fp4(format, (size, size), device, 1, 1)
    return FP4Tensor(oracle.pack(2 * torch.eye(size, dtype=torch.uint8)).to(device), ones.scales, format)


def in_groups(m, x, w, **options):
    """`linear` on m tokens at a time, as the token count decides the kernel."""
    return torch.cat([linear(x[start : start + m], w, **options) for start in range(0, x.shape[0], m)])


def quantized(x, format, global_scale=None):
    """By the oracle. Without a format, `x` itself."""
    if format is None:
        return x
    if format == "nvfp4" and global_scale is None:
        global_scale = float(oracle.automatic_global_scale(x))
    return FP4Tensor(*oracle.quantize(x, format, None, global_scale), format, global_scale).to(x.device)


def open_gate(up):
    """Weights and a bias that let the values of `up` pass."""
    zeros = constant_fp4(up.format, up.shape, up.device, 0, 1)
    return zeros, torch.full(up.shape[:-1], SILU_GIVES_ONE, device=up.device)


def one_expert(x):
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=x.device)
    return ids, torch.ones_like(ids, dtype=FP32)


# Each computes about x w^T with its own op's kernels, checks the contract and returns the result.
def by_linear(x, w, activations=None, out_dtype=FP32):
    result = linear(x, w, activations=activations, out_dtype=out_dtype)
    assert_linear_contract(result, quantized(x, activations), w)
    return result


def by_swiglu(x, w, activations=None, out_dtype=FP32):
    gate, bias = open_gate(w)
    result = swiglu(x, gate, w, gate_bias=bias, activations=activations, out_dtype=out_dtype)
    assert_swiglu_contract(result, quantized(x, activations), gate, w, bias)
    return result


def by_groups(x, w, activations=None, out_dtype=FP32):
    offsets = offsets_of([len(x)], x.device)
    result = grouped_linear(x, w[None], offsets, activations=activations, out_dtype=out_dtype)
    assert_grouped_contract(result, quantized(x, activations), w[None], offsets)
    return result


def by_up(x, w, activations=None, out_dtype=FP32):
    return _by_expert(x, w, fp4_identity(w.format, len(w), w.device), activations, out_dtype)


def by_down(x, w, activations=None, out_dtype=FP32):
    return _by_expert(x, fp4_identity(w.format, x.shape[-1], w.device), w, activations, out_dtype)


def _by_expert(x, up, down, activations, out_dtype):
    gate, bias = open_gate(up)
    operands = x, gate[None], up[None], down[None], *one_expert(x)
    result = moe(*operands, gate_bias=bias, activations=activations, out_dtype=out_dtype)
    assert_moe_contract(result, *operands, gate_bias=bias, activations=activations)
    return result


def each_product(*ops):
    """With a token count for each of the op's kernels."""
    counts = {by_linear: (3, 70, 600), by_swiglu: (3, 70, 600), by_groups: (3, 70), by_up: (1, 19)}
    cases = [(op, m) for op in ops or counts for m in counts.get(op, counts[by_up])]
    return pytest.mark.parametrize(("product", "m"), cases, ids=[f"{op.__name__}-{m}" for op, m in cases])


@each("m", [4, 64])
@each("kind", [*FLOAT_DTYPES, "fp4"])
def test_every_scale_byte_of_the_weights_is_exact(device, format, kind, m):
    w = every_code_and_scale(format, device)
    x = fp4_identity(format, 64, device) if kind == "fp4" else torch.eye(64, dtype=kind).to(device)
    result = in_groups(m, x, w, out_dtype=None if format == "nvfp4" else FP32)
    assert_equal(result.double(), oracle.decode(w).T)


def unit_tokens(kind, format, m, device):
    """Batches of m tokens that each pick one of 64 columns, and together all 16 codes."""
    identity = fp4_identity(format, 64, device) if kind == "fp4" else torch.eye(64, dtype=kind).to(device)
    return [identity[(start + torch.arange(m)) % 64] for start in range(0, 16, m)]


@each_product(by_linear, by_swiglu, by_groups, by_down)
@each("kind", [*FLOAT_DTYPES, "fp4"])
def test_every_scale_byte_counts_in_every_product(device, format, kind, product, m):
    # Each output has one term, so no larger one widens its bound.
    for x in unit_tokens(kind, format, m, device):
        product(x, every_code_and_scale(format, device))


@each_product(by_up)
@each("kind", [BF16, FP16, "fp4"])
def test_every_scale_byte_counts_before_an_experts_gating(device, format, kind, product, m):
    w = every_code_and_scale(format, device)
    w.scales[oracle.SCALE_VALUES[format].isnan()] = 0x38  # a NaN would reach all outputs through down
    if format == "mxfp4":  # brings the hidden values into float16's range
        w.global_scale = (1 / oracle.SCALE_VALUES[format][w.scales[:, 0].int().cpu()]).float()
        w.global_scale = w.global_scale.clamp(2.0**-116, 2.0**116).to(device)
    for x in unit_tokens(kind, format, m, device):
        assert product(x, w).isfinite().all()


@each("m", [8, 256])
@each("token_format", ["nvfp4", "mxfp4"])
def test_every_scale_byte_of_the_tokens_is_exact(device, format, token_format, m):
    x = every_code_and_scale(token_format, device)
    result = in_groups(m, x, fp4_identity(format, 64, device), out_dtype=FP32)
    assert_equal(result.double(), oracle.decode(x))


@each("m", [8, 256])
def test_every_pair_of_e4m3_scales(device, m):
    q = every_code_and_scale("nvfp4", device)
    assert_linear_contract(in_groups(m, q, q, out_dtype=FP32), q, q)


@few_and_many_tokens
@each("x_bytes w_bytes", [([0, 1, 2], [250, 251, 252]), ([250, 251, 252], [0, 1, 2])])
def test_opposite_extremes_of_e8m0_cancel(device, x_bytes, w_bytes, m):
    x_bytes, w_bytes = ([max(byte, lowest_e8m0(device)) for byte in some] for some in (x_bytes, w_bytes))
    x = random_fp4("mxfp4", (m, 256), device, scale_bytes=x_bytes)
    w = random_fp4("mxfp4", (136, 256), device, scale_bytes=w_bytes)
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@few_and_many_tokens
@each("dtype", FLOAT_DTYPES)
@each("low high", [(30, 50), (90, 105), (145, 160), (210, 230), (20, 230)])
def test_mxfp4_scales_far_outside_float16(device, dtype, low, high, m):
    x = random_floats((m, 256), dtype, device)
    w = random_fp4("mxfp4", (136, 256), device, scale_bytes=range(low, high))
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@few_and_many_tokens
@each("dtype", FLOAT_DTYPES)
def test_small_blocks_count_when_the_large_one_meets_zeros(device, dtype, m):
    x, w = random_floats((m, 256), dtype, device), random_fp4("mxfp4", (136, 256), device)
    x[:, 32:64] = 0
    w.scales.view(torch.uint8)[:, 1] = 240
    assert_linear_contract(linear(x, w), x, w)


@few_and_many_tokens
@each("dtype exponent", [(BF16, -100), (BF16, 100), (FP16, -20), (FP16, 12), (FP32, -100), (FP32, 100)])
def test_tokens_at_the_ends_of_their_range(device, format, dtype, exponent, m):
    x = (torch.randn(m, 256) * 2.0**exponent).to(dtype).to(device)
    w = random_fp4(format, (136, 256), device)
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@each("m", [8, 64])
@each("dtype", FLOAT_DTYPES)
def test_every_bit_of_a_token_is_used(device, format, dtype, m):
    x = random_floats((m, 64), dtype, device)
    info = torch.finfo(FP16)
    x[0, :3] = torch.tensor([info.max, -info.max, info.smallest_normal * info.eps], dtype=dtype)
    assert_equal(linear(x, fp4_identity(format, 64, device), out_dtype=FP32), x.float())


@each("m", [8, 64])
def test_every_bit_of_a_tiny_float32_token_is_used(device, m):
    # These reach from the smallest subnormal to where bfloat16 can hold a token's last bits.
    x = torch.randint(2**27, (m, 64), dtype=torch.int32) >> torch.randint(27, (m, 64), dtype=torch.int32)
    x, w = x.view(FP32).to(device), fp4_identity("mxfp4", 64, device)
    w.scales.view(torch.uint8).fill_(127 + 40)
    assert_equal(linear(x, w), x * 2.0**40)


@few_and_many_tokens
def test_float32_tokens_keep_float32_accuracy(device, format, m):
    x, w = random_floats((m, 64), FP32, device), random_fp4(format, (136, 64), device)
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, BF16):
            result = linear(x, w)
    finally:
        torch.set_float32_matmul_precision(previous)
    x, w = oracle.decode(x), oracle.decode(w)
    # The classical bound: half an ulp for each of the K terms, and for the scales.
    assert result.dtype == FP32
    assert ((result - x @ w.T).abs() <= (64 + 2) * 2.0**-24 * (x.abs() @ w.abs().T)).all()


@each("m", [1, 70])
@each("k", [16384, 32768])
@each("kind", [BF16, FP16, FP32, "fp4"])
def test_long_sums_without_cancellation(device, format, kind, k, m):
    # An accumulator that truncates drifts one way, which data of both signs would hide.
    scale_bytes = {"nvfp4": range(0x30, 0x48), "mxfp4": range(125, 129)}[format]
    x, w = (
        random_fp4(format, (rows, k), device, scale_bytes=scale_bytes, code_bytes=POSITIVE_CODE_PAIRS)
        for rows in (m, 24)
    )
    if kind != "fp4":
        x = (torch.rand(m, k) + 0.5).to(kind).to(device)
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@each_product(by_linear, by_swiglu, by_groups, by_up, by_down)
@each("kind", [FP16, "fp4"])
@each("k", [64, 80])
def test_no_float16_overflow_before_the_global_scale(device, k, kind, product, m):
    # The unscaled sum is 2688 k.
    x = torch.ones(m, k, dtype=FP16, device=device)
    x = constant_fp4("nvfp4", (m, k), device, 1, 1) if kind == "fp4" else x
    result = product(x, constant_fp4("nvfp4", (64, k), device, 6, 448, 2.0**-12), out_dtype=FP16)
    assert_equal(result, torch.full((m, 64), {64: 42, 80: 52.5}[k], dtype=FP16))


@each_route
def test_global_scale_multiplies(device, format, m, dtype):
    w = constant_fp4(format, (40, 64), device, 1, 1, 0.25)
    assert_equal(
        linear(torch.ones(m, 64, dtype=dtype, device=device), w), torch.full((m, 40), 16, dtype=dtype)
    )


@few_and_many_tokens
@each(
    "x_scale w_scale", [(1e-30, 1e30), (1e30, 1e-30), (1e-15, 1e-15), (1e12, 1e12), (-1.5, 0.0), (1.0, -3.0)]
)
def test_extreme_global_scales(device, x_scale, w_scale, m):
    x = random_fp4("nvfp4", (m, 256), device, global_scale=x_scale)
    w = random_fp4("nvfp4", (136, 256), device, global_scale=w_scale)
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@each_route
def test_bias_is_added_before_the_only_rounding(device, m, dtype):
    # The sum, 64 * 4.125 + 1 = 265, is no bfloat16; neither is the bias.
    x = torch.full((m, 64), 4.125, dtype=dtype)
    x[:, 0] += 1
    bias = torch.full((40,), -264.5, device=device)
    result = linear(x.to(device), constant_fp4("nvfp4", (40, 64), device, 1, 1), bias, out_dtype=BF16)
    assert_equal(result, torch.full((m, 40), 0.5, dtype=BF16))


@each_route
@each("out_dtype", [BF16, FP16])
def test_result_rounds_to_nearest_even(device, out_dtype, m, dtype):
    info = torch.finfo(out_dtype)
    steps = torch.arange(-16, 16) / 4
    bias = torch.cat((1.5 + steps * info.eps, steps * info.eps * info.smallest_normal))
    x, zeros = random_floats((m, 64), dtype, device), constant_fp4("nvfp4", (64, 64), device, 0, 1)
    assert_equal(linear(x, zeros, bias.to(device), out_dtype=out_dtype), bias.to(out_dtype).expand(m, 64))


@each_route
def test_nan_scale_spoils_only_its_row(device, format, m, dtype):
    x = random_floats((m, 288), dtype, device)
    w, up = (random_fp4(format, (136, 288), device) for _ in range(2))
    w.scales.view(torch.uint8)[5, 0] = up.scales.view(torch.uint8)[70, -1] = 0xFF
    assert_linear_contract(linear(x, w), x, w)
    assert_swiglu_contract(swiglu(x, w, up), x, w, up)


@each_route
@each("value", [math.nan, math.inf])
@each("quantized", [False, True])
def test_nonfinite_token_spoils_only_its_row(device, format, quantized, value, m, dtype):
    x, w = random_floats((m, 288), dtype, device), random_fp4(format, (136, 288), device)
    activations = format if quantized else None
    x[1, :32] = 0
    expected = linear(x, w, activations=activations)
    x[1, 0] = value
    result = linear(x, w, activations=activations)
    assert result[1].isnan().all() if quantized or math.isnan(value) else not result[1].isfinite().any()
    result[1] = expected[1]
    assert_equal(result, expected)


@few_and_many_tokens
def test_infinite_float16_token_stays_infinite(device, format, m):
    # Splitting a token into a high and a low half must not leave Inf - Inf in the low one.
    x = torch.ones(m, 64, dtype=FP16, device=device)
    x[1, 7] = -math.inf
    expected = torch.full((m, 40), 64, dtype=FP16)
    expected[1] = -math.inf
    assert_equal(linear(x, constant_fp4(format, (40, 64), device, 1, 1)), expected)


@each_product()
@each("dtype", [BF16, FP32])
def test_zero_activations_give_zeros(device, format, dtype, product, m):
    x, w = random_floats((m, 64), dtype, device), random_fp4(format, (64, 64), device)
    x[:, :32], x[1::2] = 0, -0.0
    result = product(x, w, format)
    assert result.isfinite().all()
    assert not result[1::2].any()
    assert not product(x * 0, w, format).any()


@each_product()
@each("dtype", FLOAT_DTYPES)
def test_ties_round_to_even_on_the_way(device, format, dtype, product, m):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).repeat(4, 1)
    ties = (ties * (448 if format == "nvfp4" else 1)).to(dtype)  # so that the global scale is 1
    ties.view(torch.int32 if dtype == FP32 else torch.int16)[:, :-1] += torch.tensor([[0], [-1], [1], [0]])
    x = torch.cat((ties, -ties), 1).view(64) * 2.0 ** -(torch.arange(m)[:, None] % 5)
    product(x.to(dtype).to(device), fp4_identity(format, 64, device), format)


@each_product(by_linear, by_swiglu, by_groups)
@each("dtype amax", [(FP16, 65504), (BF16, 3e38), (BF16, 2.0**-133), (FP32, 4000 * 2.0**-149)])
def test_block_scales_saturate_on_the_way(device, dtype, amax, product, m):
    # The last two have subnormal global scales, whose rounding leaves block scales of 455 and 667.
    x = ((2 * torch.rand(m, 64) - 1).double() * amax).to(dtype)
    x[:, 5] = amax
    w = fp4_identity("nvfp4", 64, device)
    w.global_scale = torch.tensor(2.0**-20 if amax > 1 else 2.0**60, device=device)
    assert product(x.to(device), w, "nvfp4").isfinite().all()


@each_route
def test_tokens_far_above_their_calibrated_scale_saturate(device, m, dtype):
    x, w = 1000 * random_floats((m, 256), dtype, device), random_fp4("nvfp4", (136, 256), device)
    scale = torch.tensor(2.0**-10, device=device)
    result = FP4Linear(w, activations="nvfp4", activation_scale=scale)(x)
    assert result.isfinite().all()
    assert_linear_contract(result, quantized(x, "nvfp4", scale.item()), w)


@each_product()
@each("value", [math.nan, math.inf])
@each("dtype", [BF16, FP32])
def test_nonfinite_token_quantized_on_the_way_spoils_only_its_row(device, format, dtype, value, product, m):
    x = random_floats((m, 64), dtype, device)
    x[m // 2, 37] = value
    spoilt = product(x, random_fp4(format, (64, 64), device), format).isnan()
    assert_equal(spoilt, (torch.arange(m) == m // 2)[:, None].expand(m, 64))


@each("factor", [1 + 2.0**-9, -1, math.inf, math.nan])
def test_the_contract_check_can_fail(factor):
    x, w = random_floats((3, 64), FP32, "cpu"), random_fp4("nvfp4", (40, 64), "cpu")
    with pytest.raises(AssertionError, match="break the contract"):
        assert_linear_contract(factor * linear(x, w), x, w)
    with pytest.raises(AssertionError, match="break the contract"):
        assert_swiglu_contract(factor * swiglu(x, w, w), x, w, w)


@few_and_many_tokens
@each("k", [4096, 4112])
@each("x_value w_value", [(1e-30, 1e34), (1e34, 1e-30), (1e-18, 1e-18), (1e17, 1e17)])
def test_two_extreme_global_scales_meet_without_leaving_the_range(device, m, k, x_value, w_value):
    x, w = (
        quantize(torch.full((rows, k), value, device=device)) for rows, value in ((m, x_value), (8, w_value))
    )
    assert_linear_contract(linear(x, w), x, w)
