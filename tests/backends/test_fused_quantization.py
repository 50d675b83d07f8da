"""The kernels that quantize x themselves know only the rule "even", so they must get no other."""

import pytest
import simulator
import torch
from operands import BF16, assert_linear_contract, each, offsets_of, random_experts, random_floats, random_fp4

from fp4kit import FP4Tensor, explain, linear, quantize
from fp4kit.dispatch import selftest
from fp4kit.runtime.device import GpuFacts

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

# One of these is in the name of each launch that quantizes on the way.
FUSED = "X_SOURCE=QUANTIZE_MXFP4", "fp8_prepare<X_KIND=BFLOAT16", "mfma_gemm(KIND=BFLOAT16"


def plan_for(monkeypatch, architecture):
    simulator.pretend(monkeypatch, GpuFacts.typical(architecture))
    monkeypatch.setattr(selftest, "require_pass", lambda *_: None)


def launches(op, m, rule):
    gate, up, down = random_experts("mxfp4", "cpu", k=256, inner=256, n=256)
    w, options = {
        "linear": (gate[0], {}),
        "swiglu": (gate[0], {"up": up[0]}),
        "grouped_linear": (gate, {"offsets": offsets_of([m, 0, 0, 0, 0], "cpu")}),
        "moe": (gate, {"up": up, "down": down, "topk_ids": torch.zeros(m, 2, dtype=torch.int32)}),
    }[op]
    x = torch.empty(m, 256, dtype=BF16)
    return explain(x, w, activations="mxfp4", activation_rule=rule, **options).launches


def fuses(launches):
    return any(name in launch for name in FUSED for launch in launches)


@each("architecture", ["sm_80", "sm_90", "sm_100", "gfx950"])
@each("op", ["linear", "swiglu", "grouped_linear", "moe"])
def test_other_rules_get_a_pass_of_their_own(monkeypatch, architecture, op):
    plan_for(monkeypatch, architecture)
    for m in 1, 8, 300:
        assert launches(op, m, "even") == launches(op, m, None)
        for rule in "floor", "ceil", "rceil", "mse":
            planned = launches(op, m, rule)
            assert not fuses(planned)
            assert sum("quantize" in launch for launch in planned) >= 1 + (op == "moe")


@each("architecture", ["sm_90", "gfx950"])
@each("op", ["linear", "swiglu", "grouped_linear", "moe"])
def test_the_default_rule_is_fused(monkeypatch, architecture, op):
    plan_for(monkeypatch, architecture)
    assert fuses(launches(op, 1, None))


def test_the_fp8_route_takes_an_x_that_is_already_quantized(monkeypatch):
    plan_for(monkeypatch, "sm_90")
    w = FP4Tensor(*(torch.empty(4096, columns, dtype=torch.uint8) for columns in (2048, 128)), "mxfp4")
    x = torch.empty(4096, 4096, dtype=BF16)
    for rule in "even", "rceil":
        planned = explain(x, w, activations="mxfp4", activation_rule=rule, allow_fp8=True)
        assert "FP8" in planned.reason
        assert fuses(planned.launches) == (rule == "even")


@each("architecture", ["sm_100", "gfx950"])
def test_fp4_tensor_cores_get_the_rule(device, as_chip, architecture):
    x, w = random_floats((20, 256), BF16, device), random_fp4("mxfp4", (64, 256), device)
    q = quantize(x, "mxfp4", rule="rceil")
    as_chip(architecture)
    options = {"activations": "mxfp4", "activation_rule": "rceil"}
    assert explain(x, w, **options).backend == "triton-fp4"
    assert_linear_contract(linear(x, w, **options), q, w)
