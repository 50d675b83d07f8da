"""The edges of the CPU kernels' own tiles, steps and routes. The op tests cover the rest."""

import dataclasses
import math

import oracle
import pytest
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    TOKEN_KINDS,
    arrange,
    arrange_fp4,
    assert_equal,
    assert_linear_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    constant_fp4,
    each,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
)

from fp4kit import FP4Tensor, dequantize, explain, linear, quantize, reference, swiglu
from fp4kit.backends.common import abi
from fp4kit.backends.cpu import linear as cpu_linear
from fp4kit.backends.cpu import panels, variants
from fp4kit.dispatch import plan_cache, selftest

pytestmark = [pytest.mark.cpu_kernels_only, pytest.mark.usefixtures("poisoned_allocations")]


@pytest.fixture(params=["gemv", "gemm", "panels"])
def m(request, device, monkeypatch):
    """Gives an M for each kernel. Panels are made small, so that every axis has several of them."""
    variant = dataclasses.replace(variants.chosen(), panel_min_m=30, bf16_unit=None)
    monkeypatch.setattr(variants, "chosen", lambda: variant)
    for name, size in ("MAX_M", 16), ("MAX_N", 32), ("MAX_K", 1024):
        monkeypatch.setattr(panels, name, size)
    count = {"gemv": 2, "gemm": 29, "panels": 35}[request.param]
    explanation = explain(torch.ones(count, 32), constant_fp4("nvfp4", (1, 32), device, 1, 1))
    assert (explanation.backend, explanation.kernel) == ("cpu", request.param)
    return count


def test_every_length_of_the_last_step(device, format, m):
    block = oracle.BLOCK[format]
    for k in (*range(block, 256, block), 512 + block, 4096 - block, 4096 + block):
        x, w = random_floats((m, k), FP32, device), random_fp4(format, (7, k), device)
        assert_linear_contract(linear(x, w), x, w)
        assert_equal(dequantize(w), reference.dequantize(w))


def test_every_m_of_a_tile(device, format):
    w = random_fp4(format, (53, 416), device)
    for m in range(1, 51):
        x = random_floats((m, 416), FP32, device)
        assert_linear_contract(linear(x, w), x, w)


def test_every_n_of_a_tile(device, m):
    x = random_floats((m, 160), BF16, device)
    for n in range(1, 51):
        w = random_fp4("nvfp4", (n, 160), device, global_scale=random_global_scale((n,), device))
        bias = random_floats((n,), FP16, device)
        with guarded_output((m, n), BF16, device, "padded_rows") as out:
            linear(x, w, bias, out=out)
        assert_linear_contract(out, x, w, bias)


@each("kind", TOKEN_KINDS)
@each("scale_layout code_layout", [("plain", "plain"), *SHUFFLED_LAYOUTS])
def test_gated_batches_of_long_rows(device, format, m, kind, scale_layout, code_layout):
    x, shape = random_tokens(kind, (2, m, 4384), device), (2, 48, 4384)
    gate = random_fp4(format, shape, device, scale_layout=scale_layout, code_layout=code_layout)
    up = random_fp4(format, shape, device, global_scale=random_global_scale((2, 48), device))
    biases = random_floats((2, 48), BF16, device), random_floats((48,), FP32, device)
    result = swiglu(x, gate, up, gate_bias=biases[0], up_bias=biases[1], out_dtype=FP32)
    assert_swiglu_contract(result, x, gate, up, *biases)


@each("arrangement", ["misaligned", "transposed", "column_strided"])
def test_strided_long_rows(device, format, m, arrangement):
    x, w = random_floats((m, 4384), FP16, device), random_fp4(format, (37, 4384), device)
    with guarded_output((m, 37), FP32, device, arrangement) as out:
        linear(arrange(x, arrangement), arrange_fp4(w, arrangement, arrangement), out_dtype=FP32, out=out)
    assert_linear_contract(out, x, w)


