"""Operands that fill their allocations exactly, with ragged edges, through every kernel.

These are for compute-sanitizer's tools, with torch's caching allocator off (docs/contributing.md). Results
are checked on the CPU, since there every allocation on the GPU is slow.
"""

import pytest
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SCALE_LAYOUTS,
    SHUFFLED_LAYOUTS,
    assert_equal,
    assert_fp8_contract,
    assert_fp8_moe_contract,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    offsets_of,
    random_experts,
    random_floats,
    random_fp4,
    random_global_scale,
    random_list,
    random_routing,
    random_tokens,
)

from fp4kit import FP4Tensor, dequantize, explain, grouped_linear, linear, moe, quantize, swiglu, use_backend
from fp4kit.backends.cuda.heuristics import gemm_config, grouped_config, moe_config
from fp4kit.backends.cuda.heuristics.config import XSource
from fp4kit.dispatch import plan_cache

pytestmark = pytest.mark.gpu

FP8_TILES = [tile for tile in gemm_config.GEMM_TILES if tile.fp8]


def weights(format, shape, **layouts):
    return random_fp4(format, shape, "cpu", global_scale=random_global_scale(shape[:-1], "cpu"), **layouts)


def check(kernel, x, w, activations=None, out_dtype=BF16, on_gpu=None, saying="", allow_fp8=False):
    bias = random_floats(w.shape[:-1], BF16, "cpu")
    gpu_x, gpu_w, gpu_bias = x.to("cuda"), w.to("cuda") if on_gpu is None else on_gpu, bias.to("cuda")
    options = {"activations": activations, "out_dtype": out_dtype, "allow_fp8": allow_fp8}
    tokens = x if activations is None else quantize(x, activations)
    explanation = explain(gpu_x, gpu_w, **options)
    assert explanation.kernel == kernel
    assert saying in explanation.launches[0]
    assert_linear_contract(linear(gpu_x, gpu_w, gpu_bias, **options).cpu(), tokens, w, bias)
    result = swiglu(gpu_x, gpu_w, gpu_w, up_bias=gpu_bias, **options)
    assert_swiglu_contract(result.cpu(), tokens, w, w, None, bias)


@each("schedule out_dtype", [({}, BF16), ({}, FP32), ({"split_k": 3}, BF16), ({"stream_k": 2}, BF16)])
def test_gemm_tiles(force, gemm_tile, format, schedule, out_dtype):
    force.gemm(gemm_tile, **schedule, interleaved=format == "mxfp4")
    x = random_floats((2, gemm_tile.block_m + 3, 576), BF16, "cpu")
    check("gemm", x, weights(format, (2, gemm_tile.block_n + 2, 576)), out_dtype=out_dtype)


@each("stream_k", [None, 2])
def test_multicast_gemm_tiles(force, multicast_tile, stream_k):
    force.gemm(multicast_tile, stream_k=stream_k, multicast=True)
    x = random_floats((2, multicast_tile.block_m + 3, 576), BF16, "cpu")
    check("gemm", x, weights("nvfp4", (2, 2 * multicast_tile.block_n + 2, 576)), saying="clusters of 2")


@each("m split", [(3, 1), (13, 2)])
@each("n", [20, 4400])
def test_streamed_x(force, format, m, split, n):
    force.gemv(split, streams=True)
    check("gemv", random_floats((m, 4384), FP16, "cpu"), weights(format, (n, 4384)), saying="STREAMS_X=1")


@each("tile", [tile for tile in FP8_TILES if tile.suits(XSource.EXPAND_FP4)])
@each("kind activations", [("mxfp4", None), (BF16, "mxfp4")])
def test_fp8_tiles(force, tile, kind, activations):
    force.gemm(tile)
    floats, w = torch.randn(259, 608), quantize(torch.randn(130, 608), "mxfp4")
    w.scales.view(torch.uint8)[129, 1] = 60  # This makes the row lossy.
    check("gemm", floats.to(kind) if activations else quantize(floats, kind), w, activations, allow_fp8=True)


@each("tile", [tile for tile in FP8_TILES if tile.suits(XSource.EXPAND_FP4)])
def test_fp8_ctas_with_several_tiles(force, tile):
    force.gemm(tile, multicast=True)
    x, w = (quantize(torch.randn(rows, 256), "mxfp4") for rows in (259, 8600))
    check("gemm", x, w, allow_fp8=True)


@each("tile", FP8_TILES)
@each("schedule", [{"multicast": True}, {"split_k": 2}])
def test_tiles_with_fp8_activations(force, tile, schedule):
    force.gemm(tile, **schedule)
    x, w = torch.randn(tile.block_m + 3, 608).to(BF16), quantize(torch.randn(130, 608), "nvfp4")
    assert_fp8_contract(linear(x.cuda(), w.to("cuda"), activations="fp8").cpu(), True, "linear", x, w)


@each("tile", moe_config.FP8_TILES + moe_config.FP8_GATHERING_TILES)
def test_layers_with_fp8_activations(force, tile):
    force.moe("copied", tile, moe_config.FP8_TILES[tile.gathers_x])
    force.multiprocessors(2)
    x, stacks = (
        torch.randn(400, 320).to(BF16),
        [quantize(torch.randn(4, *own), "nvfp4") for own in ((96, 320), (96, 320), (21, 96))],
    )
    ids, shares = random_routing((400,), "cpu", 4)
    ids[0, 0] = -1
    result = moe(*(given.to("cuda") for given in (x, *stacks, ids, shares)), activations="fp8")
    assert_fp8_moe_contract(result.cpu(), True, x, *stacks, ids, shares)


