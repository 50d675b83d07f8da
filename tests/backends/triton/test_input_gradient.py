"""The kernel for the input gradient of a grouped GEMM, on sizes that reach past the edges of its tiles."""

import oracle
import pytest
import simulator
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    arrange,
    each,
    offsets_of,
    poison_experts,
    random_floats,
    random_fp4,
    random_global_scale,
)

from fp4kit.core.problems import InputGradient
from fp4kit.dispatch import plan_cache

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

SIZES = 3, 0, 131, 1
# float16 holds these weights as normal numbers, whatever `random_global_scale` gives.
FLOAT16_SCALES = {"nvfp4": range(0x30, 0x50), "mxfp4": range(124, 132)}


def run(gradient, w, offsets, result_dtype=FP32):
    problem = InputGradient(gradient, w, offsets, result_dtype)
    plan = plan_cache.input_gradient.plan(problem)
    assert plan.explanation.backend == "triton"
    return plan.run(problem)


def check(gradient, w, result_dtype=FP32, rounded=False):
    """Unless the weights are `rounded` to the gradient's dtype, the bound is that of the forward pass."""
    result = run(gradient, w, offsets_of(SIZES, w.device), result_dtype)
    assert result.dtype == result_dtype
    *groups, unused = gradient.double().split([*SIZES, len(gradient) - sum(SIZES)])
    share = 2.0**-18 if gradient.dtype == FP32 else 2.0**-13 + rounded * torch.finfo(gradient.dtype).eps / 2
    *found, padding = result.double().split([*SIZES, len(unused)])
    for got, rows, matrix in zip(found, groups, oracle.decode(w), strict=True):
        exact = rows @ matrix
        bound = torch.finfo(result_dtype).eps * exact.abs() + share * (rows.abs() @ matrix.abs())
        assert ((got - exact).abs() <= bound).all()
    assert (padding == 0).all()


def operands(device, format, dtype, n, k, scale_shape, **options):
    if dtype == FP16:
        options["scale_bytes"] = FLOAT16_SCALES[format]
    w = random_fp4(format, (len(SIZES), n, k), device, **options)
    w.global_scale = None if scale_shape is None else random_global_scale(scale_shape, device)
    if w.scale_layout == "plain":
        poison_experts(w, [1])
    gradient = random_floats((sum(SIZES) + 2, n), dtype, device)
    gradient[-2:] = torch.nan  # These rows belong to no group.
    return gradient, w


@pytest.mark.slow(quick=2, ci=6)
@each("architecture", ["sm_90", "sm_80"])
@each("dtype", FLOAT_DTYPES)
@each("scale_shape", [(4, 1), (4, 72)])
def test_tiles(device, as_chip, architecture, format, dtype, scale_shape):
    as_chip(architecture)
    rounded = scale_shape[-1] > 1 or (format, dtype) == ("mxfp4", FP16)
    check(*operands(device, format, dtype, 72, 288, scale_shape), rounded=rounded)


@pytest.mark.slow(quick=1)
@each("scale_layout code_layout", [("cublas", "plain"), ("aiter", "aiter")])
def test_swizzled_weights(device, as_chip, format, scale_layout, code_layout):
    as_chip("sm_90")
    layouts = {"scale_layout": scale_layout, "code_layout": code_layout}
    check(*operands(device, format, BF16, 160, 192, None, **layouts), BF16)


@pytest.mark.slow(quick=1)
@each(
    "n k arrangement",
    [(21, 64, "contiguous"), (8, 48, "contiguous"), (8, 64, "odd_row_stride"), (8, 64, "transposed")],
)
def test_unaligned_operands(device, as_chip, n, k, arrangement):
    as_chip("sm_90")
    gradient, w = operands(device, "nvfp4", BF16, n, k, ())
    check(arrange(gradient, arrangement), w)


@each("ends", [(9, 4, 20), (-1, 4, 20), (4, 9, 21)])
def test_bad_offsets_make_every_output_nan(device, as_chip, ends):
    as_chip("sm_90")
    gradient, w = random_floats((20, 16), BF16, device), random_fp4("nvfp4", (3, 16, 64), device)
    assert run(gradient, w, torch.tensor(ends, dtype=torch.int32, device=device)).isnan().all()


@pytest.mark.slow(quick=1, ci=4)
@each("dtype", FLOAT_DTYPES)
@each("scale_shape", [None, (), (4, 1), (4, 8)])
def test_the_kernel_passes_its_self_test(monkeypatch, format, dtype, scale_shape):
    simulator.simulate(monkeypatch, "sm_80", self_test=True)
    run(*operands("cpu", format, dtype, 8, 64, scale_shape), offsets_of(SIZES, "cpu"), dtype)
