"""A large matmul that takes a slow kernel says so, once."""

import warnings

import pytest
import simulator
import torch
from operands import BF16, arrange_fp4, constant_fp4, each

from fp4kit import explain
from fp4kit.backends.common import slow_kernels
from fp4kit.dispatch import selftest
from fp4kit.runtime.device import GpuFacts

pytest.importorskip("triton")


@each("grouped", [False, True])
@each(
    "architecture without reason",
    [
        ("sm_90", (), "the rows of codes are not all contiguous"),
        ("sm_89", (), "codes that are not in aligned runs"),
        ("sm_89", ("triton",), "only the reference takes it"),
    ],
)
def test_only_large_and_slow_matmuls_warn(monkeypatch, architecture, without, reason, grouped):
    simulator.pretend(monkeypatch, GpuFacts.typical(architecture), without=(*without, "cpu"))
    monkeypatch.setattr(selftest, "require_pass", lambda *_: None)
    slow_kernels._warn_once.cache_clear()

    def plan(m, n, codes):
        w = arrange_fp4(constant_fp4("nvfp4", (1, n, 1024), "cpu", 0, 0), codes)
        x, offsets = torch.zeros(m, 1024, dtype=BF16), torch.tensor([m], dtype=torch.int32)
        return explain(x, w, offsets=offsets) if grouped else explain(x, w[0])

    with warnings.catch_warnings(action="error"):
        plan(64, 64, "misaligned")
        if not without:
            plan(64, 1024, "contiguous")
    with pytest.warns(RuntimeWarning, match=f"^fp4kit runs a matmul on a slow kernel: {reason}"):
        plan(64, 1024, "misaligned")
    with warnings.catch_warnings(action="error"):
        plan(100, 2048, "misaligned")
