"""Sizes and strides beyond 32-bit offsets. The oracle checks the first and last rows."""

import oracle
import pytest
import torch
from operands import (
    BF16,
    assert_equal,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    each,
    each_route,
    few_and_many_tokens,
    offsets_of,
    quantize_on_cpu,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
)

from fp4kit import FP4Tensor, dequantize, grouped_linear, linear, moe, quantize

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]

K = 4096
ROWS = 2**31 // K + 8
ENDS = (slice(0, 16), slice(-16, None))


@pytest.fixture(autouse=True)
def _room():
    """Parallel workers share the GPU, so each gives its memory back."""
    if torch.cuda.get_device_properties().total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    yield
    torch.cuda.empty_cache()


def tall(ends):
    """[ROWS, ...] of zeros, with the 32 rows of `ends` as its first and last 16."""
    result = ends.new_zeros(ROWS, *ends.shape[1:])
    result[ENDS[0]], result[ENDS[1]] = ends.split(16)
    return result


def tall_fp4(format):
    q = random_fp4(format, (32, K), "cuda")
    return FP4Tensor(tall(q.codes), tall(q.scales.view(torch.uint8)), format, q.global_scale)


@each_route
def test_weights(m, dtype):
    x, w = random_floats((m, K), dtype, "cuda"), tall_fp4("nvfp4")
    result = linear(x, w)
    for rows in ENDS:
        assert_linear_contract(result[:, rows], x, w[rows])


@few_and_many_tokens
def test_stride_between_experts(m):
    x, w = random_floats((3, m, 256), BF16, "cuda"), random_fp4("mxfp4", (3, 40, 256), "cuda")
    buffer = torch.empty(2**31 + 2**20, dtype=torch.uint8, device="cuda")
    codes = buffer.as_strided((3, 40, 128), (2**30, 128, 1)).copy_(w.codes)
    scales = buffer.as_strided((3, 40, 8), (2**30, 8, 1), 2**19).copy_(w.scales.view(torch.uint8))
    assert_linear_contract(linear(x, FP4Tensor(codes, scales, "mxfp4")), x, w)


def far_apart(stacks):
    """The same values in one buffer, with 2^30 bytes from each of 5 experts to the next."""
    buffer, starts = (
        torch.empty(2**32 + 2**20, dtype=torch.uint8, device="cuda"),
        iter(range(0, 2**20, 2**17)),
    )

    def moved(part):
        view = buffer.as_strided(part.shape, (2**30, part.shape[-1], 1), next(starts))
        return view.copy_(part.view(torch.uint8))

    return [FP4Tensor(moved(w.codes), moved(w.scales), w.format, w.global_scale) for w in stacks]


@each("m dtype", [(1, BF16), (5, BF16), (150, BF16), (5, torch.float32)])
def test_stride_between_routed_experts(format, m, dtype):
    x, stacks = random_floats((m, 256), dtype, "cuda"), random_experts(format, "cuda", k=256, inner=128)
    far, routing = far_apart(stacks), random_routing((m,), "cuda", top_k=5)
    assert_moe_contract(moe(x, *far, *routing), x, *stacks, *routing)
    offsets = offsets_of((0, 0, m // 2, 0, m - m // 2), "cuda")
    assert_grouped_contract(grouped_linear(x, far[0], offsets), x, stacks[0], offsets)


@each("n k", [(8, K), (K, 32)])
def test_grouped_tokens_and_output(n, k):
    x, w = tall(random_floats((32, k), BF16, "cuda")), random_fp4("nvfp4", (3, n, k), "cuda")
    result = grouped_linear(x, w, offsets_of((16, ROWS - 20, 3), "cuda"))
    for rows, sizes in zip(ENDS, ((16, 0, 0), (0, 12, 3)), strict=True):
        assert_grouped_contract(result[rows], x[rows], w, offsets_of(sizes, "cuda"))


@each("n k", [(8, K), (K, 32)])
def test_gathered_tokens_and_their_results(n, k):
    x, stacks = tall(random_floats((32, k), BF16, "cuda")), random_experts("nvfp4", "cuda", 2, k, 32, n)
    ids, weights = (tall(part) for part in random_routing((32,), "cuda", 2, 1))
    result = moe(x, *stacks, ids, weights)
    for rows in ENDS:
        assert_moe_contract(result[rows], x[rows], *stacks, ids[rows], weights[rows])


def test_tokens():
    x, w = tall(random_floats((32, K), BF16, "cuda")), random_fp4("nvfp4", (8, K), "cuda")
    result = linear(x, w)
    for rows in ENDS:
        assert_linear_contract(result[rows], x[rows], w)


def test_output():
    x, w = tall(random_floats((32, 32), BF16, "cuda")), random_fp4("nvfp4", (K, 32), "cuda")
    result = linear(x, w)
    for rows in ENDS:
        assert_linear_contract(result[rows], x[rows], w)


def test_quantize():
    ends = random_floats((32, K), BF16, "cuda")
    ends[-1, -1] = 100  # the maximum is the very last element
    q, expected = quantize(tall(ends)), quantize_on_cpu(ends)
    for rows in ENDS:
        assert_same_bytes(q[rows], expected[rows])


def test_dequantize():
    q = tall_fp4("mxfp4")
    result = dequantize(q, BF16)
    for rows in ENDS:
        assert_equal(result[rows], oracle.decode(q[rows]).to(BF16))


def test_batch_above_65535_with_many_tokens():
    x, w = random_floats((65539, 33, 32), BF16, "cuda"), random_fp4("nvfp4", (65539, 8, 32), "cuda")
    assert_linear_contract(linear(x, w), x, w)
