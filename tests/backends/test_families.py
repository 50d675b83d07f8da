"""Each kind of kernel that other chips get, on ragged operands that fill their allocations exactly.

Like cuda/test_bounds.py, these are for compute-sanitizer, and results are checked on the CPU.
"""

import oracle
import pytest
import torch
from operands import (
    BF16,
    FP32,
    assert_equal,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    each,
    offsets_of,
    random_experts,
    random_floats,
    random_fp4,
    random_list,
    random_routing,
    random_tokens,
)

from fp4kit import dequantize, explain, grouped_linear, linear, moe, quantize, use_backend
from fp4kit.backends import triton
from fp4kit.backends.triton import launch
from fp4kit.dispatch import plan_cache
from fp4kit.runtime.device import GpuFacts

pytestmark = pytest.mark.gpu


def product(device, kind, format, m, n, k):
    x, w = random_tokens(kind, (m, k), "cpu"), random_fp4(format, (n, k), "cpu", scale_layout="cublas")
    assert_linear_contract(linear(x.to(device), w.to(device)).cpu(), x, w)


def layer(device):
    x, stacks = random_floats((19, 128), BF16, "cpu"), random_experts("nvfp4", "cpu", n=21)
    ids, shares = random_routing((19,), "cpu")
    ids[0, 0], ids[-1, -1] = -1, 2**40
    result = moe(*(given.to(device) for given in (x, *stacks, ids, shares)))
    assert_moe_contract(result.cpu(), x, *stacks, ids, shares)


def gradient(device):
    rows, w = random_floats((19, 24), FP32, "cpu"), random_fp4("nvfp4", (2, 24, 96), "cpu")
    x = torch.zeros(19, 96, device=device, requires_grad=True)
    grouped_linear(x, w.to(device), offsets_of((0, 19), device)).backward(rows.to(device))
    matrix = oracle.decode(w)[1]
    assert (
        (x.grad.cpu() - rows.double() @ matrix).abs() <= 2.0**-18 * rows.double().abs() @ matrix.abs()
    ).all()


def listed(device):
    problem = random_list([(3, 8, 64), (131, 136, 320)], device)
    results = plan_cache.linear_list.plan(problem).run(problem)
    for out, entry in zip(results, problem, strict=True):
        assert_linear_contract(out.cpu(), entry.x.to("cpu"), entry.w.to("cpu"))


def conversions(device):
    x = random_floats((131, 96), BF16, "cpu")
    q = quantize(x.to(device))
    assert_same_bytes(q.codes, oracle.quantize(x, "nvfp4")[0])
    assert_equal(dequantize(q), oracle.decode(q.to("cpu")).float())


def portable(device):
    with use_backend("triton"):
        for sizes in (70, 72, 96), (3, 24, 4160), (515, 24, 96):
            product(device, BF16, "nvfp4", *sizes)
        layer(device)
        gradient(device)
        listed(device)
        conversions(device)


def blackwell(device):
    product(device, "nvfp4", "nvfp4", 131, 136, 320)
    listed(device)


def mi355x(device):
    product(device, "mxfp4", "mxfp4", 70, 72, 288)


def names(architecture):
    return {kernel.name for kernel in triton.catalog(GpuFacts.typical(architecture))}


@each("architecture", ["sm_80", "sm_100", "gfx950"])
def test_every_triton_kernel(device, as_chip, monkeypatch, architecture):
    as_chip(architecture)
    launched, call = set(), launch.Launch.__call__

    def recording(self, *arguments, **options):
        launched.add(self.kernel.name)
        call(self, *arguments, **options)

    monkeypatch.setattr(launch.Launch, "__call__", recording)
    {"sm_80": portable, "sm_100": blackwell, "gfx950": mi355x}[architecture](device)
    assert launched >= names(architecture) - (set() if architecture == "sm_80" else names("sm_80"))


def test_gemv_without_clusters(device, as_chip):
    as_chip("sm_80")
    x, w = random_floats((13, 8224), BF16, "cpu"), random_fp4("nvfp4", (20, 8224), "cpu")
    assert "gemv_reduce" in explain(x.to(device), w.to(device)).launches[-1]
    assert_linear_contract(linear(x.to(device), w.to(device)).cpu(), x, w)
