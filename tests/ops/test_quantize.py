import math

import oracle
import pytest
import torch
from operands import (
    ARRANGEMENTS,
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SCALE_LAYOUTS,
    arrange,
    assert_equal,
    assert_same_bytes,
    each,
    quantize_on_cpu,
    random_floats,
    random_global_scale,
)
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from fp4kit import dequantize, quantize

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

MX_RULES = ("even", "floor", "ceil", "rceil")
each_rule = each("format rule", [("nvfp4", "nearest"), *(("mxfp4", rule) for rule in MX_RULES)])
TIES = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])


def check(x, format, rule=None, global_scale=None, scale_layout="plain"):
    q = quantize(x, format, rule=rule, global_scale=global_scale, scale_layout=scale_layout)
    codes, scales = oracle.quantize(x, format, rule, global_scale)
    assert (q.shape, q.device, q.format, q.scale_layout) == (x.shape, x.device, format, scale_layout)
    assert_same_bytes(q.scales, oracle.shuffle_scales(scales, scale_layout).view(oracle.SCALE_DTYPE[format]))
    assert_same_bytes(q.codes, codes)
    if format == "mxfp4":
        assert q.global_scale is None
    else:
        expected = oracle.automatic_global_scale(x) if global_scale is None else global_scale
        assert_equal(q.global_scale, torch.as_tensor(expected, dtype=FP32))
    return q


def blocks_of_many_sizes(dtype, device, binades=12):
    x = torch.randn(67, 9, 32) * 2.0 ** torch.randint(-binades, binades, (67, 9, 1))
    return x.flatten(1).to(dtype).to(device)


def every_bit_pattern(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def with_neighbours(values):
    """float32 [..., n] to [..., 3 n]: each value, and the ones an ulp either side."""
    bits = values.view(torch.int32)
    return torch.cat((bits - 1, bits, bits + 1), -1).view(FP32)


def one_block_each(values, format, largest=None):
    """A row for each value: `largest`, the value and its negative, then zeros."""
    x = values.new_zeros(*values.shape, oracle.BLOCK[format])
    x[..., 0], x[..., 5], x[..., -2] = 0 if largest is None else largest, values, -values
    return x


def block_errors(q, x):
    return (oracle.decode(q).float().double() - x).square().view(-1, oracle.BLOCK[q.format]).sum(-1)


@each_rule
@each("dtype", FLOAT_DTYPES)
def test_random_blocks(device, format, rule, dtype):
    check(blocks_of_many_sizes(dtype, device), format, rule)


@each("rule", MX_RULES)
@each("dtype", [BF16, FP32])
def test_mxfp4_matches_torchao(device, rule, dtype):
    # torchao departs from the rules at the extremes: it does not divide by the scale of byte 0, and its
    # "rceil" takes a rounded logarithm. The tests of bit patterns and thresholds use the formula there.
    x = blocks_of_many_sizes(dtype, "cpu", binades=100)
    scales, codes = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode[rule.upper()])
    q = quantize(x.to(device), "mxfp4", rule=rule)
    assert_same_bytes(q.scales, scales)
    assert_same_bytes(q.codes, codes.view(torch.uint8))


def test_defaults(device):
    x = blocks_of_many_sizes(BF16, device)
    assert_same_bytes(quantize(x), quantize(x, "nvfp4", rule="nearest", scale_layout="plain"))
    assert_same_bytes(quantize(x, "mxfp4"), quantize(x, "mxfp4", rule="even"))


@each_rule
@each("dtype", [BF16, FP16])
def test_every_bit_pattern_as_the_block_maximum(device, format, rule, dtype):
    x = one_block_each(every_bit_pattern(dtype), format).to(device)
    check(x, format, rule, 0.37 if format == "nvfp4" else None)


@each("dtype", [BF16, FP16])
def test_every_bit_pattern_as_an_element(device, format, dtype):
    values = every_bit_pattern(dtype)
    check(one_block_each(values[values.abs() <= 6], format, largest=6).to(device), format)
    check(values[torch.randperm(2**16)].view(-1, 256).to(device), format)


@each("dtype", FLOAT_DTYPES)
def test_ties_round_to_even(device, format, dtype):
    x = torch.zeros(32)
    x[:8] = torch.cat((TIES, torch.tensor([6.0])))
    x[8:16] = -x[:8]
    q = quantize(x.to(dtype).to(device), format, global_scale=1.0 if format == "nvfp4" else None)
    assert (
        oracle.unpack(q.codes).tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 8, 10, 10, 12, 12, 14, 14, 15] + [0] * 16
    )


@each("global_scale", [1.0, 0.3, 7.0, 1 / 2688, 3e-36, 1e33])
def test_nvfp4_ties_and_their_neighbours(device, global_scale):
    # Multiplying by a reciprocal, in place of dividing, moves some of these across the tie.
    divisors = oracle.SCALE_VALUES["nvfp4"][1:0x7F, None].float() * global_scale
    x = one_block_each(with_neighbours(TIES * divisors), "nvfp4", largest=6 * divisors)
    check(x.to(device), "nvfp4", global_scale=global_scale)


