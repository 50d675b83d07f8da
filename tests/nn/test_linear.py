import copy
import io

import oracle
import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_equal,
    assert_linear_contract,
    assert_same_bytes,
    each,
    random_floats,
    random_fp4,
)
from safetensors.torch import load, save

from fp4kit import FP4Linear, FP4Tensor, quantize

pytestmark = pytest.mark.once_on_cpu


def make(device, format="nvfp4", **options):
    w, bias = random_fp4(format, (72, 128), device), random_floats((72,), FP32, device)
    return FP4Linear(w, bias, **options), w, bias


def tokens(device, dtype=BF16, count=5):
    return random_floats((count, 128), dtype, device)


def test_it_is_linear(device, format):
    (layer, w, bias), x = make(device, format), tokens(device)
    assert_linear_contract(layer(x), x, w, bias)
    assert_linear_contract(layer(input=quantize(x)), quantize(x), w, bias)
    assert layer.codes.data_ptr() == w.codes.data_ptr()
    assert repr(layer) == f"FP4Linear(in_features=128, out_features=72, bias=True, {format})"


def test_a_calibrated_scale_is_used_only_for_nvfp4_activations(device):
    scale, x = torch.tensor(0.003, device=device), tokens(device, FP32)
    layer, w, bias = make(device, activation_scale=scale)
    assert_linear_contract(layer(x), x, w, bias)
    layer.activations = "nvfp4"
    rounded = FP4Tensor(*oracle.quantize(x, "nvfp4", global_scale=scale), "nvfp4", 0.003).to(device)
    assert_linear_contract(layer(x), rounded, w, bias)
    result = layer(x.requires_grad_())
    assert_linear_contract(result, rounded, w, bias)
    result.sum().backward()
    exact = oracle.decode(w).sum(0).expand_as(x)
    torch.testing.assert_close(x.grad.double(), exact, rtol=0, atol=1e-5 * float(exact.abs().max()))
    assert_equal(layer.bias.grad, torch.full((72,), 5.0))


@each("cast", [torch.nn.Module.half, torch.nn.Module.bfloat16, lambda module: module.type(FP16)])
def test_a_cast_changes_only_the_bias(device, cast):
    layer, w, _ = make(device, activation_scale=torch.tensor(0.003, device=device))
    cast(layer)
    assert_same_bytes(layer.fp4_weight.scales, w.scales.view(torch.uint8))
    assert_same_bytes(layer.global_scale, w.global_scale)
    assert_equal(layer.activation_scale, torch.tensor(0.003))
    assert layer.bias.dtype == layer.weight.dtype != FP32


@each("assign", [False, True])
def test_made_on_meta_and_loaded_from_safetensors(device, format, assign):
    (layer, _, _), x = make(device, format), tokens(device)
    blank = FP4Linear.from_linear(torch.nn.Linear(128, 72, device="meta"), format)
    assert blank(x.to("meta")).shape == (5, 72)
    if not assign:
        blank.to_empty(device=device)
    blank.load_state_dict(load(save(layer.state_dict())), assign=assign)
    assert_same_bytes(blank.to(device)(x), layer(x))


def test_copies_are_independent(device):
    (layer, _, _), x, file = make(device), tokens(device), io.BytesIO()
    expected = layer(x)
    torch.save(layer, file)
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer.codes.zero_()
    for own in copies:
        assert_same_bytes(own(x), expected)


@each("dtype", [BF16, FP16])
def test_autocast(device, dtype):
    (layer, w, bias), x = make(device), tokens(device, FP32).requires_grad_()
    with torch.autocast(device, dtype):
        result = layer(x)
    assert result.dtype == dtype
    assert_linear_contract(result, x.to(dtype), w, bias)
    result.sum().backward()
    assert x.grad.dtype == layer.bias.grad.dtype == FP32


@pytest.mark.heavy
@each("activations", [None, "nvfp4"])
def test_one_compiled_graph_trains_at_every_batch(device, activations):
    torch.compiler.reset()
    layer, _, _ = make(device, activations=activations, activation_scale=torch.tensor(0.003, device=device))
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for count in 5, 2, 40:
        x = tokens(device, count=count).requires_grad_()
        with torch.compiler.set_stance("default" if count == 5 else "fail_on_recompile"):
            results = compiled(x), layer(x)
        assert_equal(*results)
        for got, expected in zip(
            *(torch.autograd.grad(own.sum(), (x, layer.bias)) for own in results), strict=True
        ):
            assert_equal(got, expected)


@each("mode", [torch.enable_grad, torch.inference_mode])
def test_weight_reads_as_dense_and_holds_no_memory(device, mode):
    (layer, w, _), x = make(device), tokens(device, FP32)
    with mode():
        for read in (
            lambda weight: weight.T.reshape(-1, 8)[3:],
            lambda weight: weight.view(2, 36, 128).split(20, dim=1)[1].contiguous(),
            lambda weight: weight.to(BF16),
            copy.deepcopy,
            lambda weight: torch.tensor(weight[1, 2:5].tolist()),
        ):
            assert_equal(read(layer.weight) + 0, read(oracle.decode(w).float()))
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device) == ((72, 128), FP32, w.device)
    assert_equal(layer.weight.T + 0, oracle.decode(w).float().T)
    assert_linear_contract(torch.nn.functional.linear(x, layer.weight), x, w)
    assert set(layer.state_dict()) == {"codes", "scales", "global_scale", "bias"}


@each(
    "write",
    [
        lambda weight: weight.data.add_(1),
        lambda weight: weight.copy_(weight + 1),
        lambda weight: setattr(weight, "data", weight + 1),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: weight[0].zero_(),
        lambda weight: weight.data.t()[2:].mul_(2),
        lambda weight: weight.chunk(2)[1].zero_(),
        lambda weight: torch.add(weight, 1, out=weight),
        lambda weight: torch.nn.init.normal_(weight),
    ],
)
def test_a_write_to_the_weight_raises_rather_than_being_lost(write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(make("cpu")[0].weight)


def test_the_weights_array_is_read_only_too():
    with pytest.raises(ValueError, match="read-only"):
        make("cpu")[0].weight.numpy()[:] = 0


def test_bad_arguments_are_named():
    w = random_fp4("nvfp4", (8, 48), "cpu")
    for error, message, arguments, options in (
        (TypeError, "weight must be an FP4Tensor", (128, 72), {}),
        (ValueError, r"weight must have shape \[N, K\]", (w[None],), {}),
        (ValueError, "bias must have one entry", (w, torch.zeros(9)), {}),
        (ValueError, "multiple of the mxfp4 block", (w,), {"activations": "mxfp4"}),
        (TypeError, "activation_scale must be a torch.Tensor", (w,), {"activation_scale": "1"}),
        (ValueError, r"activation_scale must have shape \(\)", (w,), {"activation_scale": torch.ones(8)}),
    ):
        with pytest.raises(error, match=message):
            FP4Linear(*arguments, **options)
