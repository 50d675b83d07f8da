"""The served operator and the pass that fuses SwiGLU into it. Neither needs vLLM."""

import itertools

import pytest
import torch
from operands import assert_equal
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import gelu, silu

import fp4kit
from fp4kit.integrations.vllm.fusion import FuseSwiGLU
from fp4kit.integrations.vllm.linear_op import OPERATOR, Arguments

N, K = 64, 32
FUSED = {
    "halves": lambda y: silu(y[..., :32]) * y[..., 32:],
    "with sigmoid": lambda y: (gate := y[:, :32]) * gate.sigmoid() * y[:, 32:],
    "after a view": lambda y: silu((z := y.view(1, -1, N))[..., :32]) * z[..., 32:],
}
LEFT_ALONE = {
    "up first": lambda y: silu(y[..., 32:]) * y[..., :32],
    "another activation": lambda y: gelu(y[..., :32]) * y[..., 32:],
    "interleaved": lambda y: silu(y[..., ::2]) * y[..., 1::2],
    "halves of the rows": lambda y: silu(y[:3]) * y[3:],
    "a narrower view": lambda y: silu((z := y.view(-1, 32))[..., :16]) * z[..., 16:],
    "a clamp": lambda y: silu(y[..., :32].clamp(max=0.5)) * y[..., 32:],
    "a shifted up": lambda y: silu(y[..., :32]) * (y[..., 32:] + 1),
    "a scaled gate": lambda y: (gate := y[:, :32]) * (1.702 * gate).sigmoid() * y[:, 32:],
    "another reader": lambda y: silu(y[..., :32]) * y[..., 32:] + y.sum(),
}


def arguments(format, dtype, tokens=6):
    """Gate and up have different global scales."""
    scales = torch.tensor([1e-3, 3e-3]).repeat_interleave(N // 2) if format == "nvfp4" else None
    w = fp4kit.quantize(torch.randn(N, K) / 4, format, global_scale=scales)
    x = torch.randn(tokens, K, dtype=dtype)
    codes, scales = w.codes.view(torch.uint8), w.scales.view(torch.uint8)
    call = Arguments(
        x, codes, scales, w.global_scale, torch.randn(N, dtype=dtype), None, None, None, 4, False
    )
    return call, x.double() @ fp4kit.dequantize(w).double().T + call.bias.double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUSED | LEFT_ALONE)
def test_only_swiglu_is_fused(name, dtype, format):
    activation = (FUSED | LEFT_ALONE)[name]
    call, product = arguments(format, dtype)
    graph = make_fx(lambda x: activation(OPERATOR(*call._replace(x=x))), select_decomp_table())(call.x)
    unfused = graph(call.x)
    FuseSwiGLU()(graph.graph)
    graph.recompile()
    (node,) = graph.graph.find_nodes(op="call_function", target=OPERATOR)
    assert Arguments(*node.args).gated == (name in FUSED)
    expected = activation(product).to(dtype) if name in FUSED else unfused
    torch.testing.assert_close(graph(call.x), expected)


@pytest.mark.parametrize("shape", [(0,), (4,), (9,), (2, 5)], ids=str)
def test_more_tokens_than_were_readied_go_in_parts(shape, format):
    call, product = arguments(format, torch.float32, torch.Size(shape).numel())
    call = call._replace(x=call.x.view(*shape, K))
    torch.testing.assert_close(OPERATOR(*call), product.float().view(*shape, N))


def test_calls_on_the_same_tensors_keep_their_own_options(device, format):
    call, _ = arguments(format, torch.bfloat16, tokens=300)
    call = Arguments(*(own.to(device) if isinstance(own, torch.Tensor) else own for own in call))
    w = fp4kit.FP4Tensor(call.codes, call.scales, format, call.row_scales)
    roundings = (None, None), ("fp8", None), ("mxfp4", None), ("mxfp4", "floor")
    for (activations, rule), bias in 2 * [*itertools.product(roundings, (call.bias, None))]:
        options = {"activations": activations, "activation_rule": rule}
        served = call._replace(bias=bias, max_tokens=300, **options)
        assert_equal(OPERATOR(*served), fp4kit.linear(call.x, w, bias, **options))
        gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2)
        gated = fp4kit.swiglu(call.x, w[:32], w[32:], gate_bias=gate_bias, up_bias=up_bias, **options)
        assert_equal(OPERATOR(*served._replace(gated=True)), gated)


@pytest.mark.parametrize("gated", [False, True])
def test_activations_are_quantized_by_their_rule(gated, format):
    call, _ = arguments(format, torch.float32)
    scale = torch.tensor(2e-3) if format == "nvfp4" else None
    x = fp4kit.dequantize(fp4kit.quantize(call.x, format, rule="mse", global_scale=scale))
    quantizing = call._replace(activations=format, activation_rule="mse", activation_scale=scale, gated=gated)
    expected = OPERATOR(*call._replace(x=x, gated=gated))
    torch.testing.assert_close(OPERATOR(*quantizing), expected, rtol=1e-4, atol=1e-4)
