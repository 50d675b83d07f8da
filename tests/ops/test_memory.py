"""A call's extra memory is of the order of its activations and output, never of its weights."""

import gc
import weakref

import pytest
import torch
from allocations import cpu_allocations
from operands import (
    BF16,
    FP16,
    FP32,
    arrange_fp4,
    each,
    each_route,
    offsets_of,
    random_experts,
    random_floats,
    random_routing,
    runs_hopper_kernels,
)

from fp4kit import FP4Tensor, dequantize, grouped_linear, linear, moe, quantize, reference, swiglu
from fp4kit.core.problems import Linear, Projection

N = K = 8192
SELF_TEST_BYTES = 2**22  # of its small problem, in a first call


def zero_weights(format, n, k, device, storage="plain"):
    scale_layout = storage if storage in ("cublas", "aiter") else "plain"
    codes = torch.zeros(n, k // 2, dtype=torch.uint8, device=device)
    scales = torch.zeros(n, k // (16 if format == "nvfp4" else 32), dtype=torch.uint8, device=device)
    code_layout = "aiter" if storage == "aiter" else "plain"
    w = FP4Tensor(codes, scales, format, scale_layout=scale_layout, code_layout=code_layout)
    return w if storage == scale_layout else arrange_fp4(w, storage, storage)


def cuda_bytes(call):
    """The peak of what `call` requests, and what it still holds once its result is dropped."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"] - before, stats["requested_bytes.all.current"] - before


@pytest.mark.gpu
@pytest.mark.heavy
@each("m dtype", [(1, BF16), (1, FP32), (40, BF16), (40, FP16)])
@each("storage", ["plain", "cublas", "aiter", "misaligned", "transposed"])
def test_products_on_cuda(format, storage, m, dtype):
    x, w = random_floats((m, K), dtype, "cuda"), zero_weights(format, N, K, "cuda", storage)
    # Staged tokens, the result and partial sums. With one token this is far below the weights' scales.
    budget = 10 * 2 * m * (K + N)
    for call in lambda: linear(x, w), lambda: linear(x, w, activations=format), lambda: swiglu(x, w, w):
        for self_test_bytes in 0 if runs_hopper_kernels() and dtype != FP32 else SELF_TEST_BYTES, 0:
            peak, kept = cuda_bytes(call)
            assert peak <= budget + self_test_bytes
            assert kept == 0


@pytest.mark.gpu
@pytest.mark.heavy
def test_conversions_on_cuda_need_little_beyond_their_result(format):
    x = torch.ones(N, K, dtype=BF16, device="cuda")
    q = quantize(x, format)
    peak, _ = cuda_bytes(lambda: quantize(x, format, scale_layout="cublas"))
    assert peak <= q.codes.numel() + q.scales.numel() + 2**20
    peak, _ = cuda_bytes(lambda: dequantize(q, BF16))
    assert peak <= x.nbytes + 2**20


@each("storage", ["plain", "aiter"])
def test_scratch_of_the_reference_does_not_grow_with_the_weights(storage):
    def largest_allocation(n):
        x, w = random_floats((1, 2048), BF16, "cpu"), zero_weights("nvfp4", n, 2048, "cpu", storage)
        return max(cpu_allocations(lambda: reference.linear(Linear(x, Projection(w)))))

    assert 0 < largest_allocation(4096) <= largest_allocation(1024)


@each_route
def test_no_operand_outlives_the_call(device, m, dtype):
    # No other test has this shape, so these calls are the ones that make the plans.
    x = random_floats((m, 416), dtype, device)
    w = quantize(random_floats((56, 416), dtype, device))
    results = linear(x, w), swiglu(x, w, w, activations="nvfp4"), dequantize(w)
    references = [weakref.ref(t.untyped_storage()) for t in (x, w.codes, w.scales, w.global_scale, *results)]
    del x, w, results
    assert [alive() for alive in references] == [None] * len(references)


def zero_experts(format, experts, n, k, device):
    w = zero_weights(format, experts * n, k, device)
    return FP4Tensor(w.codes.view(experts, n, -1), w.scales.view(experts, n, -1), format)


def routed_budget(slots, experts, k, inner):
    """A few float32 copies of each slot's token, hidden values and result, and some words an expert."""
    return 4 * 4 * slots * (2 * k + inner) + 64 * experts


@pytest.mark.gpu
@pytest.mark.heavy
@each("m", [1, 2, 16, 256])
def test_experts_on_cuda(format, m):
    experts, top_k, k, inner = 128, 4, 2048, 1024
    fused, down = (zero_experts(format, experts, *shape, "cuda") for shape in ((2 * inner, k), (k, inner)))
    x, routing = random_floats((m, k), BF16, "cuda"), random_routing((m,), "cuda", experts, top_k)
    stacks, offsets = (fused[:, 0::2], fused[:, 1::2], down), offsets_of([0] * (experts - 1) + [m], "cuda")
    for slots, call in (
        (m * top_k, lambda: moe(x, *stacks, *routing)),
        (m * top_k, lambda: moe(x, *stacks, *routing, activations=format)),
        (m, lambda: grouped_linear(x, fused, offsets)),
    ):
        call()  # with any self-test
        peak, kept = cuda_bytes(call)
        assert peak <= routed_budget(slots, experts, k, inner)
        assert kept == 0


@pytest.mark.cpu_kernels_only
@each("m", [1, 16])
def test_experts_on_the_cpu(device, m, threads):
    threads(1)  # bf16_gemm has accumulators for each thread.
    experts, top_k, k, inner = 64, 2, 256, 128
    stacks = [
        zero_experts("nvfp4", experts, *shape, device) for shape in ((inner, k), (inner, k), (k, inner))
    ]
    x, routing = random_floats((m, k), BF16, device), random_routing((m,), device, experts, top_k)
    moe(x, *stacks, *routing)
    allocated = sum(cpu_allocations(lambda: moe(x, *stacks, *routing)))
    assert 0 < allocated <= routed_budget(m * top_k, experts, k, inner)


@each("m", [1, 11])
def test_no_routed_operand_outlives_the_call(device, m):
    x, stacks = random_floats((m, 416), BF16, device), random_experts("nvfp4", device, k=416)
    routing, offsets = random_routing((m,), device), offsets_of((0, m, 0, 0, 0), device)
    results = moe(x, *stacks, *routing, activations="nvfp4"), grouped_linear(x, stacks[0], offsets)
    tensors = x, *(w.codes for w in stacks), *routing, offsets, *results
    references = [weakref.ref(t.untyped_storage()) for t in tensors]
    del x, stacks, routing, offsets, results, tensors
    assert [alive() for alive in references] == [None] * len(references)
