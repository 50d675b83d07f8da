"""NVFP4 weights whose rows start on only 8 bytes, as they do when K is an odd number of blocks."""

import pytest
import torch
from operands import (
    BF16,
    FP16,
    arrange,
    assert_fp8_contract,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_swiglu_contract,
    each,
    offsets_of,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
    random_tokens,
)

from fp4kit import FP4Tensor, explain, grouped_linear, linear, moe, quantize, swiglu
from fp4kit.backends.cuda.heuristics import gemm_config, grouped_config

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("force", "poisoned_allocations")]

# The first is shorter than a k-tile, and the second goes several times round any ring.
KS = (48, 4304)


def with_a_nan_row(shape):
    """Its neighbours share 16-byte words with that row, and must not get its NaN."""
    w = random_fp4("nvfp4", shape, "cuda")
    w.scales.view(torch.uint8)[..., 5, :] = 0x7F
    return w


def without_first_block(w):
    return FP4Tensor(w.codes[..., 8:], w.scales[..., 1:], "nvfp4", w.global_scale)


def test_gemm_tiles(force, gemm_tile):
    gated = gemm_config.GEMM_TILES.index(gemm_tile) % 2
    for k, schedule in (48, {}), (4304, {"multicast": True}), (4304, {"split_k": 3}), (1040, {"stream_k": 2}):
        force.gemm(gemm_tile, **schedule)
        x = random_floats((2, gemm_tile.block_m + 3, k), BF16, "cuda")
        w, up = (with_a_nan_row((2, 2 * gemm_tile.block_n + 2, k)) for _ in range(2))
        if gated:
            assert_swiglu_contract(swiglu(x, w, up), x, w, up)
        else:
            assert_linear_contract(linear(x, w), x, w)


@each(
    "kind arrangement", [(BF16, "padded_rows"), (BF16, "misaligned"), (FP16, "contiguous"), ("nvfp4", None)]
)
def test_every_source_of_x(route, kind, arrangement):
    for k in 272, 4304:
        x, w = random_tokens(kind, (7, k), "cuda"), with_a_nan_row((44, k))
        x = x if arrangement is None else arrange(x, arrangement)  # NaN lies behind each token.
        assert explain(x, w).kernel == route
        assert_linear_contract(linear(x, w), x, w)


@each("kernel", ["gemv", "gemm"])
@each("activations", [None, "mxfp4"])
def test_a_slice_of_columns_that_starts_at_an_odd_block(force, kernel, activations):
    force.route(kernel)
    w = without_first_block(random_fp4("nvfp4", (64, 272), "cuda"))
    x = random_floats((3, 256), BF16, "cuda")
    assert explain(x, w, activations=activations).kernel == kernel
    tokens = x if activations is None else quantize(x, activations)
    assert_linear_contract(linear(x, w, activations=activations), tokens, w)


@each("kernel", ["gemv", "gemm"])
def test_one_matrix_for_a_whole_batch(force, kernel):
    force.route(kernel)
    one = random_fp4("nvfp4", (1, 64, 288), "cuda")
    w = FP4Tensor(one.codes.expand(3, -1, -1), one.scales.expand(3, -1, -1), "nvfp4", one.global_scale)
    x = random_floats((3, 5, 288), BF16, "cuda")
    assert explain(x, w).kernel == kernel
    assert_linear_contract(linear(x, w), x, w)


def test_fp8_activations(force):
    force.gemm(gemm_config.GEMM_TILES[-1], multicast=True)
    for k in KS:
        x, w = torch.randn(300, k).to("cuda", BF16), quantize(torch.randn(258, k), "nvfp4").to("cuda")
        assert_fp8_contract(linear(x, w, activations="fp8"), True, "linear", x, w)


@each("tile", grouped_config.TILES)
def test_grouped_tiles(force, tile):
    force.grouped_tile(tile)
    force.multiprocessors(2)
    for k in KS:
        x, w = random_floats((tile.block_m + 9, k), BF16, "cuda"), with_a_nan_row((4, tile.block_n + 2, k))
        offsets = offsets_of((3, 0, 1, tile.block_m + 5), "cuda")
        assert explain(x, w, offsets=offsets).kernel == "grouped_gemm"
        assert_grouped_contract(grouped_linear(x, w, offsets), x, w, offsets)


@each("moe_route m", [("slot_gemv", 1), ("moe_gemv", 30), ("copied", 300)])
@each("k inner", [(272, 64), (320, 272)])
def test_layers_of_experts(force, moe_route, m, k, inner):
    force.moe(moe_route)
    x, stacks = random_floats((m, k), BF16, "cuda"), random_experts("nvfp4", "cuda", 4, k, inner, 24)
    ids, shares = random_routing((m,), "cuda", 4)
    explanation = explain(x, stacks[0], up=stacks[1], down=stacks[2], topk_ids=ids)
    assert explanation.kernel == ("grouped_gemm" if moe_route == "copied" else moe_route)
    assert "generic" not in " ".join(explanation.launches)
    assert_moe_contract(moe(x, *stacks, ids, shares), x, *stacks, ids, shares)


@each("moe_route", ["gathered", "copied"])
def test_gate_and_up_of_a_layer_that_start_at_an_odd_block(force, moe_route):
    force.moe(moe_route)
    gate, up, down = random_experts("nvfp4", "cuda", 4, 336, 64, 24)
    stacks = without_first_block(gate), without_first_block(up), down
    x, (ids, shares) = random_floats((300, 320), BF16, "cuda"), random_routing((300,), "cuda", 4)
    launches = " ".join(explain(x, stacks[0], up=stacks[1], down=down, topk_ids=ids).launches)
    assert ("GATHERS_X=1" in launches) == (moe_route == "gathered")
    assert_moe_contract(moe(x, *stacks, ids, shares), x, *stacks, ids, shares)
