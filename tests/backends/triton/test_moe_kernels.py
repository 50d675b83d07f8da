"""Forces every Triton kernel and tile for MoE, and runs it on sizes that reach past its edges."""

import math
from functools import partial

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_sorted_by_expert,
    each,
    guarded_output,
    offsets_of,
    poison_experts,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_global_scale,
    random_list,
    random_routing,
    random_tokens,
)
from triton_tiles import PORTABLE, UNSIGNED, each_tile, tiles

from fp4kit import explain, grouped_linear, moe, use_backend
from fp4kit.backends.triton import config
from fp4kit.core.problems import Permute
from fp4kit.dispatch import plan_cache, routing

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

NATIVE = "sm_100", "sm_120", "gfx950"


def check_grouped(backend, x, w, sizes):
    """Checks a call with a bias, NaN in the unused experts and a guarded output. Returns its launches."""
    offsets, bias = offsets_of(sizes, w.device), random_floats(w.shape[:-1], BF16, w.device)
    w.global_scale = random_global_scale((len(sizes), 1), w.device)
    poison_experts(w, [expert for expert, size in enumerate(sizes) if not size])
    with use_backend(backend), guarded_output((len(x), w.shape[1]), BF16, w.device, "padded_rows") as out:
        explanation = explain(x, w, offsets=offsets, out_dtype=BF16, out=out)
        grouped_linear(x, w, offsets, bias, out_dtype=BF16, out=out)
    assert explanation.backend == backend
    assert_grouped_contract(out, x, w, offsets, bias)
    return " ".join(explanation.launches)


def check_moe(backend, x, stacks, ids, weights, **options):
    """Returns the launches."""
    gate, up, down = stacks
    with use_backend(backend):
        explanation = explain(x, gate, up=up, down=down, topk_ids=ids, **options)
        options |= random_biases(*stacks) | {"gating": "gpt-oss"}
        result = moe(x, *stacks, ids, weights, **options)
    assert explanation.backend == backend
    assert_moe_contract(result, x, *stacks, ids, weights, **options)
    return " ".join(explanation.launches)


def crowded_routing(tile, device):
    """The middle one of three experts is unused, and the last has more than a tile."""
    ids = torch.tensor([[2, token % 3 - 1 if token % 3 < 2 else -1] for token in range(tile.block_m + 1)])
    return ids.to(device), random_floats(ids.shape, FP32, device)


