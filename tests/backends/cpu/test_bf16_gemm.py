"""bf16_gemm on each BF16 unit. A unit that this CPU lacks is emulated, by tests/support/emulated_x86/."""

import dataclasses
import math
import platform
from pathlib import Path

import bridge
import oracle
import pytest
import torch
from allocations import cpu_allocations
from operands import (
    ARRANGEMENTS,
    BF16,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    arrange,
    arrange_fp4,
    assert_equal,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    constant_fp4,
    each,
    guarded_output,
    offsets_of,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_global_scale,
    random_routing,
)

from fp4kit import FP4Tensor, explain, grouped_linear, linear, moe, quantize, swiglu, use_backend
from fp4kit.backends.cpu import bf16_gemm, variants
from fp4kit.dispatch import plan_cache

pytestmark = [
    pytest.mark.usefixtures("poisoned_allocations"),
    pytest.mark.skipif("config.getoption('--simulate')", reason="the CPU stands in for a GPU"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the units are x86's"),
]

MIN_M = 5
EMULATION = "-DAVX512", "-Wno-psabi", f"-I{Path(bridge.__file__).with_name('emulated_x86')}"


def choose(monkeypatch, variant, unit):
    monkeypatch.setattr(variants, "chosen", lambda: dataclasses.replace(variant, bf16_unit=unit))
    for plans in plan_cache.ALL:
        monkeypatch.setattr(plans, "_plans", {})


@pytest.fixture(autouse=True, params=[variants.AMX, variants.AVX512_BF16], ids=lambda own: own.name)
def unit(request, monkeypatch):
    """Puts the unit in place, with tiles so small that every axis has several of them."""
    unit, variant = dataclasses.replace(request.param.bf16_unit, min_m=MIN_M), variants.available()[0]
    if request.param not in variants.available():
        defines = (flag for flag in unit.flags if flag.startswith("-D"))
        unit = dataclasses.replace(unit, flags=(*defines, *EMULATION))
    choose(monkeypatch, variant, unit)
    monkeypatch.setattr(bf16_gemm, "BLOCK_M", 48)
    monkeypatch.setattr(bf16_gemm, "BLOCK_N", 64)
    assert kernel_of(torch.ones(MIN_M, 32, dtype=BF16)) == "bf16_gemm"
    return unit


def kernel_of(x):
    return explain(x, constant_fp4("nvfp4", (1, x.shape[-1]), "cpu", 1, 1)).kernel


def tokens(*shape):
    return random_floats(shape, BF16, "cpu")


def check(x, w, bias=None, arrangement="padded_rows"):
    with guarded_output((*x.shape[:-1], w.shape[-2]), FP32, "cpu", arrangement) as out:
        linear(x, w, bias, out_dtype=FP32, out=out)
    assert_linear_contract(out, x, w, bias)


def test_other_problems_keep_the_float32_kernels():
    others = (
        tokens(MIN_M - 1, 32),
        tokens(MIN_M, 32).to(FP16),
        tokens(MIN_M, 32).float(),
        quantize(tokens(MIN_M, 32)),
        tokens(MIN_M, bf16_gemm.MAX_K + 32),
    )
    assert {kernel_of(x) for x in others} <= {"gemv", "gemm"}


@pytest.mark.filterwarnings("error")
def test_a_unit_that_the_compiler_does_not_know_is_passed_over(monkeypatch, unit):
    unknown = variants.Bf16Unit("unknown", MIN_M, ("-mno-such-unit",))
    x, w = tokens(7, 64), random_fp4("nvfp4", (8, 64), "cpu")
    assert f"in {unit.name} code" in explain(x, w).launches[0]
    choose(monkeypatch, variants.chosen(), unknown)
    assert explain(x, w).kernel == "gemm"
    check(x, w)


def test_every_end_of_a_row(format):
    block = oracle.BLOCK[format]
    for k in *range(block, 160, block), 512 - block, 512 + block, 1024, 1024 + block, 2048 + 3 * block:
        check(tokens(19, k), random_fp4(format, (7, k), "cpu"))


def test_every_m_of_a_tile():
    w = random_fp4("nvfp4", (5, 48), "cpu")
    for m in *range(MIN_M, 51), 96, 97, 150:
        check(tokens(m, 48), w)


def test_every_n_of_a_tile():
    x = tokens(17, 32)
    for n in *range(1, 67), 128, 161:
        w = random_fp4("nvfp4", (n, 32), "cpu", global_scale=random_global_scale((n,), "cpu"))
        check(x, w, random_floats((n,), FP16, "cpu"))


@each("scale_layout code_layout", [("plain", "plain"), *SHUFFLED_LAYOUTS])
def test_gated_batches_of_long_rows(format, scale_layout, code_layout):
    x, shape = tokens(2, 21, 1312), (2, 80, 1312)
    gate = random_fp4(format, shape, "cpu", scale_layout=scale_layout, code_layout=code_layout)
    up = random_fp4(format, shape, "cpu", global_scale=random_global_scale((2, 80), "cpu"))
    biases = tokens(2, 80), random_floats((80,), FP32, "cpu")
    result = swiglu(x, gate, up, gate_bias=biases[0], up_bias=biases[1], out_dtype=FP32)
    assert_swiglu_contract(result, x, gate, up, *biases)


@each("arrangement", ARRANGEMENTS)
def test_strided_long_rows(format, arrangement):
    k = 1024 + oracle.BLOCK[format]
    w = arrange_fp4(random_fp4(format, (37, k), "cpu"), arrangement, arrangement)
    check(arrange(tokens(18, k), arrangement), w, arrangement=arrangement)


@each("batch m pack_m", [(1, 70, 16), (3, 21, 48), (130, MIN_M, 4096)])
def test_tokens_that_take_several_passes(monkeypatch, batch, m, pack_m):
    monkeypatch.setattr(bf16_gemm, "PACK_BYTES", pack_m * 2 * 64)
    check(tokens(batch, m, 48), random_fp4("nvfp4", (batch, 9, 48), "cpu"))


def test_each_group_gets_the_bits_of_a_dense_gemm(format):
    sizes = 2, 0, 35, MIN_M, 1, 100, MIN_M - 1, 16
    x, w = tokens(sum(sizes) + 6, 96), random_fp4(format, (len(sizes), 70, 96), "cpu")
    offsets, bias = offsets_of(sizes, "cpu"), tokens(len(sizes), 70)
    with guarded_output((len(x), 70), FP32, "cpu", "padded_rows") as out:
        grouped_linear(x, w, offsets, bias, out_dtype=FP32, out=out)
    assert_grouped_contract(out, x, w, offsets, bias)
    for group, end in enumerate(offsets.tolist()):
        rows = slice(end - sizes[group], end)
        assert_same_bytes(out[rows], linear(x[rows], w[group], bias[group], out_dtype=FP32))
    with pytest.raises(ValueError, match="offsets"):
        grouped_linear(x, w, offsets.flip(0))


def test_a_layer_of_experts(format):
    stacks = random_experts(format, "cpu")
    arguments = tokens(19, 128), *stacks, *random_routing((19,), "cpu")
    options = {"gating": "gpt-oss", **random_biases(*stacks)}
    assert_moe_contract(moe(*arguments, **options), *arguments, **options)


@each("exponent", [-133, -126, -100, -79, -78, -40, 0, 100])
def test_single_products_are_exact_for_every_code_and_scale(format, exponent):
    # Each token has one element, with its last bit set, and row r of the weights has the scale byte r.
    codes = oracle.pack(torch.arange(16, dtype=torch.uint8).repeat(256, 2))
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32 // oracle.BLOCK[format])
    x, w = (torch.eye(32) * (1 + 2.0**-7) * 2.0**exponent).to(BF16), FP4Tensor(codes, scales, format)
    assert_equal(linear(x, w, out_dtype=FP32), x.float() @ oracle.decode(w).float().T)


def test_the_smallest_difference_of_products_survives():
    for token_exponent in range(-82, -74):
        for scale_exponent in range(-44, -36):
            x, w = torch.zeros(MIN_M, 32), constant_fp4("mxfp4", (1, 32), "cpu", 0.5, 2.0**scale_exponent)
            x[:, :2] = torch.tensor([1 + 2.0**-7, -1]) * 2.0**token_exponent
            exact = 2.0 ** (token_exponent + scale_exponent - 8)
            assert_equal(linear(x.to(BF16), w, out_dtype=FP32), torch.full((MIN_M, 1), exact))


@each("value", [2.0**-130, 2.0**-90, math.inf, -math.inf, math.nan])
def test_an_unusual_token_gets_the_float32_result_and_changes_no_other(monkeypatch, format, value):
    k = 1024 + oracle.BLOCK[format]
    x, w, unusual = tokens(53, k), random_fp4(format, (37, k), "cpu"), [0, 17, 18, 52]
    expected = linear(x, w, out_dtype=FP32)
    x[unusual, [0, 600, 31, k - 1]] = value
    result = linear(x, w, out_dtype=FP32)
    if math.isfinite(value):
        assert_linear_contract(result, x, w)
        expected[unusual] = result[unusual]
    else:
        with use_backend("reference"):
            expected[unusual] = linear(x[unusual], w, out_dtype=FP32)
    assert_equal(result, expected)


@each("byte", [0, 1, 86, 255])
def test_an_unusual_scale_changes_no_other_row(byte):
    x, w = tokens(20, 576), random_fp4("mxfp4", (70, 576), "cpu")
    expected = linear(x, w, out_dtype=FP32)
    w.scales.view(torch.uint8)[[3, 69]] = byte
    result = linear(x * 2.0**20, w, out_dtype=FP32)
    assert_linear_contract(result, x * 2.0**20, w)
    assert_equal(result[:, 4:69], expected[:, 4:69] * 2.0**20)


def test_zeros_are_not_computed_again():
    # gemm sums in another order, so the bits tell which kernel has run.
    x, w = tokens(20, 512), random_fp4("mxfp4", (40, 512), "cpu")
    x[:, :32] = 1
    w.codes.view(torch.uint8)[:, :16] = 0x80
    expected = linear(x, w, out_dtype=FP32)
    x[:, :16], x[:, 16:32] = 0.0, -0.0
    w.scales.view(torch.uint8)[:, 0] = 0
    assert_same_bytes(linear(x, w, out_dtype=FP32), expected)


def test_the_longest_sum_does_not_drift():
    # Each token's later products are lost to rounding if they are added to the first in runs of some length.
    x = (2.0 ** -torch.arange(22.0, 38))[:, None].repeat(1, bf16_gemm.MAX_K) * (1 - 2.0**-8)
    x[:, 0] = 1
    check(x.to(BF16), constant_fp4("mxfp4", (1, bf16_gemm.MAX_K), "cpu", 1, 1))


def test_every_thread_count_gives_the_same_bits(threads):
    x, w, results = tokens(50, 544), random_fp4("nvfp4", (200, 544), "cpu"), []
    for count in 1, 5:
        threads(count)
        results.append(swiglu(x, w, w, out_dtype=FP32))
    assert_same_bytes(*results)


def test_groups_that_the_tokens_cannot_fill_take_no_scratch():
    def allocated(groups):
        x, w = tokens(4 * MIN_M, 64), random_fp4("nvfp4", (groups, 8, 64), "cpu")
        offsets = offsets_of([MIN_M] * 4 + [0] * (groups - 4), "cpu")
        assert_grouped_contract(grouped_linear(x, w, offsets), x, w, offsets)
        return sum(cpu_allocations(lambda: grouped_linear(x, w, offsets)))

    assert 0 < allocated(100) <= allocated(4)


@pytest.mark.slow(ci=1)
def test_no_access_leaves_a_tensor(monkeypatch, format, unit):
    bridge.install(monkeypatch, variants.available()[0], "address,undefined")
    choose(monkeypatch, variants.chosen(), unit)
    for n, k in (67, 512), (67, 512 + oracle.BLOCK[format]), (3, 512):
        x, w = tokens(53, k), random_fp4(format, (n, k), "cpu")
        x[-1, -1] = 2.0**-130
        assert_swiglu_contract(swiglu(x, w, w, out_dtype=FP32), x, w, w)
