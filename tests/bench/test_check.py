import math

import pytest
import simulator
import torch

from fp4kit import gpumode, use_backend
from fp4kit.bench import check_cases
from fp4kit.bench.operands import BlankOperands, Operands
from fp4kit.core.problems import Epilogue, Linear, Projection
from fp4kit.ops import functional
from fp4kit.reference import bounds
from fp4kit.runtime.device import GpuFacts

CPU = torch.device("cpu")


def first_case(op, variant=""):
    return next(case for case in check_cases.cases() if case.op == op and variant in case.variant)


def spoil(monkeypatch, name, change):
    original = getattr(functional, name)
    monkeypatch.setattr(functional, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


@pytest.mark.parametrize("case", check_cases.cases(), ids=str)
def test_case_passes(case, device):
    outcome = check_cases.run(case, torch.device(device))
    assert outcome.failure is None
    assert outcome.kernel
    assert (outcome.error_share is None) == (case.op in ("quantize", "dequantize"))


def test_the_fp8_cases_are_large_enough_for_hoppers_fp8_kernels(monkeypatch):
    simulator.pretend(monkeypatch, GpuFacts.typical("sm_90"))
    cases = [case for case in check_cases.cases() if "16 to fp8" in case.variant]
    in_fp8 = [case for case in cases if case.build(BlankOperands(CPU)).explain().in_fp8]
    assert in_fp8 == cases
    assert {case.op for case in cases} == {"linear", "swiglu", "grouped_linear", "moe"}


def test_every_task_has_a_case():
    """The exception is `moe_mxfp4`, which quantizes its hidden values. No error bound covers that."""
    checked = {case.variant for case in check_cases.cases() if case.op == "gpumode"}
    assert checked == set(gpumode.__all__) - {"moe_mxfp4"}


@pytest.mark.parametrize("op", ["linear", "swiglu", "grouped_linear"])
def test_one_wrong_element_fails(op, monkeypatch):
    def change(y):
        y.view(-1)[y.abs().argmax()] *= 1.05
        return y

    spoil(monkeypatch, op, change)
    assert "times the bound" in check_cases.run(first_case(op), CPU).failure


@pytest.mark.parametrize(("factor", "wrong", "said"), [(2, 1, "times the bound"), (1.03, 576, "off by 3")])
def test_a_wrong_moe_layer_fails(factor, wrong, said, monkeypatch):
    def change(y):
        y[0, y[0].abs().topk(wrong).indices] *= factor
        return y

    spoil(monkeypatch, "moe", change)
    assert said in check_cases.run(first_case("moe"), CPU).failure


@pytest.mark.parametrize("op", ["linear", "swiglu", "grouped_linear"])
def test_a_plan_in_fp8_is_held_to_the_rounded_operands(op, monkeypatch):
    """The exact result meets the bound that FP8 guarantees, but a kernel that gave it would have a bug."""
    function = getattr(functional, op)
    monkeypatch.setattr(
        functional, op, lambda *args, **kwargs: function(*args, **kwargs | {"activations": None})
    )
    with use_backend("reference"):
        assert "times the bound" in check_cases.run(first_case(op, "to fp8"), CPU).failure


def test_a_wrong_moe_layer_in_fp8_fails(monkeypatch):
    spoil(monkeypatch, "moe", lambda y: y * 1.1)
    with use_backend("reference"):
        assert "its result is off by 1" in check_cases.run(first_case("moe", "to fp8"), CPU).failure


@pytest.mark.parametrize("option", [{"swiglu_limit": math.inf}, {"swiglu_alpha": 1}, {"up_bias": None}])
def test_the_data_shows_each_part_of_gpt_oss(option, monkeypatch):
    moe = functional.moe
    monkeypatch.setattr(functional, "moe", lambda *args, **kwargs: moe(*args, **kwargs | option))
    case = next(case for case in check_cases.cases() if "gpt-oss" in case.variant and case.m > 100)
    assert check_cases.run(case, CPU).failure.startswith(("the worst error", "its result is off"))


def test_a_group_that_is_left_out_fails(monkeypatch):
    task = gpumode.nvfp4_group_gemm
    monkeypatch.setattr(gpumode, "nvfp4_group_gemm", lambda data: task([each[:-1] for each in data]))
    assert "NaN or unwritten" in check_cases.run(first_case("gpumode", "nvfp4_group_gemm"), CPU).failure


def test_an_unwritten_element_fails(monkeypatch):
    def skip_the_first(y):
        result = torch.empty_like(y)
        result.view(-1)[1:] = y.view(-1)[1:]
        return result

    spoil(monkeypatch, "linear", skip_the_first)
    assert check_cases.run(first_case("linear"), CPU).failure.startswith("1 of ")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_task_that_leaves_its_output_alone_fails(monkeypatch):
    monkeypatch.setattr(gpumode, "nvfp4_gemm", lambda data: data[-1])
    assert "NaN or unwritten" in check_cases.run(first_case("gpumode", "nvfp4_gemm"), CPU).failure


@pytest.mark.parametrize("part", ["codes", "scales", "global_scale"])
def test_one_wrong_bit_of_a_quantized_tensor_fails(part, monkeypatch):
    def change(q):
        getattr(q, part).view(-1).view(torch.uint8)[0] ^= 1
        return q

    spoil(monkeypatch, "quantize", change)
    assert f"bytes of {part} differ" in check_cases.run(first_case("quantize", "nvfp4"), CPU).failure


@pytest.mark.parametrize("op", ["linear", "dequantize"])
def test_a_wrong_dtype_fails(op, monkeypatch):
    spoil(monkeypatch, op, torch.Tensor.double)
    assert "is torch.float64" in check_cases.run(first_case(op), CPU).failure


def test_float32_activations_rounded_like_tf32_fail(monkeypatch):
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda x, *rest: linear(x.half().float(), *rest))
    assert "times the bound" in check_cases.run(first_case("linear", "fp32"), CPU).failure


def test_the_bound_is_the_contracts():
    w = functional.quantize(torch.tensor([[6.0, -3.0] * 8]), global_scale=1.0)
    value, bound = bounds.expect(Linear(torch.ones(1, 16, dtype=torch.float16), Projection(w)))
    assert value.item() == 24
    assert bound.item() == 2**-10 * 24 + 2**-24 + 2**-13 * 72


def test_the_swiglu_bound_covers_accumulators_at_the_edge_of_theirs():
    operands = Operands(CPU)
    x = operands.gaussian(8, 64, dtype=torch.float16)
    gate, up = operands.quantized("nvfp4", 32, 64), operands.quantized("nvfp4", 32, 64)
    expected = bounds.expect(Linear(x, Projection(gate), Projection(up), epilogue=Epilogue(torch.float32)))

    def sums(w, sign):
        weights = functional.dequantize(w).double().T
        return x.double() @ weights + sign * 2**-13 * (x.double().abs() @ weights.abs())

    worst = [torch.nn.functional.silu(sums(gate, a)) * sums(up, b) for a in (-1, 1) for b in (-1, 1)]
    assert 0.9 < max(map(expected.worst_share, worst)) <= 1
    assert math.isnan(expected.worst_share(worst[0] * math.nan))
