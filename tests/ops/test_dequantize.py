import oracle
import pytest
import torch
from operands import (
    ARRANGEMENTS,
    FLOAT_DTYPES,
    FP32,
    SHUFFLED_LAYOUTS,
    arrange_fp4,
    assert_equal,
    constant_fp4,
    each,
    random_fp4,
    random_global_scale,
)

from fp4kit import FP4Tensor, dequantize

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


def check(q, dtype=FP32):
    result, expected = dequantize(q, dtype), oracle.decode(q).float().to(dtype)
    assert result.device == q.device
    assert_equal(result, expected)
    assert_equal(result.signbit() & (result == 0), expected.signbit() & (expected == 0))


@each("dtype", FLOAT_DTYPES)
@each("global_scale", [None, 1.3])
def test_every_code_with_every_scale(device, format, global_scale, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 512 // oracle.BLOCK[format])
    check(FP4Tensor(codes, scales, format, global_scale).to(device), dtype)


def test_low_nibble_comes_first(device):
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8, device=device)
    one = torch.tensor([0x38], dtype=torch.uint8, device=device)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    q = FP4Tensor(codes.view(torch.float4_e2m1fn_x2), one, "nvfp4")
    assert_equal(dequantize(q), torch.cat((values, -values)))


def test_global_scale_multiplies(device, format):
    assert_equal(dequantize(constant_fp4(format, (2, 32), device, 1, 1, 0.25)), torch.full((2, 32), 0.25))


@each("shape", [(), (1,), (5,), (3, 1), (3, 5)])
def test_global_scale_broadcasts(device, shape):
    check(
        random_fp4("nvfp4", (3, 5, 80), device, global_scale=random_global_scale((*shape, 2), device)[..., 0])
    )


@each("global_scale", [2.0**-149, 1e-38, 1e38, -2.0, 0.0])
def test_extreme_global_scale(device, global_scale):
    check(random_fp4("nvfp4", (40, 80), device, global_scale=global_scale))


@each(
    "shape", [(32,), (33, 2880), (2, 3, 5, 96), (65_539, 1, 32), (1, 1_100_000), (0, 32), (3, 0), (2, 0, 32)]
)
def test_shapes(device, format, shape):
    check(random_fp4(format, shape, device))


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
@each("shape", [(16, 32), (272, 288), (2, 3, 48, 96), (400, 2880), (0, 32)])
def test_shuffled_layouts(device, format, shape, scale_layout, code_layout):
    check(random_fp4(format, shape, device, scale_layout=scale_layout, code_layout=code_layout))


@each("scale_layout", ["cublas", "aiter"])
def test_shuffled_vector(device, format, scale_layout):
    check(random_fp4(format, (160,), device, scale_layout=scale_layout))


@each("arrangement", ARRANGEMENTS)
@each("part", ["codes", "scales"])
def test_strided_parts(device, format, part, arrangement):
    q = random_fp4(format, (2, 9, 96), device)
    strided = arrange_fp4(q, **{part: arrangement})
    for view in q, strided, strided[:, ::2]:
        check(view)