@each("batch m", [(1, 23), (7, 2), (3, 11)])
def test_activations_that_take_several_passes(device, monkeypatch, batch, m):
    monkeypatch.setattr(cpu_linear, "PACK_BYTES", 7 * 4 * panels.pitch(128))
    x, w = random_floats((batch, m, 96), BF16, device), random_fp4("nvfp4", (batch, 50, 96), device)
    assert_linear_contract(linear(x, w), x, w)


@each("value scale", [(1.5 * 2.0**127, 2.0**-20), (2.0**-149, 2.0**100), (-(2.0**-127) * 1.75, 2.0**60)])
@each("code", [0.5, 6])
def test_activations_whose_unscaled_sums_would_leave_float32(device, m, code, value, scale):
    x, w = torch.zeros(m, 160), constant_fp4("mxfp4", (5, 160), device, code, scale)
    x[-1, 128:] = value
    assert_equal(linear(x, w).double(), x.double() @ oracle.decode(w).T)


def test_an_infinite_activation_meets_no_padding(device, format, m):
    # The lanes past a short step hold zeros, and zero times infinity is NaN.
    w = constant_fp4(format, (3, 32), device, 1, 1)
    for column in range(32):
        x = torch.ones(m, 32)
        x[:, column] = math.inf
        assert_equal(linear(x, w), torch.full((m, 3), math.inf))


def test_the_sigmoid_keeps_float32_accuracy_over_its_whole_range(device):
    ends = torch.tensor([-1e30, -100, -88.73, -88.72, 100, 1e30, math.inf, -math.inf, math.nan])
    gates = torch.cat((torch.linspace(-88, 88, 20001), ends))
    x, w = torch.zeros(1, 32), constant_fp4("mxfp4", (len(gates), 32), device, 1, 1)
    result = swiglu(x, w, w, gate_bias=gates, up_bias=torch.ones_like(gates))[0]
    exact = gates.double() / (1 + (-gates.double()).exp())
    torch.testing.assert_close(result.double(), exact, rtol=2.0**-22, atol=2.0**-120, equal_nan=True)


def test_a_very_long_sum_does_not_drift(device):
    # Each term is rounded the same way in a plain running sum.
    x, w = torch.full((1, 2**20), 1 + 2.0**-12), constant_fp4("mxfp4", (1, 2**20), device, 1.5, 1)
    assert_linear_contract(linear(x, w), x, w)


@each("precision", ["high", "medium"])
def test_torchs_matmul_settings_cost_no_accuracy(device, m, precision):
    x, w = random_floats((m, 256), FP32, device), random_fp4("nvfp4", (256, 256), device)
    linear(x, w)  # This makes a plan, which must then notice the change.
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        reduced = linear(x, w)
    finally:
        torch.set_float32_matmul_precision(previous)
    with torch.autocast("cpu", BF16):
        autocast = linear(x, w)
    exact, allowed = oracle.linear(x, w)
    for result in reduced, autocast:
        assert result.dtype == FP32
        assert ((result - exact).abs() <= allowed * 2.0**-6).all()


@each("name", ["ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"])
def test_no_matmul_runs_while_onednn_may_round(device, m, monkeypatch, name):
    x, w = random_floats((m, 64), FP32, device), random_fp4("nvfp4", (8, 64), device)
    monkeypatch.setenv(name, "BF16")
    monkeypatch.setattr(torch.Tensor, "addmm_", None)
    assert_linear_contract(linear(x, w), x, w)


def test_every_thread_count_gives_the_same_bits(device, format, threads):
    x, values = random_floats((7, 4384), BF16, device), random_floats((301, 4384), FP32, device)

    def results():
        q = quantize(values, format, scale_layout="cublas")
        return q, dequantize(q), linear(x[:1], q), swiglu(x, q, q, out_dtype=FP32)

    threads(1)
    expected = results()
    for count in 2, 5:
        threads(count)
        for result, wanted in zip(results(), expected, strict=True):
            assert_same_bytes(result, wanted)


