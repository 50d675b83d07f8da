"""Sizes and strides beyond 32-bit offsets. The oracle checks the first and last rows."""

import oracle
import pytest
import torch
from operands import (
    BF16,
    assert_equal,
    assert_linear_contract,
    assert_same_bytes,
    each_route,
    few_and_many_tokens,
    quantize_on_cpu,
    random_floats,
    random_fp4,
)

from fp4kit import FP4Tensor, dequantize, linear, quantize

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