def test_mxfp4_ties_and_their_neighbours(device):
    divisors = oracle.SCALE_VALUES["mxfp4"][:253, None].float()
    check(one_block_each(with_neighbours(TIES * divisors), "mxfp4", largest=6 * divisors).to(device), "mxfp4")


@each("global_scale", [1.0, 0.3, 7.0, 1 / 2688])
def test_nvfp4_scale_ties_and_their_neighbours(device, global_scale):
    scales = torch.cat((oracle.SCALE_VALUES["nvfp4"][:0x7F].float(), torch.tensor([480.0, 512.0, 1e9])))
    maxima = with_neighbours((scales[:-1] + scales[1:]) / 2 * 6 * global_scale)
    q = check(one_block_each(maxima, "nvfp4").to(device), "nvfp4", global_scale=global_scale)
    assert oracle.decode(q).isfinite().all()


@each("rule", MX_RULES)
def test_mxfp4_thresholds_and_their_neighbours(device, rule):
    powers = torch.tensor([2.0**exponent for exponent in range(-140, 128)])
    maxima = with_neighbours(powers[:, None] * torch.tensor([1, 1.5, 1.75]))
    check(one_block_each(maxima, "mxfp4").to(device), "mxfp4", rule)


@each("global_scale", [2.0**-149, 1e-42, 2.0**-126, 1e-20, 3, 1e20, 1e36, torch.finfo(FP32).max])
def test_extreme_global_scale(device, global_scale):
    x = torch.randn(275, 32) * torch.tensor([[2.0**exponent] for exponent in range(-150, 125)])
    check(x.to(device), "nvfp4", global_scale=global_scale)


@each("amax", [2.0**-149, 1e-42, 1e-38, 1e-30, 1e30, torch.finfo(FP32).max])
def test_extreme_automatic_global_scale(device, amax):
    x = (2 * torch.rand(8, 64) - 1) * amax
    x[3, 3] = -amax
    assert oracle.decode(check(x.to(device), "nvfp4")).isfinite().all()


@each("shape", [(), (1,), (5,), (3, 1), (3, 5)])
@each("scale_layout", ["plain", "cublas"])
def test_global_scale_broadcasts(device, shape, scale_layout):
    global_scale = random_global_scale((*shape, 2), device)[..., 0]
    check(random_floats((3, 5, 80), BF16, device), "nvfp4", None, global_scale, scale_layout)


@each("value", [0.0, -1.0, math.inf, math.nan])
def test_unusable_global_scale_tensor_gives_nan(device, value):
    # It cannot be refused without waiting for the device, but it must not give plausible numbers.
    q = quantize(random_floats((4, 32), BF16, device), global_scale=torch.tensor(value, device=device))
    assert oracle.decode(q).isnan().all()


@each("position", [0, 123457, -1])
def test_automatic_global_scale_sees_every_element(device, position):
    x = random_floats((1031, 1040), BF16, device)
    x.view(-1)[position] = -2688 * 4
    assert quantize(x).global_scale.item() == 4
    assert quantize(x / 8).global_scale.item() == 0.5  # no maximum is left over from the last call


@each("dtype", FLOAT_DTYPES)
def test_ones_stay_ones(device, format, dtype):
    x = torch.ones(2, 64, dtype=dtype, device=device)
    assert_equal(dequantize(quantize(x, format), dtype), x)


@each("rule", [None, "mse"])
def test_zeros_stay_zeros(device, format, rule):
    x = torch.zeros(3, 64, device=device)
    assert_same_bytes(quantize(x, format, rule=rule), check(x, format))
    assert_equal(dequantize(quantize(x, format, rule=rule)), x)


@each("dtype", FLOAT_DTYPES)
def test_zero_and_vanishing_blocks_beside_large_ones(device, format, dtype):
    x, info = random_floats((4, 96), dtype, device), torch.finfo(dtype)
    x[0], x[1, :32], x[2, :32], x[3, 0] = 0, -0.0, info.smallest_normal * info.eps, info.max / 2
    assert oracle.decode(check(x, format)).isfinite().all()


@each("rule", [None, "mse"])
@each("dtype", FLOAT_DTYPES)
@each("value", [math.nan, math.inf, -math.inf])
def test_nonfinite_value_spoils_only_its_block(device, format, value, dtype, rule):
    x, block = random_floats((4, 96), dtype, device), oracle.BLOCK[format]
    x[2, 37] = 0
    expected = oracle.decode(quantize(x, format, rule=rule))
    x[2, 37], expected[2, 32 : 32 + block] = value, math.nan
    assert_equal(oracle.decode(quantize(x, format, rule=rule)), expected)