@each(
    "kind activations",
    [(FP16, None), ("nvfp4", None), ("mxfp4", None), (BF16, "nvfp4"), (BF16, "mxfp4"), (FP32, "mxfp4")],
)
@each("k", [288, 384])
def test_x_sources(route, format, kind, activations, k):
    check(route, random_tokens(kind, (7, k), "cpu"), weights(format, (20, k)), activations)


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_layouts(route, format, scale_layout, code_layout):
    w = weights(format, (48, 288), scale_layout=scale_layout, code_layout=code_layout)
    check(route, random_floats((3, 288), BF16, "cpu"), w)


@each("offset", range(4))
@each("n", [1, 2, 3, 4])
def test_scales_that_start_and_end_anywhere_in_a_word(force, format, offset, n):
    force.gemv()
    w = weights(format, (n, 96))
    size = offset + w.scales.numel()
    # gemv fetches the whole word round a scale, so NaN before the first must not reach the result.
    scales = torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda")[offset:].view(w.scales.shape)
    on_gpu = FP4Tensor(
        w.codes.cuda(), scales.copy_(w.scales.view(torch.uint8)), format, w.global_scale.cuda()
    )
    check("gemm" if size % 4 else "gemv", random_floats((1, 96), BF16, "cpu"), w, on_gpu=on_gpu)


@each("kind", [BF16, "nvfp4"])
def test_odd_rows(route, kind):
    check(route, random_tokens(kind, (7, 272), "cpu"), weights("nvfp4", (20, 272)))


@each("format kind k", [("nvfp4", BF16, 80), ("nvfp4", "nvfp4", 16), ("mxfp4", FP32, 96)])
@pytest.mark.usefixtures("force")
def test_generic(format, kind, k):
    w = weights(format, (2, 67, k))
    transposed = FP4Tensor(w.codes.mT.contiguous().cuda().mT, w.scales.cuda(), format, w.global_scale.cuda())
    with use_backend("cuda"):
        check("generic", random_tokens(kind, (2, 65, k), "cpu"), w, on_gpu=transposed)


@each("tile", grouped_config.TILES)
@each("kind", [FP16, "nvfp4"])
def test_grouped_tiles(force, tile, format, kind):
    force.grouped_tile(tile)
    force.multiprocessors(2)
    x, w = random_tokens(kind, (tile.block_m + 9, 288), "cpu"), weights(format, (4, tile.block_n + 2, 288))
    offsets = offsets_of((3, 0, 1, tile.block_m + 5), "cpu")
    result = grouped_linear(x.to("cuda"), w.to("cuda"), offsets.cuda(), out_dtype=FP32)
    assert_grouped_contract(result.cpu(), x, w, offsets)


@each("dtype", [BF16, FP32])
@each("ends", [(9, 4, 20), (-5, 4, 20), (4, 9, 21), (4, 2**31 - 1, 20)])
@pytest.mark.usefixtures("force")
def test_bad_offsets(dtype, ends):
    x, w = random_floats((20, 96), dtype, "cuda"), weights("nvfp4", (3, 20, 96)).to("cuda")
    with use_backend("cuda"):  # This sends float32 tokens to grouped_generic.
        assert grouped_linear(x, w, torch.tensor(ends, dtype=torch.int32, device="cuda")).cpu().isnan().all()


@each(
    "route m",
    [
        ("slot_gemv", 1),
        ("moe_gemv", 3),
        ("moe_gemv", 30),
        ("gathered", 3),
        ("gathered", 400),
        ("copied", 400),
    ],
)
@each("k inner n", [(288, 96, 21), (320, 64, 21), (64, 64, 64)])
def test_layers_with_an_empty_slot_and_a_bad_id(force, format, route, m, k, inner, n):
    force.moe(route)
    force.multiprocessors(2)
    x, stacks = random_floats((m, k), BF16, "cpu"), random_experts(format, "cpu", 4, k=k, inner=inner, n=n)
    ids, shares = random_routing((m,), "cpu", 4)
    ids[0, 0], ids[-1, -1] = -1, 2**40 if m > 1 else 3
    result = moe(*(given.to("cuda") for given in (x, *stacks, ids, shares)))
    assert_moe_contract(result.cpu(), x, *stacks, ids, shares)


@pytest.mark.usefixtures("force")
def test_lists_of_matmuls():
    problem = random_list([(3, 10, 64), (131, 136, 320), (20, 2, 128)], "cuda")
    plan = plan_cache.linear_list.plan(problem)
    assert plan.explanation.kernel == "grouped_gemm"
    for out, entry in zip(plan.run(problem), problem, strict=True):
        assert_linear_contract(out.cpu(), entry.x.to("cpu"), entry.w.to("cpu"))


@each("dtype", FLOAT_DTYPES)
@each("scale_layout", SCALE_LAYOUTS)
@pytest.mark.usefixtures("force")
def test_quantize_and_dequantize(format, dtype, scale_layout):
    x = random_floats((2, 131, 96), dtype, "cpu")
    expected, q = (quantize(x.to(device), format, scale_layout=scale_layout) for device in ("cpu", "cuda"))
    assert_same_bytes(q, expected)
    assert_equal(dequantize(q, dtype), dequantize(expected, dtype))
