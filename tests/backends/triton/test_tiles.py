"""Forces every Triton tile, and runs it on sizes that reach past its edges."""

from functools import partial

import oracle
import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    SCALE_LAYOUTS,
    arrange_fp4,
    assert_equal,
    assert_linear_contract,
    assert_swiglu_contract,
    each,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
)
from triton_tiles import PORTABLE, UNSIGNED, each_tile, tiles

from fp4kit import FP4Tensor, dequantize, explain, linear, quantize, swiglu, use_backend
from fp4kit.backends.triton import config
from fp4kit.runtime.device import GpuFacts

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

gated_or_split = each("gated split_k", [(False, 1), (True, 1), (True, 2)])


def check_linear(backend, x, weights, expected_tokens=None, **options):
    """Checks a call with a bias and a guarded output, and returns its launches."""
    device, n = x.device, weights[0].shape[-2]
    biases = [random_floats((n,), BF16, device) for _ in weights]
    tokens = x if expected_tokens is None else expected_tokens
    with use_backend(backend), guarded_output((*x.shape[:-1], n), BF16, device, "padded_rows") as out:
        options |= {"out": out, "out_dtype": BF16}
        if len(weights) == 1:
            explanation = explain(x, *weights, *biases, **options)
            assert_linear_contract(linear(x, *weights, *biases, **options), tokens, *weights, *biases)
        else:
            explanation = explain(x, weights[0], biases[0], up=weights[1], up_bias=biases[1], **options)
            result = swiglu(x, *weights, gate_bias=biases[0], up_bias=biases[1], **options)
            assert_swiglu_contract(result, tokens, *weights, *biases)
    assert explanation.backend == backend
    return " ".join(explanation.launches)


