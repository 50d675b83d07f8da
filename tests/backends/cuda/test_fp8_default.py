"""No call plans the FP8 tensor cores unless it passes `allow_fp8=True`. No GPU is needed."""

import pytest
import simulator
import torch
from operands import BF16, each

from fp4kit import FP4Linear, FP4Tensor, explain, gpumode, linear, swiglu
from fp4kit.backends.cuda.heuristics import costs
from fp4kit.backends.cuda.heuristics.config import Decoding
from fp4kit.runtime.device import GpuFacts

pytest.importorskip("cuda.bindings")


class Planned(Exception):
    """Stops a call once the cost model has been told which decodings it may choose among."""


def weights():
    codes, scales = (torch.empty(256, columns, dtype=torch.uint8) for columns in (256, 16))
    return FP4Tensor(codes, scales, "mxfp4")


def may_take_fp8(monkeypatch, call):
    def choose(shape, _):
        raise Planned(Decoding.TO_FP8 in shape.decodings)

    simulator.pretend(monkeypatch, GpuFacts.typical("sm_90"))
    monkeypatch.setattr(costs, "choose", choose)
    with pytest.raises(Planned) as planned:
        call(torch.empty(512, 512, dtype=BF16), weights())
    return planned.value.args[0]


CALLS = {
    "linear": lambda x, w: linear(w, w),
    "quantizing": lambda x, w: linear(x, w, activations="mxfp4"),
    "gradients": lambda x, w: linear(x.requires_grad_(), w, activations="mxfp4"),
    "compiled": lambda x, w: torch.compile(linear, backend="eager", fullgraph=True)(w, w),
    "swiglu": lambda x, w: swiglu(w, w, w),
    "explain": lambda x, w: explain(w, w),
    "module": lambda x, w: FP4Linear(w, activations="mxfp4")(x),
    "gpumode": lambda x, w: gpumode.mxfp4_mm((x, None, w.codes, None, w.scales)),
}


@each("name", list(CALLS))
def test_the_default_rules_it_out(monkeypatch, name):
    assert not may_take_fp8(monkeypatch, CALLS[name])


def test_groups_never_take_it(monkeypatch):
    simulator.pretend(monkeypatch, GpuFacts.typical("sm_90"))
    codes, scales = (torch.empty(2, 4096, columns, dtype=torch.uint8) for columns in (2048, 128))
    x, w = torch.empty(4096, 4096, dtype=BF16), FP4Tensor(codes, scales, "mxfp4")
    offsets = torch.tensor([2048, 4096], dtype=torch.int32)
    assert "TO_FP8" not in str(explain(x, w, offsets=offsets, activations="mxfp4", allow_fp8=True))


def test_it_can_be_asked_for(monkeypatch):
    assert may_take_fp8(monkeypatch, lambda x, w: linear(x, w, activations="mxfp4", allow_fp8=True))
