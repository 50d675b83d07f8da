"""Each tile and schedule with `activations="fp8"`, also where the cost model would not pick it."""

import fp8_oracle
import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_fp8_contract,
    assert_fp8_moe_contract,
    assert_within,
    constant_fp4,
    each,
    guarded_output,
    offsets_of,
    random_biases,
    random_floats,
    random_global_scale,
    random_routing,
)

from fp4kit import FP4Tensor, explain, grouped_linear, linear, moe, quantize, swiglu
from fp4kit.backends.cuda.heuristics import gemm_config, grouped_config, moe_config

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_allocations")]

FP8 = {"activations": "fp8"}
each_tile = pytest.mark.parametrize("tile", [tile for tile in gemm_config.GEMM_TILES if tile.fp8], ids=str)
each_schedule = each("schedule", [{}, {"split_k": 3}, {"stream_k": 3}, {"multicast": True, "stream_k": 3}])
each_layer_route = each(
    "first second",
    [
        *zip(moe_config.FP8_TILES, moe_config.FP8_TILES, strict=True),
        (moe_config.FP8_GATHERING_TILES[0], moe_config.TILES[0]),
        (moe_config.TILES[0], moe_config.FP8_TILES[0]),
    ],
)


def gaussian(*shape):
    """Each row has a size of its own."""
    return torch.randn(shape, device="cuda") * 2.0 ** torch.randint(-3, 1, (*shape[:-1], 1), device="cuda")


def weights(format, *shape):
    q = quantize(gaussian(*shape), format, global_scale=2.0**-7 if format == "nvfp4" else None)
    sizes = (0.5 + torch.rand(shape[:-1], device="cuda")) / shape[-1] ** 0.5
    return FP4Tensor(q.codes, q.scales, format, sizes * (1 if q.global_scale is None else q.global_scale))


def make_lossy(w, row):
    """Gives a row a huge first block. Tokens that are zero there see only what FP8 would lose."""
    w.scales.view(torch.uint8)[..., row, 0] = 170


def check(x, gate, up, arrangement="contiguous", **data):
    bias, shape = random_floats(gate.shape[:-1], FP32, "cuda") / 64, (*x.shape[:-1], gate.shape[-2])
    assert explain(x, gate, **FP8).in_fp8
    with guarded_output(shape, x.dtype, "cuda", arrangement) as out:
        assert_fp8_contract(linear(x, gate, bias, out=out, **FP8), True, "linear", x, gate, bias, **data)
    with guarded_output(shape, x.dtype, "cuda", arrangement) as out:
        swiglu(x, gate, up, up_bias=bias, out=out, **FP8)
        assert_fp8_contract(out, True, "swiglu", x, gate, up, None, bias, **data)


@each_tile
@each_schedule
@each("arrangement dtype", [("contiguous", BF16), ("contiguous", FP16), ("transposed", BF16)])
def test_every_schedule(force, tile, format, schedule, arrangement, dtype):
    force.gemm(tile, **schedule)
    x = gaussian(2, 2 * tile.block_m - 5, 6656).to(dtype)
    check(x, weights(format, 2, 166, 6656), weights(format, 2, 166, 6656), arrangement)


@each_tile
def test_every_wgmma_n(force, tile, format):
    force.gemm(tile)
    gate, up = weights(format, 130, 2560), weights(format, 130, 2560)
    for tokens in 1, *tile.wgmma_ns:
        check(gaussian(tokens, 2560).to(BF16), gate, up)


@each_tile
@each("k", [32, 416])
def test_each_of_a_ctas_tiles_gets_its_own_scales(force, tile, k):
    force.gemm(tile, multicast=True)
    x, w = gaussian(1100, k).to(BF16), weights("nvfp4", 4610, k)
    assert_fp8_contract(linear(x, w, **FP8), True, "linear", x, w)


@each_tile
@each_schedule
def test_lossy_rows_are_recomputed(force, tile, schedule):
    force.gemm(tile, **schedule)
    x, gate, up = gaussian(300, 1024).to(BF16), weights("mxfp4", 200, 1024), weights("mxfp4", 200, 1024)
    make_lossy(gate, 3)
    make_lossy(up, 130)
    x[:, :32] = 0
    check(x, gate, up, may_recompute=True)
    x[7, 40] = torch.inf
    assert linear(x, gate, **FP8)[7].isnan().all()