def test_nothing_finite(device, format):
    check(torch.full((2, 32), math.nan, device=device), format)


@each("scale_layout", SCALE_LAYOUTS)
@each("rows", [(), (1,), (33,), (129,), (257,), (3, 130), (2, 3, 5), (0,), (0, 4), (2, 0)])
def test_shapes_and_scale_layouts(device, format, rows, scale_layout):
    for blocks in 0, 1, 5, 8, 29:
        x = random_floats((*rows, blocks * oracle.BLOCK[format]), BF16, device)
        check(x, format, scale_layout=scale_layout)


@each("shape", [(1, 1_100_000), (70_000, 32), (65_539, 1, 32), (2, 600, 2880)])
def test_large_shapes(device, format, shape):
    check(random_floats(shape, BF16, device), format)


def test_shuffled_batch_above_65535(device):
    x = random_floats((65_539, 1, 16), BF16, device)
    assert_equal(oracle.decode(quantize(x, scale_layout="cublas")), oracle.decode(quantize(x)))


@each("dtype", [BF16, FP32])
@each("arrangement", ARRANGEMENTS)
def test_strided_input(device, format, arrangement, dtype):
    x = random_floats((2, 9, 96), dtype, device)
    x[:, 0, :32] *= 1000  # outside the last view, whose global scale must not see it
    strided = arrange(x, arrangement)
    for view in x, strided, strided.transpose(0, 1), x[:1, :, :1].expand(x.shape), x[:, 1:, 32:]:
        check(view, format)


@each("dtype", FLOAT_DTYPES)
def test_mse_is_never_worse_than_the_default(device, format, dtype):
    x = blocks_of_many_sizes(dtype, device)
    searched, default = (block_errors(quantize(x, format, rule=rule), x) for rule in ("mse", None))
    assert (searched <= default * (1 + 1e-14)).all()  # the rounding of these float64 sums


@each("format ratio", [("nvfp4", 0.75), ("mxfp4", 1.0)])
def test_mse_lowers_the_error_on_gaussians(device, format, ratio):
    x = torch.randn(256, 512).to(device)
    searched, default = (block_errors(quantize(x, format, rule=rule), x) for rule in ("mse", None))
    assert searched.sum() < ratio * default.sum()


def test_mse_codes_are_the_nearest_for_their_scales(device, format):
    x = blocks_of_many_sizes(FP32, "cpu")
    q = quantize(x.to(device), format, rule="mse").to("cpu")
    scales = oracle.SCALE_VALUES[format][q.scales.view(torch.uint8).int()].float()
    divisors = scales.repeat_interleave(oracle.BLOCK[format], -1) * (q.global_scale or 1)
    assert_equal(oracle.unpack(q.codes), torch.from_numpy(oracle.round_to_codes((x / divisors).numpy())))


@each("dtype", FLOAT_DTYPES)
def test_mse_on_any_bits(device, format, dtype):
    any_bits = torch.randint(256, (67, 96 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    for x in blocks_of_many_sizes(dtype, "cpu"), blocks_of_many_sizes(dtype, "cpu", 126), any_bits:
        check(x.to(device), format, "mse")


@each("dtype", [BF16, FP16])
def test_mse_with_every_bit_pattern_as_the_block_maximum(device, format, dtype):
    x = one_block_each(every_bit_pattern(dtype), format).to(device)
    check(x, format, "mse", 0.37 if format == "nvfp4" else None)


def test_mse_breaks_ties_between_scales(device, format):
    """Sparse blocks of small integers have equal errors under several scales."""
    x = torch.randint(-24, 25, (4096, 32)) * (torch.rand(4096, 32) < 0.1)
    check(x.float().to(device), format, "mse", 1.0 if format == "nvfp4" else None)


@each("global_scale", [2.0**-149, 1e-42, 2.0**-126, 1e-20, 3, 1e20, 1e36, torch.finfo(FP32).max])
def test_mse_with_an_extreme_global_scale(device, global_scale):
    x = (2 * torch.rand(279, 64) - 1) * torch.tensor([[2.0**exponent] for exponent in range(-151, 128)])
    check((x * 1.99).to(device), "nvfp4", "mse", global_scale)


@pytest.mark.gpu
@each("rule", [None, "mse"])
@each("dtype", FLOAT_DTYPES)
@each("scale_layout", SCALE_LAYOUTS)
def test_cuda_gives_the_bytes_of_the_cpu(format, scale_layout, dtype, rule):
    any_bits = torch.randint(256, (67, 96 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    for x in blocks_of_many_sizes(dtype, "cpu"), blocks_of_many_sizes(dtype, "cpu", 126), any_bits:
        options = {"rule": rule, "scale_layout": scale_layout}
        assert_same_bytes(quantize(x.cuda(), format, **options), quantize_on_cpu(x, format, **options))
