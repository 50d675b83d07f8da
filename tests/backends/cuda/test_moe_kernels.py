"""Forces each tile, wgmma N and route of the MoE kernels in turn."""

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    arrange,
    arrange_fp4,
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
    random_routing,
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


def check_moe(kernel, x, stacks, ids, weights, **options):
    gate, up, down = stacks
    explanation = explain(x, gate, up=up, down=down, topk_ids=ids)
    assert explanation.kernel == kernel
    options |= random_biases(*stacks)
    assert_moe_contract(moe(x, *stacks, ids, weights, **options), x, *stacks, ids, weights, **options)
    return explanation.launches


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
    if tile not in grouped_config.tiles_for(Output[output]):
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


@each("inner interleaves", [(160, False), (192, True)])
def test_every_gated_wgmma_n(tile, format, inner, interleaves):
    sizes = of_every_wgmma_n(tile)
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ids = ids[torch.randperm(len(ids)), None].to("cuda")
    stacks = random_experts(format, "cuda", len(sizes), k=320, inner=inner, n=24)
    x, weights = random_floats((len(ids), 320), BF16, "cuda"), random_floats(ids.shape, FP32, "cuda")
    launches = check_moe("grouped_gemm", x, stacks, ids, weights, gating="gpt-oss")
    assert ["INTERLEAVED" in launch for launch in launches] == [False, interleaves, interleaves, False]


@each("dtype", [BF16, FP16])
@each("m arrangement", [(40, "contiguous"), (40, "odd_row_stride"), (40, "transposed"), (700, "padded_rows")])
def test_layers_interleave_x_without_a_further_launch(force, format, dtype, m, arrangement):
    force.grouped_tile(grouped_config.TILES[0])
    x = arrange(random_floats((m, 128), dtype, "cuda"), arrangement)
    stacks = random_experts(format, "cuda", scale_bytes=IN_WINDOW[format])
    launches = check_moe("grouped_gemm", x, stacks, *random_routing((m,), "cuda"))
    interleaves = (format, dtype) != ("mxfp4", FP16)
    assert launches[-4].startswith("permute: moe_permute")
    assert ["INTERLEAVED" in launch for launch in launches[-3:-1]] == [interleaves, interleaves and m == 40]


@each("first second", [("nvfp4", "mxfp4"), ("mxfp4", "nvfp4")])
def test_float16_layers_with_any_mxfp4_keep_their_order(force, first, second):
    force.grouped_tile(grouped_config.TILES[0])
    (gate, up, _), (_, _, down) = (
        random_experts(f, "cuda", scale_bytes=IN_WINDOW[f]) for f in (first, second)
    )
    # These rows leave their window.
    (gate if first == "mxfp4" else down).scales.view(torch.uint8)[:, ::5, 1] = 90
    x = random_floats((40, 128), FP16, "cuda")
    launches = check_moe("grouped_gemm", x, (gate, up, down), *random_routing((40,), "cuda"))
    assert not any("INTERLEAVED" in launch for launch in launches)


@each("m", [40, 700])
def test_a_misaligned_down_gets_hidden_values_in_order(m):
    gate, up, down = random_experts("nvfp4", "cuda")
    x, stacks = random_floats((m, 128), BF16, "cuda"), (gate, up, arrange_fp4(down, codes="odd_row_stride"))
    assert "grouped_generic" in check_moe("grouped_gemm", x, stacks, *random_routing((m,), "cuda"))[-2]


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_layers_of_shuffled_weights(format, scale_layout, code_layout):
    layouts = {"scale_layout": scale_layout, "code_layout": code_layout}
    x, stacks = (
        random_floats((40, 320), BF16, "cuda"),
        random_experts(format, "cuda", 5, 320, 192, 80, **layouts),
    )
    check_moe("grouped_gemm", x, stacks, *random_routing((40,), "cuda"))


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


@each("slots", [False, True])
def test_float16_rows_that_leave_their_window(force, slots):
    force.slot_gemv(slots)
    if not slots:
        force.multiprocessors(2)
    x = random_floats((3, 256), FP16, "cuda")
    stacks = random_experts("mxfp4", "cuda", k=256, inner=96, scale_bytes=IN_WINDOW["mxfp4"])
    for w in stacks:
        w.scales.view(torch.uint8)[:, ::5, 2] = 90
    check_moe("slot_gemv" if slots else "grouped_gemm", x, stacks, *random_routing((3,), "cuda", top_k=2))


@each("dtype", [BF16, FP16])
@each("m top_k split_k", [(1, 1, 1), (1, 3, 2), (5, 2, 1), (3, 4, 2)])
def test_slot_gemv(force, format, dtype, m, top_k, split_k):
    force.slot_gemv(True, split_k)
    stacks = random_experts(format, "cuda", k=832, inner=544, n=200, scale_bytes=IN_WINDOW[format])
    ids, weights = random_routing((m,), "cuda", top_k=top_k)
    ids[1::2, 0] = -1
    check_moe("slot_gemv", random_floats((m, 832), dtype, "cuda"), stacks, ids, weights, gating="gpt-oss")


def test_gpt_oss_takes_slot_gemv_for_one_token():
    """The gate's scales end within a word."""
    fused, down = random_fp4("mxfp4", (4, 384, 192), "cuda"), random_fp4("mxfp4", (4, 192, 192), "cuda")
    x, stacks = random_floats((1, 192), BF16, "cuda"), (fused[:, 0::2], fused[:, 1::2], down)
    check_moe("slot_gemv", x, stacks, *random_routing((1,), "cuda", 4, 2), gating="gpt-oss")


def test_slot_gemv_never_reads_past_scales_that_end_within_a_word():
    gate, up, down = random_experts("mxfp4", "cuda", 3, k=128, inner=32, n=5)
    down.scales = down.scales.view(torch.uint8).repeat(1, 1, 5)[..., 4:]
    x = random_floats((1, 128), BF16, "cuda")
    check_moe("grouped_gemm", x, (gate, up, down), *random_routing((1,), "cuda", 3, 1))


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
