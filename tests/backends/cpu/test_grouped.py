"""The edges of the CPU's M tiles, passes and panels in grouped GEMMs, and its permute and unpermute."""

import ctypes
import dataclasses
import math
import mmap

import oracle
import pytest
import tiers
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_equal,
    assert_grouped_contract,
    assert_moe_contract,
    assert_same_bytes,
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
    random_tokens,
)

from fp4kit import FP4Tensor, explain, grouped_linear, linear, moe, reference
from fp4kit.backends.cpu import linear as cpu_linear
from fp4kit.backends.cpu import moe_permute, panels, variants
from fp4kit.core.problems import Permute, Unpermute
from fp4kit.dispatch import selftest

pytestmark = [pytest.mark.cpu_kernels_only, pytest.mark.usefixtures("poisoned_allocations")]

PANEL_MIN_M = 30
EVERY_KERNEL = 2, 0, 35, 29, 1, PANEL_MIN_M, 7


@pytest.fixture(autouse=True)
def _small_panels(cpu_setup, monkeypatch):
    """Makes panels small, so that every axis has several of them. bf16_gemm has tests of its own."""
    variant = dataclasses.replace(variants.chosen(), panel_min_m=PANEL_MIN_M, bf16_unit=None)
    monkeypatch.setattr(variants, "chosen", lambda: variant)
    for name, size in ("MAX_M", 16), ("MAX_N", 32), ("MAX_K", 256):
        monkeypatch.setattr(panels, name, size)


def operands(sizes, kind=BF16, n=53, k=288, spare=0):
    w = random_fp4(
        "nvfp4", (len(sizes), n, k), "cpu", global_scale=random_global_scale((len(sizes), n), "cpu")
    )
    return random_tokens(kind, (sum(sizes) + spare, k), "cpu"), w, offsets_of(sizes, "cpu")


def check(x, w, offsets):
    bias = random_floats(w.shape[:-1], FP16, "cpu")
    with guarded_output((len(x), w.shape[1]), FP32, "cpu", "padded_rows") as out:
        grouped_linear(x, w, offsets, bias, out_dtype=FP32, out=out)
    assert_grouped_contract(out, x, w, offsets, bias)


def test_every_step_of_a_layer_is_compiled(device):
    x, (gate, up, down) = random_floats((1, 128), BF16, device), random_experts("nvfp4", device)
    explanation = explain(x, gate, up=up, down=down, topk_ids=random_routing((1,), device)[0])
    assert (explanation.backend, explanation.kernel) == ("cpu", "grouped")
    assert [f"in {variants.chosen().name} code" in launch for launch in explanation.launches] == [True] * 4


def test_every_group_size(device):
    check(*operands(range(36), n=7, k=96, spare=3))


@each("kind", [FP32, "nvfp4"])
def test_each_group_gets_the_bits_of_a_dense_gemm(device, kind):
    x, w, offsets = operands(EVERY_KERNEL, kind)
    if kind == "nvfp4":
        x.global_scale = random_global_scale((len(x),), device)
    check(x, w, offsets)
    result = grouped_linear(x, w, offsets, out_dtype=FP32)
    for group, rows in reference.groups(offsets, len(x)):
        if rows.stop - rows.start < PANEL_MIN_M:  # BLAS may sum in another order at another pitch.
            assert_same_bytes(result[rows], linear(x[rows], w[group], out_dtype=FP32))


@each("pack_m", [1, 7, 25])
def test_groups_that_take_several_passes(device, monkeypatch, pack_m):
    monkeypatch.setattr(cpu_linear, "PACK_BYTES", pack_m * 4 * panels.pitch(128))
    check(*operands(EVERY_KERNEL, k=96))


def test_more_m_tiles_than_a_pass_holds(device):
    check(*operands([1] * 127 + [29] + [1] * 130, n=5, k=32))


def test_only_large_groups_take_panels_and_only_while_they_are_exact(device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "addmm_", None)
    check(*operands((29, 29, 29)))
    with pytest.raises(TypeError, match="not callable"):
        check(*operands((29, 30, 28)))
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    check(*operands((29, 30, 28)))


