"""Each tile and split gives the right result, also on shapes for which the cost model would not pick it."""

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    arrange_fp4,
    assert_linear_contract,
    assert_swiglu_contract,
    constant_fp4,
    each,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
)

from fp4kit import explain, linear, swiglu
from fp4kit.backends.cuda import config

pytestmark = pytest.mark.gpu


def weights(format, shape, **layouts):
    return random_fp4(format, shape, "cuda", global_scale=random_global_scale(shape[:-1], "cuda"), **layouts)


def check_linear(x, w, dtype):
    bias = random_floats(w.shape[:-1], FP32, "cuda")
    with guarded_output((*x.shape[:-1], w.shape[-2]), dtype, "cuda") as out:
        assert_linear_contract(linear(x, w, bias, out_dtype=dtype, out=out), x, w, bias)


def check_swiglu(x, gate, up, dtype):
    biases = [random_floats(gate.shape[:-1], FP32, "cuda") for _ in range(2)]
    with guarded_output((*x.shape[:-1], gate.shape[-2]), dtype, "cuda") as out:
        swiglu(x, gate, up, gate_bias=biases[0], up_bias=biases[1], out_dtype=dtype, out=out)
        assert_swiglu_contract(out, x, gate, up, *biases)


@each("format kind", [("nvfp4", BF16), ("nvfp4", FP16), ("mxfp4", FP16), ("mxfp4", "mxfp4")])
def test_gemm_at_every_split(force, gemm_tile, format, kind):
    x = random_tokens(kind, (2, gemm_tile.tokens + 11, 2880), "cuda")
    gate, up = (weights(format, (2, gemm_tile.lines + 38, 2880)) for _ in range(2))
    for split in range(1, config.MAX_SPLIT + 1):
        force(gemm_tile, split)
        assert f"TILE_TOKENS={gemm_tile.tokens}," in explain(x, gate).launches[-1]
        for dtype in BF16, FP32:
            check_linear(x, gate, dtype)
            check_swiglu(x, gate, up, dtype)


@each("k", [32, 288, 1024])
def test_persistent_gemm_blocks_take_many_tiles(force, gemm_tile, k):
    force(gemm_tile)
    x, w = random_floats((2, 1024 + gemm_tile.tokens + 5, k), BF16, "cuda"), weights("nvfp4", (2, 4098, k))
    check_linear(x, w, BF16)


def test_gemm_reads_every_layout(force, gemm_tile, format):
    force(gemm_tile, 2)
    x = random_floats((gemm_tile.tokens - 3, 1152), BF16, "cuda")
    check_swiglu(x, *(weights(format, (304, 1152), scale_layout="cublas") for _ in range(2)), BF16)
    check_swiglu(
        x, *(weights(format, (304, 1152), scale_layout="aiter", code_layout="aiter") for _ in range(2)), BF16
    )


@each("m", [1, 7, 8, 9, 16])
@each("n k", [(4, 32), (5, 128), (132, 288), (2200, 576), (4400, 2880), (40000, 256)])
@each("kind", [BF16, "nvfp4"])
def test_gemv_deals_any_shape_to_its_warps(force, format, m, n, k, kind):
    force(config.GEMV_TILES[0])
    x, gate, up = random_tokens(kind, (m, k), "cuda"), weights(format, (n, k)), weights(format, (n, k))
    assert explain(x, gate).kernel == "gemv"
    check_linear(x, gate, FP32)
    check_swiglu(x, gate, up, BF16)


@each("scales", ["contiguous", "misaligned", "odd_row_stride", "padded_rows"])
@each("k", [96, 576, 1024])
@pytest.mark.parametrize("tile", [config.GEMV_TILES[0], *config.GEMM_TILES[::4]])
def test_scales_at_any_alignment(force, tile, format, scales, k):
    force(tile)
    x = random_floats((3, k), BF16, "cuda")
    gate, up = weights(format, (71, k)), arrange_fp4(weights(format, (71, k)), scales=scales)
    check_linear(x, up, BF16)
    check_swiglu(x, gate, up, BF16)


def truncating_operands(m, k, dtype):
    """One large product, then small ones of its sign. Each token has another size near the sum's last bit."""
    w = constant_fp4("nvfp4", (64, k), "cuda", code=1.0, scale=1.0)
    sizes = (2 - 2.0**-7) * 2.0 ** -(10 + torch.arange(m, device="cuda") % 6)
    x = sizes[:, None].repeat(1, k).to(dtype)
    x[:, 0] = 2.0**13
    return x, w


@pytest.mark.parametrize("tile", [config.GEMV_TILES[0], *config.GEMM_TILES])
@each("dtype", [BF16, FP16])
def test_the_worst_data_for_truncating_accumulators(force, tile, dtype):
    force(tile)
    is_gemv = isinstance(tile, config.GemvTile)
    k = 12288 if is_gemv else 65536 if tile.sums_in_runs else config.ACCURATE_RUN_K
    x, w = truncating_operands(6, k, dtype)
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)