@each_tile
def test_the_worst_data_for_the_truncating_accumulators(force, tile):
    """A large product follows each promotion. The other products have another size in each token."""
    force.gemm(tile)
    sizes = 2.0 ** torch.arange(-8, 0, device="cuda")[:, None] * torch.tensor([1, 1.5, 1.875], device="cuda")
    x = sizes.reshape(-1, 1).repeat(1, 16384).to(BF16)
    x[:, :: gemm_config.FP8_PROMOTE_K] = 448
    w = constant_fp4("nvfp4", (64, 16384), "cuda", code=1.0, scale=1.25)
    exact = x.double().sum(1, keepdim=True).expand(-1, 64) * 1.25
    assert_within(linear(x, w, **FP8), exact, fp8_oracle.WORST_SUM_ERROR * exact)


@pytest.mark.parametrize("tile", grouped_config.FP8_TILES, ids=str)
@each("out_dtype", [BF16, FP32])
def test_every_wgmma_n_of_groups(force, tile, format, out_dtype):
    force.grouped_tile(tile)
    force.multiprocessors(3)
    sizes = [*(size for wgmma_n in tile.wgmma_ns for size in (wgmma_n, 0, wgmma_n - 31)), tile.block_m + 1]
    x, w = gaussian(sum(sizes) + 3, 2560).to(BF16), weights(format, len(sizes), 130, 2560)
    if format == "mxfp4":
        make_lossy(w, 129)
        x[:, :32] = 0
    arguments = x, w, offsets_of(sizes, "cuda"), random_floats(w.shape[:-1], BF16, "cuda") / 64
    result = grouped_linear(*arguments, **FP8, out_dtype=out_dtype)
    assert_fp8_contract(result, True, "grouped_linear", *arguments, may_recompute=format == "mxfp4")


@pytest.mark.parametrize("tile", grouped_config.FP8_TILES, ids=str)
@each("k", [96, 384, 640, 896])
def test_a_nan_token_never_reaches_later_tiles_through_shared_memory(force, tile, k):
    """K ends within a k-tile, whose other columns meet weights of zero."""
    force.grouped_tile(tile)
    force.multiprocessors(1)
    x, w = gaussian(384, k).to(BF16), weights("nvfp4", 3, 2048, 1024)
    offsets = offsets_of([128] * 3, "cuda")
    grouped_linear(torch.full((384, 1024), torch.nan, dtype=BF16, device="cuda"), w, offsets, **FP8)
    x[:128], w = torch.nan, weights("nvfp4", 3, 384, k)
    assert_fp8_contract(grouped_linear(x, w, offsets, **FP8), True, "grouped_linear", x, w, offsets)


def experts(format, count, k, inner, n):
    return (
        weights(format, count, inner, k),
        weights(format, count, inner, k),
        weights(format, count, n, inner),
    )


@each_layer_route
def test_every_wgmma_n_of_a_layer(force, format, first, second):
    force.moe("copied", first, second)
    force.multiprocessors(3)
    loads = torch.tensor([size for wgmma_n in range(32, 289, 32) for size in (wgmma_n, 0, wgmma_n - 31)])
    ids = torch.arange(len(loads)).repeat_interleave(loads)
    ids = ids[torch.randperm(len(ids)), None].to("cuda")
    stacks = experts(format, len(loads), 2560 if first.promote_k else 512, 512, 259)
    arguments = (
        gaussian(len(ids), stacks[0].shape[-1]).to(BF16),
        *stacks,
        ids,
        random_global_scale(ids.shape, "cuda"),
    )
    options = random_biases(*stacks) | {"gating": "gpt-oss"}
    assert_fp8_moe_contract(moe(*arguments, **options, **FP8), True, *arguments, **options)


@each_layer_route
def test_lossy_rows_of_a_layer_are_recomputed(force, first, second):
    force.moe("copied", first, second)
    x, (gate, up, down) = gaussian(300, 512).to(BF16), experts("mxfp4", 4, 512, 512, 64)
    x[:, :32] = up.codes[:, :32] = 0
    make_lossy(gate, slice(32, 512, 2))
    make_lossy(down, slice(0, 64, 3))
    arguments = x, gate, up, down, *random_routing((300,), "cuda", 4)
    found = moe(*arguments, **FP8).double()
    exact, _ = fp8_oracle.moe(fp8_oracle.UNROUNDED, fp8_oracle.UNROUNDED, *arguments)
    # A lost row would be zeros, whereas rounding changes a column by some percent.
    assert ((found - exact).norm(dim=0) <= 0.1 * exact.norm(dim=0)).all()