@pytest.mark.slow(quick=6)
@each_tile(tiles(partial(config.decoding_tiles, two_dots=False), *PORTABLE))
@gated_or_split
def test_decoding_tiles(device, as_chip, force, architecture, tile, gated, split_k):
    as_chip(architecture)
    force(tile, split_k)
    format, k = "mxfp4" if split_k > 1 else "nvfp4", 2 * tile.block_k + 32
    x = random_floats((tile.block_m + 1, k), BF16, device)
    weights = [random_fp4(format, (tile.block_n // (1 + gated) + 8, k), device) for _ in range(1 + gated)]
    assert f"BLOCK_M={tile.block_m}, BLOCK_N={tile.block_n}" in check_linear("triton", x, weights)


@pytest.mark.slow(quick=2)
@each_tile(tiles(config.float32_tiles, *PORTABLE))
@each("format gated", [("nvfp4", False), ("mxfp4", True)])
def test_float32_tiles(device, as_chip, force, architecture, tile, format, gated):
    as_chip(architecture)
    force(tile, 1 + gated)
    k = 2 * tile.block_k + 32
    weights = [random_fp4(format, (tile.block_n // (1 + gated) + 8, k), device) for _ in range(1 + gated)]
    launches = check_linear("triton", random_floats((tile.block_m + 1, k), FP32, device), weights)
    assert f"BLOCK_M={tile.block_m}, BLOCK_N={tile.block_n}" in launches


@pytest.mark.slow(quick=1, ci=6)
@each_tile(tiles(config.panel_tiles, *PORTABLE))
@each(
    "kind format gated layout",
    [(BF16, "mxfp4", False, "aiter"), (FP16, "nvfp4", True, "cublas"), ("nvfp4", "nvfp4", False, "plain")],
)
def test_panels(device, as_chip, force, monkeypatch, architecture, tile, kind, format, gated, layout):
    as_chip(architecture)
    force(tile, 1, tile.block_n)
    monkeypatch.setattr(config, "PANEL_MIN_M", 1)
    batch, k = ((2,), 96) if layout == "aiter" else ((), config.PROMOTE_K + 32 if gated else 288)
    shape = *batch, tile.block_n // (1 + gated) + 16, k
    stored = {"scale_layout": layout, "code_layout": "aiter" if layout == "aiter" else "plain"}
    weights = [
        random_fp4(format, shape, device, global_scale=random_global_scale(shape[:-1], device), **stored)
        for _ in range(1 + gated)
    ]
    launches = check_linear("triton", random_tokens(kind, (*batch, tile.block_m + 1, k), device), weights)
    assert launches.count("decode_panel") == launches.count(f"BLOCK_N={tile.block_n},") == 2


@each("scale_shape", [(2, 1), (2, 5)])
def test_decoding_batched_fp4_activations_with_several_global_scales(device, as_chip, format, scale_shape):
    as_chip("gfx942")
    x = random_fp4(format, (2, 5, 64), device, global_scale=random_global_scale(scale_shape, device))
    check_linear("triton", x, [random_fp4(format, (2, 16, 64), device)])


@pytest.mark.slow(quick=1)
@each("dtype arrangement", [(FP16, "contiguous"), (FP32, "contiguous"), (BF16, "transposed")])
def test_decoding_over_several_promotions(device, as_chip, format, dtype, arrangement):
    as_chip("gfx942")
    k = config.PROMOTE_K + 96
    w = arrange_fp4(random_fp4(format, (2, 9, k), device), arrangement, arrangement)
    check_linear("triton", random_floats((2, 3, k), dtype, device), [w])


@pytest.mark.slow(quick=4, ci=18)
@each_tile(tiles(config.native_tiles, "sm_100", "sm_120"))
@each("layout", ["plain", "cublas"])
@gated_or_split
def test_blackwell_tiles(device, as_chip, force, architecture, tile, layout, gated, split_k):
    as_chip(architecture)
    force(tile, split_k)
    format = "mxfp4" if (layout == "plain") == (split_k > 1) else "nvfp4"
    rows, k = tile.block_n // (1 + gated), tile.block_k + 128
    options = {"scale_layout": layout, "scale_bytes": UNSIGNED[format]}
    x = random_fp4(format, (tile.block_m + 1, k), device, **options)
    weights = [random_fp4(format, (rows + 8, k), device, **options) for _ in range(1 + gated)]
    tma_scales = layout == "cublas" and tile.block_m % 128 == rows % 128 == 0
    assert f"TMA_SCALES={tma_scales:d}, BLOCK_M={tile.block_m}, BLOCK_N={rows}" in check_linear(
        "triton-fp4", x, weights
    )


@each("layout", ["plain", "cublas"])
def test_blackwell_batches_with_a_global_scale_for_each_row(device, as_chip, force, format, layout):
    as_chip("sm_100")
    force(config.native_tiles(GpuFacts.typical("sm_100"))[1], 1)

    def operand(rows):
        options = {"global_scale": random_global_scale((3, rows), device), "scale_bytes": UNSIGNED[format]}
        return random_fp4(format, (3, rows, 384), device, scale_layout=layout, **options)

    check_linear("triton-fp4", operand(20), [operand(24)])


@each("signed", [0, 1, 2])
def test_one_negative_scale_is_found_and_its_outputs_computed_again(device, as_chip, signed):
    as_chip("sm_100")
    shapes = (2, 20, 128), (2, 24, 128), (2, 24, 128)
    x, *weights = every = [
        random_fp4("nvfp4", shape, device, scale_bytes=range(0x30, 0x40)) for shape in shapes
    ]
    every[signed].scales.view(torch.uint8)[1, 19, 7] |= 0x80
    check_linear("triton-fp4", x, weights)


@pytest.mark.slow(quick=4)
@each_tile(tiles(config.native_tiles, "gfx950"))
@each("layout", ["plain", "aiter"])
@gated_or_split
def test_mfma_tiles(device, as_chip, force, architecture, tile, layout, gated, split_k):
    as_chip(architecture)
    force(tile, split_k)
    n, k = tile.block_n // (1 + gated) + 16, 512 if layout == "aiter" else 288
    weights = [
        random_fp4("mxfp4", (n, k), device, scale_layout=layout, code_layout=layout) for _ in range(1 + gated)
    ]
    launches = check_linear("triton-fp4", random_fp4("mxfp4", (tile.block_m + 1, k), device), weights)
    assert f"AITER_SCALES={layout == 'aiter':d}" in launches


@each("m k", [(1, 32), (17, 544), (32, 256)])
def test_mfma_quantizes_small_m_itself(device, as_chip, m, k):
    as_chip("gfx950")
    x, w = random_floats((m, k), BF16, device), random_fp4("mxfp4", (48, k), device, scale_layout="aiter")
    quantized = FP4Tensor(*oracle.quantize(x, "mxfp4"), "mxfp4").to(device)
    assert check_linear("triton-fp4", x, [w], quantized, activations="mxfp4").startswith("mfma_gemm")


@pytest.mark.slow(quick=2)
@each("layout", SCALE_LAYOUTS)
def test_conversions(device, as_chip, format, layout):
    as_chip("gfx950")
    x = (
        random_floats((11, 288), BF16, device)
        * 2.0 ** torch.arange(-20, 2, 2, device=device, dtype=BF16)[:, None]
    )
    x[1, 40], x[2, 0], x[3] = torch.nan, torch.inf, 0
    q, (codes, scales) = quantize(x, format, scale_layout=layout), oracle.quantize(x, format)
    assert_equal(q.codes, codes)
    assert_equal(q.scales.view(torch.uint8), oracle.shuffle_scales(scales, layout))
    assert_equal(dequantize(q), oracle.decode(q).float())
