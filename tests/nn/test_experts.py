"""`FP4Experts` as a module: what it holds, and what moves, casts and copies do to that."""

import copy
import io

import pytest
import torch
from operands import (
    BF16,
    FP16,
    FP32,
    assert_moe_contract,
    assert_same_bytes,
    each,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_global_scale,
    random_routing,
)

from fp4kit import FP4Experts, moe
from fp4kit.core.formats import FORMATS

pytestmark = pytest.mark.once_on_cpu

PROJECTIONS = "gate", "up", "down"


def make(device, format="nvfp4", **options):
    """The module, and its arguments."""
    stacks = random_experts(format, device, n=48, **options)
    biases = random_biases(*stacks)
    return FP4Experts(*stacks, **biases), stacks, biases


def inputs(device, dtype=BF16):
    return random_floats((4, 128), dtype, device), *random_routing((4,), device)


def assert_holds(module, stacks):
    for name, w in zip(PROJECTIONS, stacks, strict=True):
        held = getattr(module, name)
        assert_same_bytes(held.codes, w.codes)
        assert_same_bytes(held.scales.view(torch.uint8), w.scales.view(torch.uint8))
        assert_same_bytes(held.global_scale, w.global_scale)


def assert_same_layer(module, other, device):
    arguments = inputs(device)
    assert_same_bytes(module(*arguments), other(*arguments))


@each(
    "options",
    [{}, {"gating": "gpt-oss"}, {"swiglu_alpha": 2, "swiglu_limit": 1.5}, {"activations": "mxfp4"}],
)
def test_forward_is_moe(device, format, options):
    _, stacks, biases = make(device, format, scale_layout="cublas", code_layout="aiter")
    x, *routing = inputs(device)
    result = FP4Experts(*stacks, **biases, **options)(x, *routing)
    assert_moe_contract(result, x, *stacks, *routing, **biases, **options)
    assert_same_bytes(result, moe(x, *stacks, *routing, **biases, **options))


def test_views_are_not_copied(device):
    fused = random_fp4("nvfp4", (5, 128, 128), device, global_scale=random_global_scale((5, 128), device))
    stacks = fused[:, 0::2], fused[:, 1::2], random_fp4("nvfp4", (5, 48, 64), device)
    bias = random_floats((5, 128), BF16, device)
    module = FP4Experts(*stacks, up_bias=bias[:, 1::2]).to(device, BF16)
    pairs = [(module.up_bias, bias[:, 1::2])]
    for name, w in zip(PROJECTIONS, stacks, strict=True):
        held = getattr(module, name)
        pairs += (held.codes, w.codes), (held.scales, w.scales), (held.global_scale, w.global_scale)
    for held, given in pairs:
        assert (held.data_ptr(), held.stride()) == (given.data_ptr(), given.stride())


def test_only_given_tensors_are_held_and_only_biases_are_trained():
    bias = torch.nn.Parameter(torch.zeros(5, 72))
    module = FP4Experts(*random_experts("mxfp4", "cpu"), down_bias=bias)
    names = {f"{name}_{part}" for name in PROJECTIONS for part in ("codes", "scales")}
    assert set(module.state_dict()) == {*names, "down_bias"}
    assert [own is bias for own in module.parameters()] == [True]
    assert not module.requires_grad_(False)(*inputs("cpu")).requires_grad


@each("assign", [False, True])
def test_state_dict_round_trip(device, format, assign):
    module, other, file = make(device, format)[0], make(device, format)[0], io.BytesIO()
    torch.save(module.state_dict(), file)
    other(*inputs(device))  # nothing may be kept from the old weights
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    assert_same_layer(other, module, device)


def test_state_of_the_other_format_is_refused():
    module, other = (make("cpu", format, global_scale=None)[0] for format in ("nvfp4", "mxfp4"))
    with pytest.raises(RuntimeError, match="size mismatch for gate_scales"):
        module.load_state_dict(other.state_dict())


@each(
    "layout part", [({"scale_layout": "cublas"}, "cublas_scales"), ({"code_layout": "aiter"}, "aiter_codes")]
)
def test_state_in_another_layout_is_refused(layout, part):
    plain, shuffled = (
        FP4Experts(*random_experts("mxfp4", "cpu", k=128, inner=128, n=128, **own)) for own in ({}, layout)
    )
    assert [t.shape for t in plain.buffers()] == [t.shape for t in shuffled.buffers()]
    with pytest.raises(RuntimeError, match=f'Unexpected key.*"gate_{part}"'):
        plain.load_state_dict(shuffled.state_dict())


