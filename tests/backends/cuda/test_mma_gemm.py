"""mma_gemm, the GEMM of the NVIDIA chips that lack wgmma. An H100 rehearses it."""

import oracle
import pytest
import torch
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
)

from fp4kit import FP4Tensor, explain, linear, swiglu
from fp4kit.backends.cuda.heuristics import costs
from fp4kit.backends.cuda.heuristics.mma_gemm_config import MMA_TILES, configure_mma_gemm, usable_tiles
from fp4kit.dispatch import plan_cache

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_allocations")]

SHORTER_RINGS = [("sm_89", tile) for tile, stages in usable_tiles(99 << 10, True) if stages < tile.max_stages]


@pytest.fixture(autouse=True)
def _ampere(as_chip):
    as_chip("sm_80")


@pytest.fixture
def force(monkeypatch):
    def install(tile=MMA_TILES[1], split_k=1):
        def choose(shape, gpu):
            assert shape.suits_mma_gemm
            return configure_mma_gemm(shape, tile, tile.stages(gpu.shared_bytes), split_k)

        monkeypatch.setattr(costs, "choose", choose)
        monkeypatch.setattr(plan_cache.linear, "_plans", {})

    return install


def weights(format, shape, **options):
    """A row of NaN lies among the others, which share words of scales with it and must not get its NaN."""
    w = random_fp4(format, shape, "cuda", global_scale=random_global_scale(shape[:-1], "cuda"), **options)
    if w.scale_layout == "plain":
        w.scales.view(torch.uint8)[..., 1, :] = 0x7F if format == "nvfp4" else 0xFF
    return w


def check(x, w, up=None, out_dtype=None, arrangement="contiguous"):
    bias = random_floats(w.shape[:-1], BF16, "cuda")
    assert explain(x, w, up=up, out_dtype=out_dtype).kernel == "mma_gemm"
    with guarded_output((*x.shape[:-1], w.shape[-2]), out_dtype or x.dtype, "cuda", arrangement) as out:
        if up is None:
            assert_linear_contract(linear(x, w, bias, out_dtype=out_dtype, out=out), x, w, bias)
        else:
            result = swiglu(x, w, up, up_bias=bias, out_dtype=out_dtype, out=out)
            assert_swiglu_contract(result, x, w, up, None, bias)


@each("architecture tile", [*(("sm_80", tile) for tile in MMA_TILES), *SHORTER_RINGS])
@each("gated", [False, True])
def test_tiles(as_chip, force, format, architecture, tile, gated):
    """K ends inside a k-tile, before or after several turns of the ring. If it can, it ends inside a step."""
    as_chip(architecture)
    simple = (128, 1), (384, 2), (1408, 1), (2176, 3)
    for k, split_k in (*simple, (32, 1), (352, 2), (2208, 3)) if tile.suits(False) else simple:
        force(tile, split_k)
        x = arrange(random_floats((2, tile.block_m + 3, k), BF16, "cuda"), "padded_rows")
        w, up = (weights(format, (2, tile.block_n + 12, k)) for _ in range(2))
        check(x, w, up if gated else None)


@each("architecture", ["sm_80", "sm_86", "sm_89", "sm_100"])
@each("dtype", [BF16, FP16])
@each("layout k", [("plain", 1280), ("plain", 1216), ("cublas", 1216)])
def test_chips_dtypes_and_layouts_of_scales(as_chip, force, format, architecture, dtype, layout, k):
    as_chip(architecture)
    force()
    check(random_floats((70, k), dtype, "cuda"), weights(format, (300, k), scale_layout=layout))


@each("dtype", [BF16, FP16])
@each("k", [16, 272, 4304])
def test_an_odd_number_of_blocks(force, dtype, k):
    force(split_k=2)
    x, gate, up = random_floats((40, k), dtype, "cuda"), *(weights("nvfp4", (140, k)) for _ in range(2))
    check(x, gate)
    check(x, gate, up)