def test_large_m_on_several_threads(device, threads, monkeypatch):
    variant = dataclasses.replace(variants.chosen(), panel_min_m=256)
    monkeypatch.setattr(variants, "chosen", lambda: variant)
    threads(3)
    x, w = random_floats((300, 512), BF16, device), random_fp4("nvfp4", (400, 512), device)
    assert_linear_contract(linear(x, w), x, w)
    assert_linear_contract(linear(x[:200], w), x[:200], w)


def test_flushing_subnormals_changes_nothing(device, format, m, threads, monkeypatch):
    threads(1)  # New threads would inherit the setting, and keep it.
    x = torch.randn(4, 64) * 2.0**-130
    tokens, w = torch.full((m, 64), 2.0**100), constant_fp4("mxfp4", (4, 64), device, 1, 2.0**-127)
    expected = quantize(x, format), dequantize(w), linear(tokens, w)
    monkeypatch.setattr(variants, "is_proven", lambda: False)  # The self-test must pass too.
    monkeypatch.setattr(selftest, "_passes", set())
    monkeypatch.setattr(plan_cache.dequantize, "_plans", {})
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        results = quantize(x, format), dequantize(w), linear(tokens, w)
        assert torch.tensor(2.0**-126) / 4 == 0, "the caller's setting was lost"
    finally:
        torch.set_flush_denormal(False)
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bytes(result, wanted)
    assert_equal(results[2], torch.full((m, 4), 2.0**-21))


@each("dtype", FLOAT_DTYPES)
@each("rule", [None, "mse"])
def test_quantize_gives_the_references_bytes_for_any_bits(device, format, dtype, rule):
    shape = 24, 4096 + 96
    any_bits = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]
    sized = (torch.randn(shape) * 2.0 ** torch.linspace(-150, 126, shape[0])[:, None]).to(dtype)
    odd_scales = torch.tensor([0.0, -1, math.inf, math.nan, 2.0**-149, 3e38, 1, 0.37]).repeat(3)
    for x in any_bits, sized, (sized * 8).round():
        x[:, :32] = -0.0
        for global_scale in (None, odd_scales) if format == "nvfp4" else (None,):
            q = quantize(x, format, rule=rule, global_scale=global_scale)
            assert_same_bytes(q, reference.quantize(x, format, rule, global_scale))


@each("dtype", [BF16, FP16])
def test_every_rounding_to_16_bits(device, dtype):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).float()
    halfway = values[:-1] / 2 + values[1:] / 2
    beside = [torch.nextafter(halfway, torch.tensor(end)) for end in (-math.inf, math.inf)]
    scales = torch.cat((values, halfway, *beside, torch.tensor([65519.9, 65520, 1e6, 3.4e38])))
    ones = constant_fp4("nvfp4", (len(scales), 16), device, 1, 1)
    result = dequantize(FP4Tensor(ones.codes, ones.scales, "nvfp4", scales), dtype)
    assert_equal(result[:, 0], scales.to(dtype))


def test_the_sanitizer_sees_one_byte_past_a_view(device, cpu_setup, monkeypatch, request):
    if cpu_setup != "sanitized" or "address" not in request.config.getoption("--sanitize"):
        pytest.skip("needs AddressSanitizer")
    q, span = random_fp4("mxfp4", (4, 128), device)[:2], abi.span
    monkeypatch.setattr(abi, "span", lambda tensor: span(tensor) - (tensor is q.codes))
    with pytest.raises(AssertionError, match="AddressSanitizer"):
        dequantize(q)


def test_a_cpu_that_we_have_not_run_tests_itself(device, format, m, monkeypatch):
    monkeypatch.setattr(variants, "is_proven", lambda: False)
    monkeypatch.setattr(selftest, "_passes", set())
    x, w = random_floats((m, 64), BF16, device), random_fp4(format, (8, 64), device, scale_layout="cublas")
    assert_linear_contract(linear(x, w), x, w)
    dequantize(quantize(x, format, rule="mse"))
    tested = {subject.kernels for subject, _ in selftest._passes}
    assert tested == {f"cpu {explain(x, w).kernel}", "cpu quantize", "cpu dequantize"}