@pytest.mark.slow(quick=1, ci=4)
@each_tile(tiles(partial(config.grouped_decoding_tiles, two_dots=False), *PORTABLE))
def test_decoding_tiles(device, as_chip, force, architecture, tile):
    as_chip(architecture)
    force(tile, 1)
    sizes, k = (3, 0, tile.block_m + 1), tile.block_k + 32
    x, w = (
        random_floats((sum(sizes) + 2, k), BF16, device),
        random_fp4("nvfp4", (3, tile.block_n + 8, k), device),
    )
    assert f"BLOCK_M={tile.block_m}, BLOCK_N={tile.block_n}" in check_grouped("triton", x, w, sizes)

    stacks = random_experts("mxfp4", device, 3, k=64, inner=tile.block_n // 2 + 32, n=8)
    check_moe(
        "triton", random_floats((tile.block_m + 1, 64), BF16, device), stacks, *crowded_routing(tile, device)
    )


@each("kind k", [(FP32, 64), (FP16, 80), ("mxfp4", 64)])
def test_decoding_other_activations(device, as_chip, kind, k):
    as_chip("gfx942")
    check_grouped(
        "triton", random_tokens(kind, (23, k), device), random_fp4("nvfp4", (3, 9, k), device), (18, 0, 2)
    )


def test_more_offsets_than_are_read_at_once(device, as_chip):
    as_chip("gfx942")
    sizes = [{3: 17, 255: 1, 256: 2, 299: 1}.get(expert, 0) for expert in range(300)]
    check_grouped(
        "triton", random_floats((22, 32), BF16, device), random_fp4("nvfp4", (300, 8, 32), device), sizes
    )


def native_operands(architecture, layout):
    format = "nvfp4" if architecture != "gfx950" and layout == "swizzled" else "mxfp4"
    swizzled = "aiter" if architecture == "gfx950" else "cublas"
    return format, {
        "scale_layout": "plain" if layout == "plain" else swizzled,
        "scale_bytes": UNSIGNED[format],
    }


@pytest.mark.slow(quick=3)
@each_tile(tiles(partial(config.grouped_native_tiles, gated=False), *NATIVE))
@each("layout", ["plain", "swizzled"])
def test_native_tiles(device, as_chip, force, architecture, tile, layout):
    as_chip(architecture)
    force(tile, 1)
    (format, options), sizes = native_operands(architecture, layout), (3, 0, tile.block_m + 1)
    x = random_fp4(format, (sum(sizes) + 2, 512), device, scale_bytes=UNSIGNED[format])
    launches = check_grouped(
        "triton-fp4", x, random_fp4(format, (3, tile.block_n + 16, 512), device, **options), sizes
    )
    flag = "AITER_SCALES" if architecture == "gfx950" else "TMA_SCALES"
    assert f"GROUPED=1, {flag}={layout == 'swizzled':d}" in launches


@pytest.mark.slow(ci=3)
@each_tile(tiles(partial(config.grouped_native_tiles, gated=True), *NATIVE))
@each("layout", ["plain", "swizzled"])
def test_gated_native_tiles(device, as_chip, monkeypatch, architecture, tile, layout):
    as_chip(architecture)
    usual = config.grouped_native_tiles
    monkeypatch.setattr(
        config, "grouped_native_tiles", lambda gpu, gated: (tile,) if gated else usual(gpu, gated)
    )
    format, options = native_operands(architecture, layout)
    if format == "nvfp4":
        options["scale_bytes"] = range(0x28, 0x40)
    stacks = random_experts(format, device, 3, k=256, inner=tile.block_n // 2 + 64, n=16, **options)
    x = random_floats((tile.block_m + 1, 256), BF16, device)
    launches = check_moe("triton-fp4", x, stacks, *crowded_routing(tile, device), activations=format)
    assert "GATED=1, GROUPED=1" in launches
    assert "decoding_gemm" not in launches


@each("signed", ["tokens", "weights"])
def test_one_negative_scale_is_found_and_its_outputs_computed_again(device, as_chip, signed):
    as_chip("sm_100")
    x, w = (
        random_fp4("nvfp4", shape, device, scale_bytes=range(0x30, 0x40))
        for shape in ((26, 64), (4, 136, 64))
    )
    (x.scales[21] if signed == "tokens" else w.scales[2, 131]).view(torch.uint8)[3] |= 0x80
    check_grouped("triton-fp4", x, w, (3, 0, 19, 2))


@each("architecture format", [("gfx942", "nvfp4"), ("sm_100", "nvfp4"), ("gfx950", "mxfp4")])
@each("ends", [(9, 4, 20), (-1, 4, 20), (4, 9, 21), (2**31 - 1, -(2**31), 20)])
def test_bad_offsets_make_every_output_nan(device, as_chip, architecture, format, ends):
    as_chip(architecture)
    x, w = random_fp4(format, (20, 64), device), random_fp4(format, (3, 16, 64), device)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    with guarded_output((20, 16), BF16, device) as out:
        grouped_linear(x, w, offsets, out=out.zero_())
    assert out.isnan().all()


@pytest.mark.slow(quick=1)
@each(
    "tokens top_k experts dtype", [(1, 1, 1, torch.int64), (90, 3, 7, torch.int32), (9, 2, 300, torch.int64)]
)
def test_permute_is_a_stable_sort(device, as_chip, tokens, top_k, experts, dtype):
    as_chip("gfx942")
    x = random_floats((tokens, 2056 if tokens < 10 else 3), BF16, device)
    problem = Permute(x, torch.randint(-2, experts + 2, (top_k, tokens), dtype=dtype).to(device).T, experts)
    plan = routing.Router(None).plan(problem)
    assert plan.explanation.backend == "triton"
    assert_sorted_by_expert(plan.run(problem), *problem)


@pytest.mark.slow(quick=1)
@each("n arrangement", [(516, "contiguous"), (7, "odd_row_stride"), (8, "transposed")])
def test_unpermute(device, as_chip, n, arrangement):
    as_chip("gfx942")
    stacks = random_experts("nvfp4", device, k=32, inner=32, n=n)
    x = random_fp4("nvfp4", (4, 32), device, global_scale=random_global_scale((4,), device))
    ids, weights = random_routing((4,), device, top_k=5)
    ids[1, 2], weights[1, 2], ids[3, 4] = -1, math.nan, 2**32 + 1
    with guarded_output((4, n), FP32, device, arrangement) as out:
        moe(x, *stacks, ids, weights, out_dtype=FP32, out=out)
    assert_moe_contract(out[:3], x[:3], *stacks, ids[:3], weights[:3])
    assert out[3].isnan().all()


@pytest.mark.slow(ci=3)
@each(
    "architecture kernel",
    [
        ("sm_100", "listed_gemm"),
        ("sm_120", "listed_gemm"),
        ("sm_89", "listed_decoding_gemm"),
        ("gfx950", "listed_decoding_gemm"),
    ],
)
@each("small", [0, 32])
def test_lists_of_gemms(device, as_chip, architecture, kernel, small):
    as_chip(architecture)
    sizes = [(3, 8, 64), (129, 136, 320), (20, 16, 1600), *((1 + at % 3, 8, 64) for at in range(small))]
    problem = random_list(sizes, device)
    problem[2].w.scales.view(torch.uint8)[0, 1] |= 0x80
    plan = plan_cache.linear_list.plan(problem)
    assert plan.explanation.kernel == kernel
    assert len(plan.explanation.launches) == 2 * -(-len(sizes) // 32)
    for out, entry in zip(plan.run(problem), problem, strict=True):
        assert_linear_contract(out, entry.x, entry.w)
