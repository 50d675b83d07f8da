"""What the CUDA kernels do differently off Hopper. An H100 rehearses it."""

import oracle
import pytest
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    assert_equal,
    assert_linear_contract,
    assert_swiglu_contract,
    each,
    guarded_output,
    random_floats,
    random_fp4,
    random_global_scale,
    random_tokens,
)

from fp4kit import FP4Tensor, dequantize, explain, linear, quantize, swiglu
from fp4kit.backends.cuda.heuristics import costs, gemv_config

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_allocations")]


@pytest.fixture(autouse=True, params=["sm_80", "sm_86", "sm_100"])
def _architecture(request, as_chip):
    as_chip(request.param)


@pytest.fixture
def force(monkeypatch):
    def install(split_k, m_blocks=1, streams=False):
        def choose(shape, gpu):
            # The smallest chips have no room to stream 16 tokens at once.
            fitting = (
                gemv_config.configure_gemv(shape, gpu, n, split_k, streams) for n in (m_blocks, m_blocks + 1)
            )
            return next(filter(None, fitting))

        monkeypatch.setattr(costs, "choose", choose)

    return install


@each("kind streams", [(BF16, False), (BF16, True), (FP16, False), (FP16, True), ("fp4", False)])
@each("m m_blocks k split_k", [(1, 1, 288, 2), (7, 2, 1344, 3), (16, 1, 4096, 16), (13, 1, 576, 1)])
def test_ctas_that_split_k(device, force, format, kind, streams, m, m_blocks, k, split_k):
    force(split_k, m_blocks, streams)
    x = random_tokens(format if kind == "fp4" else kind, (2, m, k), device)
    if kind == "fp4":
        x.global_scale = random_global_scale((2, m), device)
    gate, up = (random_fp4(format, (2, 42, k), device) for _ in range(2))
    bias = random_floats((2, 42), FP32, device)
    launches = explain(x, gate).launches
    assert len(launches) == 1 + (split_k > 1)
    assert all(launch.startswith(("gemv<", "gemv_reduce")) for launch in launches)
    with guarded_output((2, m, 42), FP32, device, "transposed") as out:
        assert_linear_contract(linear(x, gate, bias, out_dtype=FP32, out=out), x, gate, bias)
    assert_swiglu_contract(swiglu(x, gate, up, up_bias=bias), x, gate, up, None, bias)


@each("split_k streams", [(1, False), (3, False), (1, True), (3, True)])
@each("binades", [10, 60])
def test_mxfp4_scales_across_and_beyond_a_float16_window(device, force, split_k, streams, binades):
    """Each token picks one weight, so that no large one hides a small one's error."""
    force(split_k, streams=streams)
    w = random_fp4("mxfp4", (64, 768), device, scale_bytes=range(120 - binades, 121 + binades))
    w.scales.view(torch.uint8)[:, :2] = 120
    x = torch.eye(768, dtype=FP16, device=device)[70::50]
    assert f"STREAMS_X={streams:d}" in explain(x, w, out_dtype=FP32).launches[0]
    assert_equal(linear(x, w, out_dtype=FP32), (x.double() @ oracle.decode(w).T).float())


@each("kind", [BF16, FP16, "nvfp4"])
def test_every_e4m3_byte_with_every_code(device, kind):
    codes = oracle.pack(torch.arange(32, dtype=torch.uint8) % 16).expand(256, 16).contiguous()
    scales = torch.arange(256, dtype=torch.uint8)[:, None].expand(256, 2).contiguous()
    w, picks = FP4Tensor(codes, scales, "nvfp4").to(device), torch.eye(32, device=device)[:16]
    x = quantize(6 * picks, global_scale=1.0) if kind == "nvfp4" else picks.to(kind)
    assert explain(x, w).kernel == "gemv"
    assert_equal(linear(x, w, out_dtype=FP32), (oracle.decode(x) @ oracle.decode(w).T).float())
    assert_equal(dequantize(w), oracle.decode(w).float())


def test_every_e4m3_tie_of_a_scale(device):
    values = oracle.SCALE_VALUES["nvfp4"][:0x7F].float()
    ties = 6 * torch.cat(((values[1:] + values[:-1]) / 2, torch.tensor([464.0, 1e30])))
    amax = torch.cat((ties, ties * (1 + 2**-22), ties * (1 - 2**-22)))
    x = amax[:, None] * torch.linspace(-1, 1, 16)
    q, (codes, scales) = quantize(x.to(device), global_scale=1.0), oracle.quantize(x, "nvfp4", None, 1.0)
    assert_equal(q.scales.view(torch.uint8), scales)
    assert_equal(q.codes, codes)


@each("dtype", FLOAT_DTYPES)
def test_ties_signed_zeros_and_blocks_that_are_not_finite(device, format, dtype):
    x = (torch.randint(-48, 49, (64, 64)) / 8).to(dtype)
    x[0], x[1], x[2, 5], x[3, 40], x[4, 1:] = 0.0, -0.0, torch.nan, -torch.inf, -(2.0**-14)
    q, (codes, scales) = quantize(x.to(device), format), oracle.quantize(x, format)
    assert_equal(q.scales.view(torch.uint8), scales)
    assert_equal(q.codes, codes)


@each("dtype", FLOAT_DTYPES)
def test_x_quantized_in_the_matmul(device, dtype):
    x = (torch.randint(-60, 61, (9, 320)) / 8).to(dtype)
    x[1, 7] = torch.nan
    w, tokens = random_fp4("mxfp4", (32, 320), device), FP4Tensor(*oracle.quantize(x, "mxfp4"), "mxfp4")
    assert explain(x.to(device), w, activations="mxfp4").launches[0].startswith("gemv")
    assert_linear_contract(linear(x.to(device), w, activations="mxfp4"), tokens.to(device), w)
