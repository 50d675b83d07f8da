"""Gradients, against float64 autograd on the decoded weights."""

import oracle
import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_same_bytes,
    each,
    offsets_of,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fp4kit import grouped_linear, linear, moe, quantize, swiglu

pytestmark = pytest.mark.once_on_cpu


def gaussian(format, shape, device):
    return quantize(torch.randn(shape, device=device) / shape[-1] ** 0.5, format)


class Watching(TorchDispatchMode):
    """Under any mode, calls go through the operators, as they do when they are compiled."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def assert_gradients(ours, exact, *tensors):
    """Both functions take `tensors`. Recording the call must not change its result."""
    with torch.no_grad():
        unrecorded = ours(*tensors)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = ours(*leaves)
    assert_same_bytes(result.detach(), unrecorded)
    upstream = random_floats(result.shape, result.dtype, result.device)
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = torch.autograd.grad(exact(*doubles), doubles, upstream.double())
    # Each factor of a sum is rounded once, so its error is relative to the largest, not to the sum.
    share = max(4 * torch.finfo(result.dtype).eps, 1e-5)
    found = torch.autograd.grad(result, leaves, upstream)
    with Watching():
        found += torch.autograd.grad(ours(*leaves), leaves, upstream)
    for leaf, got, wanted in zip(2 * leaves, found, 2 * expected, strict=True):
        assert got.dtype == leaf.dtype
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=share * float(wanted.abs().max()))


def dense(x, w, bias):
    return x @ oracle.decode(w).mT + (bias.unsqueeze(-2) if bias.dim() == 2 else bias)


def dense_moe(x, stacks, ids, weights, biases, gating):
    alpha, limit, shift = oracle.GATINGS[gating]
    gate, up = (dense(x, w, bias) for w, bias in zip(stacks[:2], biases[:2], strict=True))
    gate = gate.clamp(max=limit)
    each_expert = dense(
        gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + shift), stacks[2], biases[2]
    )
    chosen = each_expert[ids.clamp(min=0), torch.arange(len(x), device=x.device)[:, None]]
    return (chosen * weights.masked_fill(ids < 0, 0)[..., None]).sum(1)


@each("dtype", [FP32, BF16, FP16])
@each("tokens", [(), (5,), (2, 35)])
def test_linear(device, format, dtype, tokens):
    w = random_fp4(format, (72, 128), device) if dtype != FP16 else gaussian(format, (72, 128), device)
    x, bias = random_floats((*tokens, 128), dtype, device), random_floats((72,), dtype, device)
    assert_gradients(lambda x, bias: linear(x, w, bias), lambda x, bias: dense(x, w, bias), x, bias)


@each("bias_shape", [(64,), (3, 64)])
def test_batched_and_shuffled(device, format, bias_shape):
    w = random_fp4(format, (3, 64, 128), device, scale_layout="cublas", code_layout="aiter")
    x, bias = random_floats((3, 5, 128), FP32, device), random_floats(bias_shape, FP32, device)
    assert_gradients(lambda x, bias: linear(x, w, bias), lambda x, bias: dense(x, w, bias), x, bias)


@each("dtype", [FP32, BF16])
def test_swiglu(device, format, dtype):
    gate, up = (gaussian(format, (72, 128), device) for _ in range(2))
    assert_gradients(
        lambda x, first, second: swiglu(x, gate, up, gate_bias=first, up_bias=second),
        lambda x, first, second: torch.nn.functional.silu(dense(x, gate, first)) * dense(x, up, second),
        *(random_floats(shape, dtype, device) for shape in ((2, 5, 128), (72,), (72,))),
    )


@each("bias_shape", [(72,), (4, 72)])
def test_grouped_linear_with_an_empty_group_and_unused_rows(device, format, bias_shape):
    w, offsets = random_fp4(format, (4, 72, 128), device), offsets_of((3, 0, 5, 1), device)

    def exact(x, bias):
        rows = dense(x, w, bias)[[0] * 3 + [2] * 5 + [3], range(9)]
        return torch.nn.functional.pad(rows, (0, 0, 0, 2))

    x, bias = random_floats((11, 128), FP32, device), random_floats(bias_shape, FP32, device)
    assert_gradients(lambda x, bias: grouped_linear(x, w, offsets, bias), exact, x, bias)


@each("dtype", [FP32, BF16])
@each("gating", list(oracle.GATINGS))
def test_moe_with_empty_and_repeated_slots(device, format, dtype, gating):
    stacks = [gaussian(format, shape, device) for shape in ((5, 64, 128), (5, 64, 128), (5, 72, 64))]
    biases, (ids, weights) = random_biases(*stacks, dtype), random_routing((6,), device)
    ids[0, 1], weights[0, 1], ids[1, 0] = -1, torch.nan, ids[1, 1]
    assert_gradients(
        lambda x, weights, *own: moe(
            x, *stacks, ids, weights, gating=gating, **dict(zip(biases, own, strict=True))
        ),
        lambda x, weights, *own: dense_moe(x, stacks, ids, weights, own, gating),
        random_floats((6, 128), dtype, device),
        weights,
        *biases.values(),
    )


@each("dtype", [FP32, BF16, FP16])
@each("tokens", [(), (3, 50)])
def test_moe_without_biases(device, format, dtype, tokens):
    """Without a bias in down, the routing weights' gradient comes from the hidden values."""
    stacks = [gaussian(format, shape, device) for shape in ((5, 64, 128), (5, 64, 128), (5, 72, 64))]
    ids, weights = random_routing(tokens, device)
    ids.view(-1)[1::7] = -1

    def exact(x, weights):
        rows = x.view(-1, 128), stacks, ids.view(-1, ids.shape[-1]), weights.view(-1, ids.shape[-1])
        return dense_moe(*rows, [x.new_zeros(1)] * 3, "swiglu").view(*tokens, 72)

    x = random_floats((*tokens, 128), dtype, device)
    assert_gradients(lambda x, weights: moe(x, *stacks, ids, weights), exact, x, weights)


