"""Each tile and schedule gives the right result, also where the cost model would not pick it."""

import oracle
import pytest
import torch
from chains import MANY_ROUNDS, Rounds, dense_chain, dense_operands
from operands import (
    BF16,
    FP16,
    FP32,
    arrange,
    arrange_fp4,
    assert_equal,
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

from fp4kit import FP4Tensor, explain, linear, quantize, swiglu
from fp4kit.backends.cuda.heuristics import config, gemm_config

pytestmark = pytest.mark.gpu


def weights(format, shape, **layouts):
    return random_fp4(format, shape, "cuda", global_scale=random_global_scale(shape[:-1], "cuda"), **layouts)


def check_linear_layer(x, w, dtype):
    bias = random_floats(w.shape[:-1], FP32, "cuda")
    with guarded_output((*x.shape[:-1], w.shape[-2]), dtype, "cuda") as out:
        assert_linear_contract(linear(x, w, bias, out_dtype=dtype, out=out), x, w, bias)


def check_swiglu(x, gate, up, dtype):
    biases = [random_floats(gate.shape[:-1], FP32, "cuda") for _ in range(2)]
    with guarded_output((*x.shape[:-1], gate.shape[-2]), dtype, "cuda") as out:
        swiglu(x, gate, up, gate_bias=biases[0], up_bias=biases[1], out_dtype=dtype, out=out)
        assert_swiglu_contract(out, x, gate, up, *biases)


@each("format kind", [("nvfp4", BF16), ("nvfp4", FP16), ("mxfp4", FP16), ("mxfp4", BF16), ("mxfp4", "mxfp4")])
def test_gemm_with_every_split_k(force, gemm_tile, format, kind):
    x = random_tokens(kind, (2, 2 * gemm_tile.block_m - 5, 2880), "cuda")
    gate, up = (weights(format, (2, gemm_tile.block_n + 38, 2880)) for _ in range(2))
    for split_k in range(1, config.MAX_CLUSTER + 1):
        force.gemm(gemm_tile, split_k, interleaved=split_k % 3 == 2)
        assert f"BLOCK_M={gemm_tile.block_m}," in explain(x, gate).launches[-1]
        for dtype in BF16, FP32:
            check_linear_layer(x, gate, dtype)
            check_swiglu(x, gate, up, dtype)


@each("schedule", [{}, {"split_k": 3}, {"stream_k": 2}])
def test_gemm_at_every_wgmma_n(force, gemm_tile, format, schedule):
    force.gemm(gemm_tile, **schedule)
    w = weights(format, (gemm_tile.block_n + 38, 3456))
    for tokens in {1, *gemm_tile.wgmma_ns, *(wgmma_n + 1 for wgmma_n in gemm_tile.wgmma_ns)}:
        check_linear_layer(random_floats((tokens, 3456), BF16, "cuda"), w, BF16)


def test_an_infinite_sum_stays_so_through_later_promotions(force, gemm_tile):
    force.gemm(gemm_tile)
    x, w = (
        random_floats((2, 8192), BF16, "cuda"),
        constant_fp4("nvfp4", (64, 8192), "cuda", code=1.0, scale=1.0),
    )
    x[:, 0] = torch.tensor([torch.inf, -torch.inf])
    assert_equal(linear(x, w), x[:, :1].expand(2, 64))


@each("stream_k", [2, 3, 11])
@each("tokens", ["few", "ragged"])
@pytest.mark.usefixtures("poisoned_allocations")
def test_gemm_with_stream_k(force, gemm_tile, tokens, stream_k):
    force.gemm(gemm_tile, stream_k=stream_k)
    x = random_floats((2, 5 if tokens == "few" else 2 * gemm_tile.block_m - 5, 2880), BF16, "cuda")
    gate, up = (weights("nvfp4", (2, gemm_tile.block_n + 38, 2880)) for _ in range(2))
    assert explain(x, gate).launches[-1].startswith("gemm_reduce")
    for dtype in BF16, FP32:
        check_linear_layer(x, gate, dtype)
        check_swiglu(x, gate, up, dtype)


@each("stream_k", [None, 2, 5])
@each("n_tiles", [1, 2, 3])  # An odd count leaves one CTA of the last pair without rows.
@pytest.mark.usefixtures("poisoned_allocations")
def test_multicast_ctas_fetch_x_for_each_other(force, multicast_tile, format, n_tiles, stream_k):
    force.gemm(multicast_tile, stream_k=stream_k, multicast=True, interleaved=format == "mxfp4")
    x = random_floats((2, 2 * multicast_tile.block_m - 5, 2880), BF16, "cuda")
    gate, up = (weights(format, (2, n_tiles * multicast_tile.block_n - 26, 2880)) for _ in range(2))
    assert any("clusters of 2" in launch for launch in explain(x, gate).launches)
    check_linear_layer(x, gate, BF16)
    check_swiglu(x, gate, up, BF16)


@each("k", [32, 288, 1024])
def test_multicast_ctas_take_many_tiles(force, multicast_tile, k):
    force.gemm(multicast_tile, multicast=True)
    x = random_floats((2, 1024 + multicast_tile.block_m + 5, k), BF16, "cuda")
    w = weights("nvfp4", (2, 4098, k))
    check_linear_layer(x, w, BF16)


@each("k", [32, 288, 1024])
def test_gemm_takes_many_tiles(force, gemm_tile, k):
    force.gemm(gemm_tile)
    x, w = random_floats((2, 1024 + gemm_tile.block_m + 5, k), BF16, "cuda"), weights("nvfp4", (2, 4098, k))
    check_linear_layer(x, w, BF16)


@each("interleaved", [False, True])
def test_gemm_reads_every_layout(force, gemm_tile, format, interleaved):
    force.gemm(gemm_tile, 2, interleaved=interleaved)
    x = random_floats((gemm_tile.block_m - 3, 1152), BF16, "cuda")
    gate, up = (weights(format, (304, 1152), scale_layout="cublas") for _ in range(2))
    check_swiglu(x, gate, up, BF16)
    check_linear_layer(x, weights(format, (304, 1152), scale_layout="aiter", code_layout="aiter"), BF16)


@each("m", [1, 7, 8, 9, 16, 27])
@each("n k", [(4, 32), (5, 128), (132, 288), (2200, 576), (4400, 2880), (40000, 256)])
@each("kind", [BF16, "nvfp4", "mxfp4"])
def test_gemv_divides_any_shape_among_its_warps(force, format, m, n, k, kind):
    x, gate, up = random_tokens(kind, (m, k), "cuda"), weights(format, (n, k)), weights(format, (n, k))
    if isinstance(kind, str):
        x.global_scale = random_global_scale((m,), "cuda")
    for split_k in 1, 2:
        force.gemv(split_k)
        assert explain(x, gate).kernel == "gemv"
        check_linear_layer(x, gate, FP32)
        check_swiglu(x, gate, up, BF16)


@each("m", [1, 7, 8, 9, 16, 27])
@each("n k", [(4, 32), (132, 2336), (2200, 576), (4400, 4128), (72, 25632), (40000, 256)])
@each("dtype", [BF16, FP16])
def test_gemv_streams_x_of_any_shape(force, format, m, n, k, dtype):
    x = arrange(random_floats((m, k), dtype, "cuda"), "padded_rows")
    gate, up = weights(format, (n, k)), weights(format, (n, k))
    for split_k in 1, 2:
        force.gemv(split_k, streams=True)
        assert "STREAMS_X=1" in explain(x, gate).launches[0]
        check_linear_layer(x, gate, FP32)
        check_swiglu(x, gate, up, BF16)


@pytest.mark.heavy
@each("k", [4096, 4128])
def test_long_gemv_runs_take_a_deeper_ring(force, format, k):
    force.gemv()
    x, w = random_floats((3, k), BF16, "cuda"), weights(format, (26000, k))
    assert "STAGES=3, STAGE_BYTES" in explain(x, w).launches[0]
    check_linear_layer(x, w, FP32)
    check_swiglu(x, w[:13000], w[13000:], BF16)


@each("scales", ["contiguous", "misaligned", "odd_row_stride", "padded_rows"])
@each("k", [288, 576, 1024])
@pytest.mark.usefixtures("route")
def test_scales_at_any_alignment(format, scales, k):
    x = random_floats((3, k), BF16, "cuda")
    gate, up = weights(format, (71, k)), arrange_fp4(weights(format, (71, k)), scales=scales)
    check_linear_layer(x, up, BF16)
    check_swiglu(x, gate, up, BF16)


@each("arrangement", ["contiguous", "misaligned"])
@pytest.mark.usefixtures("route")
def test_every_bfloat16_is_quantized_on_the_way_as_quantize_does(arrangement):
    # Neighbouring bit patterns, then the same with a first value up to 5 binades above its block.
    ascending = torch.arange(0x7F00, dtype=torch.int16).view(-1, 32)
    raised = ascending.clone()
    raised[:, 0] = (raised[:, 0] + torch.randint(0x280, (len(raised),))).clamp(max=0x7EFF)
    bits = torch.cat([ascending, raised]).view(-1, 512)
    x = (bits.view(BF16) * (1 - 2 * torch.randint(2, bits.shape))).cuda()
    identity = quantize(torch.eye(512, device="cuda"), "mxfp4")
    codes, scales = oracle.quantize(x, "mxfp4")
    expected = oracle.decode(FP4Tensor(codes, scales, "mxfp4").to("cuda"))
    result = linear(arrange(x, arrangement), identity, activations="mxfp4", out_dtype=FP32)
    assert_equal(result.double(), expected)


def truncating_operands(m, k, dtype):
    """One large product, then small ones of its sign. Each token has another size near the sum's last bit."""
    w = constant_fp4("nvfp4", (64, k), "cuda", code=1.0, scale=1.0)
    sizes = (2 - 2.0**-7) * 2.0 ** -(10 + torch.arange(m, device="cuda") % 6)
    x = sizes[:, None].repeat(1, k).to(dtype)
    x[:, 0] = 2.0**13
    return x, w


@each("dtype", [BF16, FP16])
def test_the_worst_data_for_gemms_truncating_accumulators(force, gemm_tile, dtype):
    force.gemm(gemm_tile)
    x, w = truncating_operands(6, 65536 if gemm_tile.promote_k else gemm_config.ACCURATE_K, dtype)
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@each("dtype", [BF16, FP16])
@each("streams", [False, True])
def test_the_worst_data_for_gemvs_truncating_accumulators(force, dtype, streams):
    force.gemv(streams=streams)
    x, w = truncating_operands(6, 12288, dtype)
    assert explain(x, w).kernel == "gemv"
    assert_linear_contract(linear(x, w, out_dtype=FP32), x, w)


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
def test_ten_thousand_rounds_of_a_chain():
    rounds = Rounds(dense_chain, lambda: dense_operands("nvfp4", 7, BF16))
    rounds.run_in_a_graph(MANY_ROUNDS)
    assert rounds.right == MANY_ROUNDS
