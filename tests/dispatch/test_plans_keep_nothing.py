"""No GPU's plan keeps an operand alive. The kernels are planned on the CPU, and not launched."""

import weakref

import moe_routes
import pytest
import simulator
import torch
from operands import BF16, FP32, each

import fp4kit
from fp4kit.backends.cuda.heuristics import moe_config
from fp4kit.backends.cuda.jit import driver
from fp4kit.backends.triton import launch
from fp4kit.dispatch import selftest
from fp4kit.runtime.device import GpuFacts

pytest.importorskip("triton")

EXPERTS, SIZE, TOP_K = 4, 256, 2


def pretend(monkeypatch, architecture):
    simulator.pretend(monkeypatch, GpuFacts.typical(architecture), without=("cpu", "cublas"))
    monkeypatch.setattr(selftest, "require_pass", lambda *_: None)
    for each_kind in driver.Launch, launch.Launch:
        monkeypatch.setattr(each_kind, "__call__", lambda *_, **__: None)


def survivors(m, dtype, activations):
    """Calls every op, and returns the names of the operands that outlive the calls."""
    w = fp4kit.FP4Tensor(
        torch.zeros(EXPERTS, SIZE, SIZE // 2, dtype=torch.uint8),
        torch.zeros(EXPERTS, SIZE, SIZE // 32, dtype=torch.uint8),
        "mxfp4",
    )
    x, out = (torch.zeros(m, SIZE, dtype=dtype) for _ in range(2))
    ids, shares = torch.zeros(m, TOP_K, dtype=torch.int32), torch.ones(m, TOP_K)
    offsets = torch.full((EXPERTS,), m, dtype=torch.int32)
    fp4kit.linear(x, w[0], activations=activations, out=out)
    fp4kit.swiglu(x, w[0], w[1], activations=activations)
    fp4kit.grouped_linear(x, w, offsets, activations=activations)
    fp4kit.moe(x, w, w, w, ids, shares, activations=activations, out=out)
    fp4kit.dequantize(w), fp4kit.quantize(x)
    tensors = {"x": x, "out": out, "codes": w.codes, "ids": ids, "shares": shares, "offsets": offsets}
    references = {name: weakref.ref(tensor.untyped_storage()) for name, tensor in tensors.items()}
    del w, x, out, ids, shares, offsets, tensors
    return [name for name, reference in references.items() if reference() is not None]


@each("architecture", ["sm_89", "sm_90", "sm_100", "gfx950"])
@each("dtype activations", [(BF16, None), (BF16, "fp8"), (BF16, "mxfp4"), (BF16, "nvfp4"), (FP32, None)])
def test_every_op(monkeypatch, architecture, dtype, activations):
    pretend(monkeypatch, architecture)
    assert [survivors(m, dtype, activations) for m in (1, 16, 2048)] == [[]] * 3


@each("route", [*moe_routes.NAMES, "fp8"])
def test_every_route_of_experts_on_hopper(monkeypatch, route):
    pretend(monkeypatch, "sm_90")
    in_fp8 = route == "fp8"
    moe_routes.force(monkeypatch, route, *[moe_config.FP8_TILES[0]] * 2 * in_fp8)
    assert survivors(16, BF16, "fp8" if in_fp8 else None) == []
