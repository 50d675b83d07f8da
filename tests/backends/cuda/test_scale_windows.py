"""MXFP4 scales inside and outside the range that one multiplication covers, by every route to an output."""

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_linear_contract,
    assert_swiglu_contract,
    each,
    guarded_output,
    random_bytes,
    random_floats,
)

from fp4kit import FP4Tensor, linear, swiglu

pytestmark = pytest.mark.gpu

ROWS, K = 150, 576


def weights(centres):
    """Rows whose scales reach up to 10 binades either side of their first two."""
    scales = random_bytes((ROWS, 1), centres) - 10 + random_bytes((ROWS, K // 32), range(21))
    scales[:, :2] = (scales.amin(1, keepdim=True) + 10).clamp(max=254)
    return random_bytes((ROWS, K // 32, 16)), scales


def check(x, codes, scales, out_dtype):
    global_scale = 2.0 ** (117 - scales[:, 0].float().clamp(min=100))
    w = FP4Tensor(codes.flatten(1), scales, "mxfp4", global_scale).to("cuda")
    bias = random_floats((ROWS,), FP32, "cuda")
    with guarded_output((len(x), ROWS), out_dtype, "cuda") as out:
        assert_linear_contract(linear(x, w, bias, out_dtype=out_dtype, out=out), x, w, bias)
    up = FP4Tensor(w.codes.flip(0), w.scales.flip(0), "mxfp4", w.global_scale.flip(0))
    with guarded_output((len(x), ROWS), out_dtype, "cuda") as out:
        swiglu(x, w, up, up_bias=bias, out_dtype=out_dtype, out=out)
        assert_swiglu_contract(out, x, w, up, None, bias)


@each("dtype out_dtype", [(FP16, BF16), (FP16, FP32), (BF16, BF16)])
@pytest.mark.usefixtures("route")
def test_rows_of_any_size(dtype, out_dtype):
    check(random_floats((13, K), dtype, "cuda"), *weights(range(40, 200)), out_dtype)


@each("dtype out_dtype", [(FP16, BF16), (FP16, FP32), (BF16, BF16)])
@each("distance", [-40, -11, 11, 12, 40])
@pytest.mark.usefixtures("route")
def test_one_block_at_or_beyond_the_edge_of_the_window(dtype, out_dtype, distance):
    codes, scales = weights(range(110, 135))
    for row in range(0, ROWS, 7):
        block = 2 + row % (K // 32 - 2)
        scales[row, block] = int(scales[row, 0]) + distance
        if row % 2:  # nothing else counts, and of the block only its smallest code
            codes[row] = 0
            codes[row, block, row % 16] = 0x10
    check(random_floats((13, K), dtype, "cuda"), codes, scales, out_dtype)


@each("dtype", [FP16, BF16])
@pytest.mark.usefixtures("route")
def test_blocks_of_zeros_and_nan_scales(dtype):
    codes, scales = weights(range(115, 125))
    for row in range(0, ROWS, 3):
        blocks = slice(row % 5, row % 5 + 2)
        codes[row, blocks] &= 0x88
        scales[row, blocks] = 255 if row % 30 == 0 else 0
    check(random_floats((13, K), dtype, "cuda"), codes, scales, BF16)


@each("dtype first", [(FP16, 130), (FP16, 131), (FP16, 132), (BF16, 120)])
@pytest.mark.usefixtures("route")
def test_subnormal_weights_do_not_cut_off_small_products(dtype, first):
    scales = torch.full((16, 16), 120 if dtype == FP16 else 0, dtype=torch.uint8)
    scales[:, :2] = first
    w = FP4Tensor(torch.full((16, 256), 0x11, dtype=torch.uint8), scales, "mxfp4").to("cuda")
    x = (0.99 * 2.0 ** -torch.arange(12.0))[:, None].repeat(1, 512)
    x[:, :64], x[:, 256] = 0, 1024
    x = (x * (1 if dtype == FP16 else 2.0**60)).to(dtype).cuda()
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@pytest.mark.usefixtures("route")
def test_a_nan_token_spoils_no_other():
    x = random_floats((13, K), FP16, "cuda")
    x[0, 5] = x[8, 300] = torch.nan
    codes, scales = weights(range(115, 125))
    scales[::9, 4] = 60
    check(x, codes, scales, BF16)
