"""aiter shuffles the scales of a stack [E, N, K] as one matrix [E * N, K], and so pads them once."""

from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from operands import (
    BF16,
    FP32,
    assert_equal,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    each,
    offsets_of,
    random_bytes,
    random_floats,
    random_fp4,
    random_global_scale,
    random_routing,
)
from safetensors.torch import load_file

from fp4kit import (
    FP4Experts,
    FP4Tensor,
    dequantize,
    explain,
    grouped_linear,
    layouts,
    linear,
    moe,
    quantize,
    swiglu,
)

# Experts and rows. At 2 x 224 and 2 x 200, padding each expert takes as many bytes as padding them once.
STACKS = [(3, 384), (3, 5760), (2, 256), (4, 32), (2, 224), (2, 200), (3, 48), (16, 48), (5, 7), (1, 40)]


def as_aiter(scales, fill=0x7F):
    """`e8m0_shuffle` of [E * N, K/32], by reshaping as aiter does, and not by the oracle's offsets."""
    matrix = scales.view(torch.uint8).flatten(0, -2).cpu().numpy()
    rows, columns = matrix.shape
    padded = np.pad(matrix, ((0, -rows % 256), (0, -columns % 8)), constant_values=fill)
    tiles = padded.reshape(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return torch.from_numpy(np.einsum("rabcde->rcebda", tiles).reshape(padded.shape)).to(scales.device)


def stack(shape, device, format="mxfp4"):
    """In the plain layout, and in aiter's with NaN for padding."""
    plain = random_fp4(format, shape, device)
    return plain, with_scales(plain, as_aiter(plain.scales, 0xFF))


def with_scales(q, scales):
    return FP4Tensor(q.codes, scales, q.format, q.global_scale, scale_layout="aiter")


def padded_separately(plain):
    return with_scales(plain, torch.stack([as_aiter(own, 0xFF) for own in plain.scales.view(torch.uint8)]))


@each("experts n", STACKS)
@each("columns", [8, 90])
def test_layouts_both_ways(experts, n, columns):
    plain = random_bytes((experts, n, columns))
    assert_same_bytes(layouts.to_aiter_scales(plain), as_aiter(plain))
    assert_same_bytes(layouts.from_aiter_scales(as_aiter(plain), experts * n, columns), plain.flatten(0, 1))


@each("experts n", [(2, 384), (4, 64), (16, 48)])
def test_a_stack_without_padding_may_keep_its_axes(device, experts, n):
    plain, shuffled = stack((experts, n, 256), device)
    scales = shuffled.scales.view(experts, n, 8)
    assert_equal(dequantize(with_scales(plain, scales)), oracle.decode(plain).float())
    assert_same_bytes(layouts.from_aiter_scales(scales, n, 8), plain.scales.view(torch.uint8))


@each("experts n", STACKS)
def test_quantize_writes_it(device, format, experts, n):
    x = random_floats((n, experts, 96), BF16, "cpu").transpose(0, 1)
    global_scale = random_global_scale((experts, 1), "cpu") if format == "nvfp4" else None
    codes, scales = oracle.quantize(x, format, None, global_scale)
    given = None if global_scale is None else global_scale.to(device)
    q = quantize(x.to(device), format, global_scale=given, scale_layout="aiter")
    assert_equal(q.codes, codes)
    assert_equal(q.scales.view(torch.uint8), as_aiter(scales))
    assert q.global_scale is given


@each("experts n", STACKS)
def test_every_op_reads_it(device, format, experts, n):
    (plain, w), (plain_up, up) = (stack((experts, n, 96), device, format) for _ in range(2))
    assert_equal(dequantize(w), oracle.decode(plain).float())
    plain_x, x = stack((experts, 3, 96), device, format)
    assert_linear_contract(linear(x, w, out_dtype=FP32), plain_x, plain)
    x = random_floats((experts, 3, 96), BF16, device)
    assert_swiglu_contract(swiglu(x, w, up), x, plain, plain_up)
    x, offsets = x.flatten(0, 1), offsets_of((3,) * experts, device)
    assert_grouped_contract(grouped_linear(x, w, offsets), x, plain, offsets)


@each("tokens", [1, 35])
@each("inner hidden", [(192, 384), (96, 80)])
def test_moe_on_the_halves_of_one_stack(device, tokens, inner, hidden):
    plain, both = stack((5, 2 * inner, 128), device)
    plain_down, down = stack((5, hidden, inner), device)
    x, routing = random_floats((tokens, 128), BF16, device), random_routing((tokens,), device)
    result = moe(x, both[:, :inner], both[:, inner:], down, *routing)
    assert_moe_contract(result, x, plain[:, :inner], plain[:, inner:], plain_down, *routing)


@each("experts n", STACKS)
def test_indexing(experts, n):
    plain, w = stack((experts, n, 96), "cpu")
    for index in experts - 1, np.s_[1:], np.s_[::2], [0, 0], np.s_[:, :5], np.s_[0, n // 64 * 32 :], None:
        assert_equal(dequantize(w[index]), oracle.decode(plain[index]).float())


@each("n", [384, 5760])
def test_whole_tiles_are_read_where_they_lie(device, n):
    _, w = stack((3, n, 64), device)
    assert w[2].scales.data_ptr() == w.scales[2 * n].data_ptr()
    assert "copy" not in str(explain(random_floats((3, 1, 64), BF16, device), w))


@each("experts n", STACKS)
def test_experts_that_were_padded_separately_keep_their_values(device, experts, n):
    plain = random_fp4("mxfp4", (experts, n, 96), device)
    assert_equal(dequantize(padded_separately(plain)), oracle.decode(plain).float())


def test_a_shape_that_could_be_either_is_refused():
    for n, shape in (224, (-1,)), (224, (2, -1)), (200, (-1, 16)), (96, (2, -1, 8)):
        plain, w = stack((2, n, 64), "cpu")
        with pytest.raises(ValueError, match=r"^scales in the aiter layout must have shape .* either"):
            with_scales(plain, w.scales.view(shape))


FORMS = {
    "once": lambda plain: with_scales(plain, as_aiter(plain.scales)),
    "separately": padded_separately,
    "sliced": lambda plain: padded_separately(plain)[:, :],
}


@each("saved", list(FORMS))
@each("held", list(FORMS))
@each("assign", [False, True])
@each("inner hidden", [(384, 64), (224, 200)])
def test_a_module_loads_a_state_in_any_form(saved, held, assign, inner, hidden):
    shapes = (2, inner, 64), (2, inner, 64), (2, hidden, inner)
    plain, others = ([random_fp4("mxfp4", shape, "cpu") for shape in shapes] for _ in range(2))
    module = FP4Experts(*map(FORMS[held], others))
    module.load_state_dict(FP4Experts(*map(FORMS[saved], plain)).state_dict(), assign=assign)
    for w, expected in zip((module.gate, module.up, module.down), plain, strict=True):
        assert_equal(dequantize(w), oracle.decode(expected).float())


@each("assign", [False, True])
def test_a_state_from_the_first_release(assign):
    """That release wrote the state of this module, and beside it the values that it gave its weights."""
    state = load_file(Path(__file__).parents[1] / "data" / "stored" / "0.1.0" / "experts_aiter.safetensors")
    values = [state.pop(f"{role}_values") for role in ("gate", "up", "down")]
    with torch.device("meta" if assign else "cpu"):
        module = FP4Experts(
            *(quantize(torch.randn(own.shape), "mxfp4", scale_layout="aiter") for own in values)
        )
    assert state["gate_aiter_scales"].shape != module.gate.scales.shape
    module.load_state_dict(state, assign=assign)
    for w, expected in zip((module.gate, module.up, module.down), values, strict=True):
        assert_equal(dequantize(w, BF16), expected)
