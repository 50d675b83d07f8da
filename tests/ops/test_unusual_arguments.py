"""Arguments that are more than they seem: kernels see only bytes, and plans only signatures."""

from enum import StrEnum

import pytest
import torch
from operands import BF16, FP32, assert_equal, assert_same_bytes, each, random_floats, random_fp4
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from fp4kit import FP4Tensor, dequantize, linear, quantize

Name = StrEnum("Name", "nvfp4 mxfp4 floor ceil unknown")


def test_each_member_of_a_string_enum_means_its_own_value(device):
    x, w = random_floats((5, 64), BF16, device), random_fp4("nvfp4", (8, 64), device)
    for name in Name.nvfp4, Name.mxfp4:
        assert_same_bytes(quantize(x, name), quantize(x, name.value))
        assert_equal(linear(x, w, activations=name), linear(x, w, activations=name.value))
    for name in Name.floor, Name.ceil:
        assert_same_bytes(quantize(x, "mxfp4", rule=name), quantize(x, "mxfp4", rule=name.value))
    with pytest.raises(ValueError, match=r"^format"):
        quantize(x, Name.unknown)


def test_a_wrapped_bias_is_not_dropped(device):
    x, w = random_floats((3, 64), BF16, device), random_fp4("nvfp4", (8, 64), device)
    bias = random_floats((8,), BF16, device)
    expected = linear(x, w, bias)
    assert_equal(linear(x, w, TwoTensor(bias, bias.clone())).a, expected)


def lazily_negated(tensor):
    view = torch.complex(tensor, tensor).conj().imag
    assert view.is_neg()
    return view


def test_a_lazy_negation_counts(device):
    x, bias, w = (
        random_floats((3, 64), FP32, device),
        random_floats((8,), FP32, device),
        random_fp4("nvfp4", (8, 64), device),
    )
    assert_equal(linear(lazily_negated(x), w, lazily_negated(bias)), linear(-x, w, -bias))
    assert_same_bytes(quantize(lazily_negated(x)), quantize(-x))
    negated = FP4Tensor(w.codes, w.scales, "nvfp4", lazily_negated(w.global_scale))
    assert_equal(dequantize(negated), -dequantize(w))


@each("transform", ["vmap", "functionalize"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms_compute_and_check(device, transform):
    x, w = random_floats((2, 3, 64), FP32, device), random_fp4("nvfp4", (8, 64), device)
    transformed = getattr(torch.func, transform)(lambda tokens: linear(tokens, w))
    # vmap makes a call for each entry, and the order of a sum depends on the token count.
    expected = torch.stack([linear(entry, w) for entry in x]) if transform == "vmap" else linear(x, w)
    assert_equal(transformed(x), expected)
    with pytest.raises(TypeError, match=r"^x"):
        transformed(x.int())


def test_forward_mode_raises_rather_than_giving_zeros(device):
    x, w = random_floats((3, 64), FP32, device), random_fp4("nvfp4", (8, 64), device)
    with pytest.raises(NotImplementedError, match="no gradients"):
        torch.func.jvp(lambda tokens: linear(tokens, w), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no gradients"):
        linear(forward_ad.make_dual(x, x), w)


def test_a_trainable_global_scale_is_not_silently_frozen(device):
    x, w = random_floats((3, 64), FP32, device), random_fp4("nvfp4", (8, 64), device)
    w.global_scale.requires_grad_()
    for result in linear(x, w), dequantize(w):
        with pytest.raises(NotImplementedError, match="no gradients"):
            result.sum().backward()