def test_codes_and_scales_load_by_their_bits_in_their_own_dtypes(format):
    module, other = make("cpu", format)[0], torch.nn.Sequential(make("cpu", format)[0])
    state = module.state_dict(prefix="0.")
    state["0.up_codes"] = module.up_codes.view(torch.float4_e2m1fn_x2)
    state["0.up_scales"] = module.up_scales.view(FORMATS[format].scale_dtype)
    other.load_state_dict(state)
    assert_same_layer(other[0], module, "cpu")
    assert state["0.up_scales"].dtype != torch.uint8


def test_scales_of_another_dtype_are_refused_before_anything_is_loaded():
    module, stacks, _ = make("cpu")
    kept, state = copy.deepcopy(stacks), make("cpu")[0].state_dict()
    with pytest.raises(TypeError, match="down_scales must"):
        module.load_state_dict(state | {"down_scales": state["down_scales"].float()})
    assert_holds(module, kept)


def test_placeholders_that_are_given_twice_load_apart():
    module, (gate, _, down), biases = make("cpu")
    gate, down, bias = copy.deepcopy((gate, down, biases["up_bias"]))
    down.global_scale = gate.global_scale
    other = FP4Experts(
        gate, gate, down, gate_bias=bias, up_bias=bias[:], down_bias=biases["down_bias"].clone()
    )
    other.load_state_dict(module.state_dict())
    assert_same_layer(other, module, "cpu")


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (lambda model: model.half(), FP16),
        (lambda model: model.float(), FP32),
        (lambda model: model.to(BF16), BF16),
        (lambda model: model.to(torch.zeros(1, dtype=FP16, device=model[0].gate.device)), FP16),
        (lambda model: model.double().float(), FP32),
    ],
    ids=["half", "float", "to_dtype", "to_tensor", "through_double"],
)
def test_a_cast_changes_only_the_biases(device, cast, dtype):
    module, stacks, biases = make(device)
    cast(torch.nn.Sequential(module))
    assert_holds(module, stacks)
    biases = {name: bias.to(dtype) for name, bias in biases.items()}
    for name, bias in biases.items():
        assert_same_bytes(getattr(module, name), bias)
    x, *routing = inputs(device, dtype)
    assert_moe_contract(module(x, *routing), x, *stacks, *routing, **biases)


def test_type_leaves_even_the_integers_alone():
    module, stacks, _ = make("cpu")
    assert module.type(FP16).gate_bias.dtype == FP16
    assert_holds(module, stacks)


def test_a_move_with_a_cast(device):
    module, stacks, _ = make("cpu")
    assert {buffer.device.type for buffer in module.to(device, FP16).buffers()} == {device}
    assert_holds(module, stacks)
    module.to("meta", BF16)
    assert {buffer.device.type for buffer in module.buffers()} == {"meta"}
    assert (module.up.global_scale.dtype, module.up_bias.dtype) == (FP32, BF16)


def test_a_deep_copy_shares_nothing(device):
    module, stacks, _ = make(device)
    twin = copy.deepcopy(module)
    assert_same_layer(twin, module, device)
    assert_holds(twin, stacks)
    assert not {held.data_ptr() for held in twin.buffers()} & {held.data_ptr() for held in module.buffers()}


def test_made_on_meta_and_loaded_later(device):
    module, empty = make(device, scale_layout="aiter")[0], make("meta", scale_layout="aiter")[0]
    result = empty(*inputs("meta"))
    assert (result.shape, result.dtype, result.device.type) == ((4, 48), BF16, "meta")
    empty.to_empty(device=device).load_state_dict(module.state_dict())
    assert_same_layer(empty, module, device)


def test_repr():
    stacks = random_experts("mxfp4", "cpu")
    assert repr(FP4Experts(*stacks)) == "FP4Experts(5 experts, 128 -> 64 -> 72, mxfp4, gating=swiglu)"
    quantizing = FP4Experts(*stacks, gating="gpt-oss", activations="nvfp4")
    assert repr(quantizing).endswith("gating=gpt-oss, activations=nvfp4)")