@pytest.mark.gpu
def test_the_backward_pass_of_moe_repeats_its_bits_and_needs_neither_the_host_nor_dense_weights():
    stacks = [gaussian("nvfp4", (64, 512, 512), "cuda") for _ in range(3)]
    x, ids = random_floats((40, 512), BF16, "cuda"), torch.randint(64, (40, 4), device="cuda")
    leaves = x.requires_grad_(), torch.rand(40, 4, device="cuda", requires_grad=True)
    upstream = torch.randn_like(x)

    def step():
        return torch.autograd.grad(moe(x, *stacks, ids, leaves[1]), leaves, upstream)

    first, before = step(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < stacks[0].codes.nbytes
    for pair in zip(first, second, strict=True):
        assert_same_bytes(*pair)


def test_quantizing_the_tokens_counts_as_the_identity(device, format):
    w, x = gaussian(format, (72, 128), device), random_floats((5, 128), FP32, device)
    assert_gradients(lambda x: linear(x, w, activations=format), lambda x: x @ oracle.decode(w).T, x)


def test_fp4_tokens_leave_the_bias_its_gradient(device, format):
    x, w = gaussian(format, (5, 128), device), gaussian(format, (72, 128), device)
    bias = random_floats((72,), BF16, device)
    assert_gradients(lambda bias: linear(x, w, bias), lambda bias: dense(oracle.decode(x), w, bias), bias)


def test_no_tokens(device):
    stacks, x = random_experts("nvfp4", device), torch.zeros(0, 128, device=device, requires_grad=True)
    for result in linear(x, stacks[0][0]), moe(x, *stacks, *random_routing((0,), device)):
        assert torch.autograd.grad(result.sum(), x)[0].shape == (0, 128)


def test_linear_saves_neither_its_input_nor_dense_weights(device):
    w, x, saved = gaussian("nvfp4", (256, 128), device), random_floats((500, 128), BF16, device), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.nbytes) or tensor, lambda t: t
    ):
        linear(x.requires_grad_(), w)
    assert sum(saved) == w.codes.nbytes + w.scales.nbytes + 4


