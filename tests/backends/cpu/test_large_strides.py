"""Each op on operands that span over 4 GiB. test_large_offsets.py has the GPU's cases."""

import oracle
import pytest
import tiers
import torch
from operands import (
    BF16,
    assert_equal,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    offsets_of,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
)

from fp4kit import FP4Tensor, dequantize, grouped_linear, linear, moe, quantize, swiglu

each_kernel = each("m", [2, 29, 260])  # gemv, gemm and panels


@pytest.fixture(autouse=True)
def _in_this_process(device, cpu_setup, request):
    if device != "cpu" or request.config.getoption("--simulate"):
        pytest.skip("only on a CPU do untouched pages take no memory")
    if cpu_setup in tiers.BRIDGED:
        pytest.skip("the whole span would travel to the other process")


def spread(t, axis=0):
    """Returns the same values, with 2^32 bytes or more from the first along `axis` to the last."""
    if isinstance(t, FP4Tensor):
        codes, scales = (spread(part.view(torch.uint8), axis) for part in (t.codes, t.scales))
        return FP4Tensor(codes, scales, t.format, t.global_scale)
    strides = list(t.stride())
    strides[axis] = (2**32 // (t.shape[axis] - 1) // 64 + 1) * 64 // t.itemsize
    storage = torch.UntypedStorage(2**32 + 2**22)
    return t.new_empty(0).set_(storage, 0, t.shape, strides).copy_(t)


@each_kernel
@each("axis", [0, 1])
def test_linear_and_swiglu(device, format, axis, m):
    x, w = random_floats((3, m, 64), BF16, device), random_fp4(format, (3, 5, 64), device)
    far_x, far_w, out = spread(x, axis), spread(w, axis), spread(x.new_zeros(3, m, 5), axis)
    assert_linear_contract(linear(far_x, far_w), x, w)
    assert_swiglu_contract(swiglu(x, w, far_w, out=out), x, w, w)
    q = random_fp4(format, x.shape, device)
    assert_linear_contract(linear(spread(q, axis), w), q, w)


@each("axis", [0, 1])
def test_conversions(device, format, axis):
    x = random_floats((3, 5, 64), BF16, device)
    x[-1, -1, -1] = 100  # The global scale must see the farthest element.
    q = quantize(spread(x, axis), format)
    codes, scales = oracle.quantize(x, format)
    assert_same_bytes(q.codes, codes)
    assert_same_bytes(q.scales.view(torch.uint8), scales)
    assert_equal(dequantize(spread(q, axis)), oracle.decode(q).float())


@each_kernel
def test_groups(device, m):
    x, w = random_floats((m + 2, 64), BF16, device), random_fp4("nvfp4", (3, 5, 64), device)
    offsets, out = offsets_of((1, 0, m), device), spread(x.new_ones(m + 2, 5))
    assert_grouped_contract(grouped_linear(spread(x), spread(w), offsets, out=out), x, w, offsets)


@each("m", [2, 19])
def test_experts(device, m):
    x, stacks = random_floats((m, 128), BF16, device), random_experts("nvfp4", device)
    routing, out = random_routing((m,), device, top_k=5), spread(x.new_zeros(m, 72))
    result = moe(spread(x), *map(spread, stacks), *map(spread, routing), out=out)
    assert_moe_contract(result, x, *stacks, *routing)
