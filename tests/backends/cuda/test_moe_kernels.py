"""Forces each tile and wgmma N of the grouped kernels in turn. test_moe_routes.py has whole layers."""

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    arrange,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_sorted_by_expert,
    each,
    guarded_output,
    offsets_of,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_global_scale,
    random_list,
    random_tokens,
)

from fp4kit import explain, grouped_linear, moe
from fp4kit.backends.cuda.heuristics import grouped_config
from fp4kit.backends.cuda.heuristics.config import Decoding, Output
from fp4kit.core.problems import Permute
from fp4kit.dispatch import plan_cache, routing

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_allocations", "force")]

# Rows that leave float16's window are computed again, which would hide the tensor cores' results.
IN_WINDOW = {"nvfp4": None, "mxfp4": range(118, 127)}


@pytest.fixture(params=grouped_config.TILES, ids=str)
def tile(request, force):
    force.multiprocessors(3)  # so that each block takes several tiles
    force.grouped_tile(request.param)
    return request.param


def check_grouped(x, w, sizes, out_dtype=BF16, arrangement="contiguous", saying=""):
    offsets, bias = offsets_of(sizes, "cuda"), random_floats(w.shape[:-1], BF16, "cuda")
    with guarded_output((len(x), w.shape[1]), out_dtype, "cuda", arrangement) as out:
        explanation = explain(x, w, offsets=offsets, out_dtype=out_dtype, out=out)
        assert explanation.kernel == "grouped_gemm"
        assert saying in explanation.launches[-1]
        grouped_linear(x, w, offsets, bias, out_dtype=out_dtype, out=out)
    assert_grouped_contract(out, x, w, offsets, bias)


def of_every_wgmma_n(tile):
    """Returns group sizes for every wgmma N, mixed so that a CTA's successive tiles differ."""
    return [
        *(size for wgmma_n in tile.wgmma_ns for size in (wgmma_n, 0, wgmma_n - tile.wgmma_ns.step + 1)),
        tile.block_m + 1,
    ]


@each(
    "kind out_dtype arrangement output",
    [
        (BF16, BF16, "contiguous", "PLAIN_16_BITS"),
        (FP16, FP32, "padded_rows", "PLAIN_FLOAT32"),
        ("nvfp4", FP16, "odd_row_stride", "ANY_OUTPUT"),
    ],
)
def test_every_wgmma_n(tile, format, kind, out_dtype, arrangement, output):
    if tile not in grouped_config.tiles_for(tile.decodings[0], Output[output]):
        pytest.skip("dispatch never pairs them")
    sizes = of_every_wgmma_n(tile)
    w = random_fp4(format, (len(sizes), tile.block_n + 2, 576), "cuda", scale_bytes=IN_WINDOW[format])
    w.global_scale = random_global_scale((len(sizes), 1), "cuda")
    check_grouped(
        random_tokens(kind, (sum(sizes) + 3, 576), "cuda"), w, sizes, out_dtype, arrangement, output
    )


@each("interleaved", [False, True])
def test_every_part_of_a_last_k_tile(force, tile, format, interleaved):
    force.grouped_tile(tile, interleaved=interleaved)
    sizes = [3, tile.block_m + 2, 0, 20]
    for k in (*range(32, 257, 32), 320, 416, 448):
        w = random_fp4(format, (4, tile.block_n + 2, k), "cuda")
        w.scales = arrange(w.scales.view(torch.uint8), "odd_row_stride")  # so that one kernel takes every K
        check_grouped(
            random_floats((sum(sizes), k), BF16, "cuda"), w, sizes, saying=Decoding(interleaved).name
        )


def test_every_gated_wgmma_n(tile, format):
    """FP4 tokens make a layer run step by step."""
    sizes = of_every_wgmma_n(tile)
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ids = ids[torch.randperm(len(ids)), None].to("cuda")
    stacks = random_experts(format, "cuda", len(sizes), k=320, inner=160, n=24)
    x, weights = random_tokens(format, (len(ids), 320), "cuda"), random_floats(ids.shape, FP32, "cuda")
    options = {"gating": "gpt-oss", **random_biases(*stacks)}
    assert_moe_contract(moe(x, *stacks, ids, weights, **options), x, *stacks, ids, weights, **options)


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_shuffled_weights(tile, scale_layout, code_layout):
    w = random_fp4("mxfp4", (3, 208, 320), "cuda", scale_layout=scale_layout, code_layout=code_layout)
    check_grouped(random_floats((60, 320), BF16, "cuda"), w, [7, 0, 50])


def test_a_group_of_several_bands(tile):
    sizes = [5, 2 * 1024 + tile.block_m + 9, 40]
    w = random_fp4("nvfp4", (3, tile.block_n + 8, 64), "cuda")
    check_grouped(random_floats((sum(sizes), 64), BF16, "cuda"), w, sizes)


@each("tile", [tile for tile in grouped_config.TILES if tile.promote_k])
def test_accumulators_are_promoted_over_a_long_k(force, tile):
    force.grouped_tile(tile)
    w = random_fp4("nvfp4", (2, 40, 6400), "cuda")
    check_grouped(random_floats((300, 6400), BF16, "cuda"), w, [290, 10], FP32)


@each("multiprocessors", [1, 3])
def test_ctas_with_full_lists_of_tiles(force, multiprocessors):
    force.multiprocessors(multiprocessors)
    sizes = [1] * (2 * multiprocessors * grouped_config.MAX_WAVES)
    check_grouped(
        random_floats((len(sizes), 32), BF16, "cuda"), random_fp4("nvfp4", (len(sizes), 8, 32), "cuda"), sizes
    )


@each(
    "tokens top_k experts",
    [(1, 1, 1), (85, 3, 7), (128, 2, 20000), (257, 1, 2), (2900, 3, 130), (5, 512, 31)],
)
@each("blocks k id_dtype", [(2, 24, torch.int64), (3, 21, torch.int32), (132, 5000, torch.int32)])
def test_permute_is_a_stable_sort(force, tokens, top_k, experts, blocks, k, id_dtype):
    force.multiprocessors(blocks)
    check_permute("cuda", tokens, top_k, experts, k, id_dtype)


@each("top_k experts", [(513, 9), (2, 30000)])
def test_triton_permutes_what_a_cta_has_no_room_for(top_k, experts):
    check_permute("triton", 3, top_k, experts, 24)


def check_permute(backend, tokens, top_k, experts, k, id_dtype=torch.int64):
    x, ids = random_floats((tokens, k), BF16, "cuda"), torch.randint(-1, experts + 1, (tokens, top_k))
    problem = Permute(x, ids.to("cuda", id_dtype), experts)
    plan = routing.Router(None).plan(problem)
    assert plan.explanation.backend == backend
    assert_sorted_by_expert(plan.run(problem), *problem)


@each("count", [3, 9, 35])
def test_lists_of_matmuls(tile, count):
    sizes = [
        (1 + at * 37 % (2 * tile.block_m), 2 + at * 86 % 250, 64 * (1 + at * 3 % 7)) for at in range(count)
    ]
    problem = random_list(sizes, "cuda")
    plan = plan_cache.linear_list.plan(problem)
    assert plan.explanation.kernel == "grouped_gemm"
    assert len(plan.explanation.launches) == 2 * -(-count // 32)
    for out, entry in zip(plan.run(problem), problem, strict=True):
        assert_linear_contract(out, entry.x, entry.w)
