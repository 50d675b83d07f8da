"""MXFP4 x MXFP4 on FP8 tensor cores."""

import oracle
import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    assert_equal,
    assert_linear_contract,
    assert_swiglu_contract,
    each,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
)

from fp4kit import FP4Tensor, explain, linear, quantize, swiglu
from fp4kit.backends.cuda.heuristics import gemm_config
from fp4kit.backends.cuda.heuristics.config import XSource

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_allocations")]


@pytest.fixture(
    params=[tile for tile in gemm_config.GEMM_TILES if tile.fp8 and tile.suits(XSource.EXPAND_FP4)], ids=str
)
def tile(request):
    return request.param


def gaussian(*shape):
    """Each row has a size of its own."""
    return torch.randn(shape, device="cuda") * 2.0 ** torch.randint(-8, 0, (*shape[:-1], 1), device="cuda")


def quantized(*shape):
    q = quantize(gaussian(*shape), "mxfp4")
    return FP4Tensor(q.codes, q.scales, "mxfp4", 2**10 * random_global_scale(shape[:-1], "cuda"))


def uses_fp8(x, w, **options):
    return any("KIND=E5M2" in launch for launch in explain(x, w, **options).launches)


def check(x, gate, up, activations=None, arrangement="contiguous"):
    exact_x = x if activations is None else quantize(x, activations)
    bias, shape = random_floats(gate.shape[:-1], FP32, "cuda") / 64, (*x.shape[:-1], gate.shape[-2])
    options = {"activations": activations, "out_dtype": BF16, "allow_fp8": True}
    with guarded_output(shape, BF16, "cuda", arrangement) as out:
        assert_linear_contract(linear(x, gate, bias, out=out, **options), exact_x, gate, bias)
    with guarded_output(shape, BF16, "cuda", arrangement) as out:
        swiglu(x, gate, up, up_bias=bias, out=out, **options)
        assert_swiglu_contract(out, exact_x, gate, up, None, bias)


@each(
    "schedule", [{}, {"split_k": 3}, {"stream_k": 3}, {"multicast": True}, {"multicast": True, "stream_k": 3}]
)
@each("arrangement", ["contiguous", "transposed"])
@each("k", [1024, 2912])
def test_every_schedule(force, tile, schedule, arrangement, k):
    force.gemm(tile, **schedule)
    x = quantize(gaussian(2, 331, k), "mxfp4")
    check(x, quantized(2, 166, k), quantized(2, 166, k), arrangement=arrangement)


@pytest.mark.heavy
@each("multicast", [False, True])
def test_each_of_a_ctas_tiles_gets_its_own_row_scales(force, tile, multicast):
    force.gemm(tile, multicast=multicast)
    check(quantized(2, 1100, 256), quantized(2, 2310, 256), quantized(2, 2310, 256))


def test_every_wgmma_n(force, tile, monkeypatch):
    monkeypatch.setattr(gemm_config, "FP8_MIN_M", 1)
    force.gemm(tile)
    for wgmma_n in tile.wgmma_ns:
        check(quantize(gaussian(2 * wgmma_n, 1024), "mxfp4"), quantized(130, 1024), quantized(130, 1024))


@each("kind", [BF16, FP16, FP32, "scaled"])
def test_every_kind_of_token(force, tile, kind):
    force.gemm(tile)
    x = quantized(257, 1056) if kind == "scaled" else gaussian(257, 1056).to(kind)
    check(x, quantized(130, 1056), quantized(130, 1056), None if kind == "scaled" else "mxfp4")


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_every_layout(force, tile, scale_layout, code_layout):
    force.gemm(tile)
    layouts = {"scale_layout": scale_layout, "code_layout": code_layout}
    x, gate, up = (
        random_fp4("mxfp4", (rows, 1152), "cuda", scale_bytes=range(118, 121), **layouts)
        for rows in (272, 144, 144)
    )
    check(x, gate, up)


def test_operands_are_exact_at_every_shift(force, tile):
    force.gemm(tile)
    q = random_fp4("mxfp4", (300, 512), "cuda", scale_bytes=range(100, 127))
    ones = torch.full((512, 16), 127, dtype=torch.uint8)
    identity = FP4Tensor(oracle.pack(2 * torch.eye(512, dtype=torch.uint8)), ones, "mxfp4").to("cuda")
    assert_equal(linear(q, identity, allow_fp8=True).double(), oracle.decode(q))
    assert_equal(linear(identity, q, allow_fp8=True).double(), oracle.decode(q).T)


@each("byte", [20, 200, 255])
@each("schedule", [{}, {"split_k": 2}, {"stream_k": 3}, {"multicast": True}])
def test_lossy_rows_and_tokens_are_recomputed(force, tile, byte, schedule):
    force.gemm(tile, **schedule)
    x, gate, up = quantize(gaussian(300, 1024), "mxfp4"), quantized(200, 1024), quantized(200, 1024)
    for q, row in (x, 299), (gate, 3), (up, 130):
        q.scales.view(torch.uint8)[row, row % 32] = byte
        if byte == 20:  # Only the block with the tiny scale is left nonzero.
            q.codes[row, : row % 32 * 16] = q.codes[row, row % 32 * 16 + 16 :] = 0
    check(x, gate, up)


@each("dtype", [BF16, FP32])
def test_lossy_float_tokens_are_quantized_when_they_are_recomputed(force, tile, dtype):
    force.gemm(tile)
    x, gate, up = gaussian(300, 1024).to(dtype), quantized(200, 1024), quantized(200, 1024)
    x[5, 32:64] *= 2.0**40
    gate.codes[:, 16:32] = up.codes[:, 16:32] = 0  # So only the token's small blocks count.
    check(x, gate, up, "mxfp4")


@pytest.mark.heavy
@pytest.mark.usefixtures("force")
@each("k", [4096, 14336])
def test_large_matmuls_take_it_only_if_allowed(k):
    x, w = (quantize(torch.randn(rows, k, device="cuda"), "mxfp4") for rows in (2048, 4096))
    assert uses_fp8(x, w, allow_fp8=True)
    assert not uses_fp8(x, w)
    assert not uses_fp8(x, w, allow_fp8=True, out_dtype=FP32)
    assert not uses_fp8(x[:255], w, allow_fp8=True)
    assert_linear_contract(linear(x, w, allow_fp8=True), x, w)
    assert_equal(linear(x, w, allow_fp8=True), linear(x, w, allow_fp8=True))


@pytest.mark.heavy
@pytest.mark.usefixtures("force")
def test_the_default_meets_the_contract_on_any_data():
    x, w = (random_fp4("mxfp4", (rows, 2048), "cuda") for rows in (2048, 4096))
    assert_linear_contract(linear(x, w), x, w)


@pytest.mark.heavy
@each("dtype", [BF16, FP16])
@each("depth", range(5, 11))
def test_the_default_keeps_the_small_products_that_follow_a_large_one(dtype, depth):
    """The accumulator of the FP8 tensor cores drops them all."""
    rows = torch.full((2048, 4096), 1.5 * 2.0**-depth, device="cuda")
    rows[:, :32], rows[:, 0] = 0, 1
    q = quantize(rows, "mxfp4")
    assert_linear_contract(linear(q, q, out_dtype=dtype), q, q)