def test_gate_and_up_whose_scales_start_at_different_bytes_of_a_word(force, format):
    force()
    x, gate, up = random_floats((40, 608), BF16, "cuda"), *(weights(format, (36, 608)) for _ in range(2))
    padded = torch.nn.functional.pad(up.scales.view(torch.uint8), (3, 0), value=0xFF)
    check(x, gate, FP4Tensor(up.codes, padded[:, 3:], format))


@each("out_dtype", [BF16, FP16, FP32])
@each("n arrangement", [(36, "contiguous"), (37, "contiguous"), (36, "misaligned"), (36, "transposed")])
@each("split_k", [1, 2])
def test_outputs(force, out_dtype, n, arrangement, split_k):
    force(split_k=split_k)
    x, gate, up = random_floats((33, 256), BF16, "cuda"), *(weights("nvfp4", (n, 256)) for _ in range(2))
    check(x, gate, None, out_dtype, arrangement)
    check(x, gate, up, out_dtype, arrangement)


def test_several_bands_of_tokens_and_a_matrix_for_the_whole_batch(force):
    force()
    one = weights("nvfp4", (1, 300, 128))
    w = FP4Tensor(one.codes.expand(2, -1, -1), one.scales.expand(2, -1, -1), "nvfp4")
    check(random_floats((2, 2150, 128), BF16, "cuda"), w)


@each("arrangement", ["misaligned", "odd_row_stride", "transposed"])
def test_strided_tokens_and_padded_weights(arrangement):
    x = arrange(random_floats((50, 256), BF16, "cuda"), arrangement)
    check(x, arrange_fp4(weights("nvfp4", (64, 256)), "padded_rows", "padded_rows"))


@each("architecture", ["sm_80", "sm_89", "sm_100"])
@each("dtype", [BF16, FP16])
def test_every_scale_byte_with_every_code(as_chip, force, format, architecture, dtype):
    """Each token picks one weight, so that no large one hides a small one's error."""
    as_chip(architecture)
    force()
    codes = oracle.pack(torch.arange(128, dtype=torch.uint8) % 16).expand(256, 64).contiguous()
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 128 // oracle.BLOCK[format])
    if format == "mxfp4":
        scales[253:255] = 252  # The larger codes would overflow float32.
    w, x = FP4Tensor(codes, scales, format).to("cuda"), torch.eye(128, dtype=dtype, device="cuda")
    assert_equal(linear(x, w, out_dtype=FP32), (x.double() @ oracle.decode(w).T).float())


@each("dtype", [BF16, FP16])
@each("split_k", [1, 3])
@each("binades", [10, 60])
def test_mxfp4_scales_across_and_beyond_a_window(force, dtype, split_k, binades):
    force(split_k=split_k)
    w = random_fp4("mxfp4", (300, 768), "cuda", scale_bytes=range(120 - binades, 121 + binades))
    w.scales.view(torch.uint8)[:, :2] = 120
    w.scales.view(torch.uint8)[20:280] = 125  # Only some warps of a tile meet the extreme scales.
    x = torch.eye(768, dtype=dtype, device="cuda")[70::10]
    assert_equal(linear(x, w, out_dtype=FP32), (x.double() @ oracle.decode(w).T).float())


@each("k out_dtype", [(6144, FP32), (28672, BF16)])
def test_a_long_sum_of_one_sign(k, out_dtype):
    x = (1 + torch.rand(64, k)).to("cuda", BF16)
    check(x, constant_fp4("nvfp4", (512, k), "cuda", 1.5, 1.875), out_dtype=out_dtype)


@each("m", [17, 48, 100, 256, 500])
def test_the_cost_models_choice_is_right_and_repeatable(format, m):
    x, w = random_floats((m, 2048), BF16, "cuda"), weights(format, (3000, 2048))
    result = linear(x, w)
    assert_linear_contract(result, x, w)
    assert_equal(linear(x, w), result)