@each("tokens", [(), (5,), (2, 3, 7)])
def test_the_result_may_change_in_place_and_the_weights_may_not(device, tokens):
    w, x = gaussian("nvfp4", (48, 64), device), random_floats((*tokens, 64), FP32, device).requires_grad_()
    (doubled,) = torch.autograd.grad(linear(x, w).mul_(2).sum(), x)
    torch.testing.assert_close(doubled.double(), 2 * oracle.decode(w).sum(0).expand_as(x), rtol=0, atol=1e-4)
    result = linear(x, w)
    w.codes.view(torch.uint8).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def layer(op, device):
    """Returns tokens that need a gradient, a function of them, and the first weights that it reads."""
    stacks = [gaussian("nvfp4", shape, device) for shape in ((5, 64, 128), (5, 64, 128), (5, 72, 64))]
    x, routing = random_floats((6, 128), BF16, device).requires_grad_(), random_routing((6,), device)
    if op is moe:
        return x, lambda x: moe(x, *stacks, *routing), stacks[0]
    matrices = [stack[0] for stack in stacks[: 1 + (op is swiglu)]]
    return x, lambda x: op(x, *matrices), matrices[0]


def moved(tensor):
    """A copy with other strides and another alignment, as a hook that offloads may bring back."""
    return torch.stack((tensor, tensor), -1)[..., 1]


@each("op", [linear, swiglu, moe])
def test_checkpointing_offloading_and_autocast_keep_the_gradient(device, op):
    x, forward, _ = layer(op, device)
    (expected,) = torch.autograd.grad(forward(x).sum(), x)
    assert_same_bytes(torch.autograd.grad(checkpoint(forward, x, use_reentrant=False).sum(), x)[0], expected)
    with torch.autograd.graph.save_on_cpu():
        assert_same_bytes(torch.autograd.grad(forward(x).sum(), x)[0], expected)
    with torch.autocast(device, FP16):
        assert_same_bytes(torch.autograd.grad(forward(x).sum(), x)[0], expected)
    if op is linear:
        with torch.autograd.graph.saved_tensors_hooks(moved, lambda tensor: tensor):
            assert_same_bytes(torch.autograd.grad(forward(x).sum(), x)[0], expected)


@each("op", [linear, swiglu, moe])
def test_changed_weights_and_a_trained_global_scale_raise(device, op):
    x, forward, w = layer(op, device)
    result = forward(x)
    w.codes.view(torch.uint8).zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    w.global_scale = w.global_scale.clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="scales"):
        forward(x).sum().backward()


def test_a_second_order_raises(device):
    stacks, x = random_experts("nvfp4", device), random_floats((3, 128), FP32, device).requires_grad_()
    for result in linear(x, stacks[0][0]), moe(x, *stacks, *random_routing((3,), device)):
        with pytest.raises(NotImplementedError, match="second order"):
            torch.autograd.grad(result.square().sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.heavy
def test_operators_pass_opcheck_with_gradients(device):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "fp4kit":
                calls.setdefault((operator, tuple(own is None for own in args)), args)
            return operator(*args, **kwargs or {})

    stacks = [gaussian("nvfp4", shape, device) for shape in ((5, 64, 128), (5, 64, 128), (5, 72, 64))]
    x, bias = (random_floats(shape, BF16, device).requires_grad_() for shape in ((4, 128), (64,)))
    ids, weights = random_routing((4,), device)
    with Recorder():
        swiglu(x, stacks[0][0], stacks[1][0], up_bias=bias)
        moe(x, *stacks, ids, weights.requires_grad_(), gate_bias=bias)
        grouped_linear(x, stacks[0], offsets_of((1, 0, 2, 1, 0), device), bias)
        linear(x, stacks[0][0], bias).sum().backward()
    assert {operator.name() for operator, _ in calls} == {
        f"fp4kit::_{n}" for n in ("linear", "moe", "input_gradient")
    }
    for (operator, _), args in calls.items():
        torch.library.opcheck(operator, args)