def test_gating_in_every_kernel(device, format):
    ids = torch.arange(len(EVERY_KERNEL)).repeat_interleave(torch.tensor(EVERY_KERNEL))[:, None]
    x, stacks = random_floats((len(ids), 288), FP32, device), random_experts(format, device, 7, 288, 96, 35)
    arguments = x, *stacks, ids[torch.randperm(len(ids))], torch.rand(ids.shape)
    options = {"gating": "gpt-oss", **random_biases(*stacks)}
    assert_moe_contract(moe(*arguments, **options), *arguments, **options)


def test_a_token_whose_unscaled_sums_would_leave_float32(device):
    x, w = torch.ones(5, 160), constant_fp4("mxfp4", (3, 5, 160), device, 6, 2.0**-20)
    x[2] = 1.5 * 2.0**127
    result = grouped_linear(x, w, offsets_of((1, 3, 1), device))
    assert_equal(result.double(), x.double() @ oracle.decode(w)[0].T)


def test_every_thread_count_gives_the_same_bits(device, threads):
    x, stacks = random_floats((24, 2048), BF16, device), random_experts("nvfp4", device, 9, 2048, 64, 1500)
    routing, results = random_routing((24,), device, 9), []
    for count in 1, 3:
        threads(count)
        results.append(moe(x, *stacks, *routing, out_dtype=FP32))
    assert_same_bytes(*results)


def test_weights_of_empty_groups_are_not_read(device, cpu_setup):
    if cpu_setup in tiers.BRIDGED:
        pytest.skip("the whole span would travel to the other process")
    x, w, offsets = operands((0, 2, 0, 9, 0, 31, 0), n=16, k=64)
    pages = torch.frombuffer(mmap.mmap(-1, 7 * mmap.PAGESIZE), dtype=torch.uint8).view(7, -1)
    codes, scales = pages[:, :512].view(7, 16, 32), pages[:, -64:].view(7, 16, 4)
    fenced = FP4Tensor(
        codes.copy_(w.codes), scales.copy_(w.scales.view(torch.uint8)), "nvfp4", w.global_scale
    )
    for page in pages[::2]:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr()), ctypes.c_size_t(len(page)), 0) == 0
        )
    assert_grouped_contract(grouped_linear(x, fenced, offsets), x, w, offsets)


def test_permute_is_stable_and_puts_empty_slots_last(device):
    x, ids = torch.arange(3.0)[:, None].repeat(1, 32), torch.tensor([[2, -1], [0, 2], [-7, 0]])
    problem = Permute(x, ids, 4)
    tokens, offsets, positions = moe_permute.plan_permute(problem).run(problem)
    assert (offsets.tolist(), positions.tolist()) == ([2, 2, 4, 4], [2, 4, 0, 3, 5, 1])
    assert_equal(tokens, x[[1, 2, 0, 1, 0, 2]])


@each("in_order", [False, True])
def test_unpermute_gives_the_references_bits_for_every_row_length(device, in_order):
    ids, weights = torch.tensor([[0, -1, 1], [1, 2, 0], [1, 1, 0]]), torch.randn(3, 3).to(FP16)
    weights[0, 1], positions = math.nan, None if in_order else torch.randperm(9).int()
    for n in *range(1, 18), 31, 33, 127, 128, 129, 300:
        with guarded_output((3, n), FP32, device, "padded_rows") as out:
            problem = Unpermute(torch.randn(9, n), ids, weights, positions, 2, FP32, out)
            moe_permute.plan_unpermute(problem).run(problem)
        assert_equal(out, reference.unpermute(problem._replace(out=None)))


@each("m", [1, 19])
@each("kind", [BF16, "nvfp4"])
def test_a_cpu_that_we_have_not_run_tests_itself(device, monkeypatch, kind, m):
    monkeypatch.setattr(variants, "is_proven", lambda: False)
    monkeypatch.setattr(selftest, "_passes", set())
    arguments = (
        random_tokens(kind, (m, 128), device),
        *random_experts("mxfp4", device),
        *random_routing((m,), device),
    )
    assert_moe_contract(moe(*arguments, gating="gpt-oss"), *arguments, gating="gpt-oss")
    assert {subject.kernels for subject, _ in selftest._passes} == {
        "cpu moe_permute",
        "cpu grouped",
        "cpu moe_unpermute",
    }
