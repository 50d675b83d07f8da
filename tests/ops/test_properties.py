"""Combinations of options that the other tests take one at a time. The examples are the same on every run."""

import oracle
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from operands import (
    ARRANGEMENTS,
    FLOAT_DTYPES,
    SCALE_LAYOUTS,
    TOKEN_KINDS,
    arrange,
    assert_equal,
    assert_grouped_contract,
    assert_linear_contract,
    assert_moe_contract,
    assert_same_bytes,
    assert_swiglu_contract,
    guarded_output,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_tokens,
)

from fp4kit import dequantize, grouped_linear, linear, moe, quantize, swiglu

# Each example may need a kernel compiled.
quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)
dtypes = st.sampled_from(FLOAT_DTYPES)
arrangements = st.sampled_from(("contiguous", *ARRANGEMENTS))
products = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([(), (2,)]),
        "m": st.integers(1, 8) | st.integers(9, 150),
        "n": st.integers(1, 300),
        "k": st.integers(1, 20).map(lambda blocks: 32 * blocks),
        "kind": st.sampled_from(TOKEN_KINDS),
        "x_arrangement": arrangements,
        "scale_layout": st.sampled_from(SCALE_LAYOUTS),
        "bias_dtype": st.none() | dtypes,
    }
)


def any_floats(**bounds):
    return arrays("float32", (3, 64), elements=st.floats(width=32, **bounds)).map(torch.from_numpy)


def make_product(device, format, batch, m, n, k, kind, x_arrangement, scale_layout, bias_dtype):
    torch.manual_seed(0)  # for each example, so that shrinking can repeat a failure
    x = random_tokens(kind, (*batch, m, k), device)
    weights = [random_fp4(format, (*batch, n, k), device, scale_layout=scale_layout) for _ in range(2)]
    bias = bias_dtype and random_floats((*batch, n), bias_dtype, device)
    return arrange(x, x_arrangement) if kind in FLOAT_DTYPES else x, *weights, bias


@quick
@given(product=products, out_dtype=dtypes, arrangement=arrangements)
def test_linear_meets_the_contract(device, format, product, out_dtype, arrangement):
    x, w, _, bias = make_product(device, format, **product)
    with guarded_output((*x.shape[:-1], product["n"]), out_dtype, device, arrangement) as out:
        linear(x, w, bias, out_dtype=out_dtype, out=out)
    assert_linear_contract(out, x, w, bias)


@settings(quick, max_examples=8)
@given(product=products, out_dtype=dtypes)
def test_swiglu_meets_the_contract(device, format, product, out_dtype):
    x, gate, up, bias = make_product(device, format, **product)
    assert_swiglu_contract(swiglu(x, gate, up, gate_bias=bias, out_dtype=out_dtype), x, gate, up, bias)


@settings(quick, max_examples=8)
@given(product=products, cuts=st.lists(st.floats(0, 1), min_size=1, max_size=6), out_dtype=dtypes)
def test_grouped_linear_meets_the_contract(device, format, product, cuts, out_dtype):
    x, w, _, bias = make_product(device, format, **product | {"batch": (len(cuts),)})
    offsets = torch.tensor([round(cut * product["m"]) for cut in sorted(cuts)], dtype=torch.int32).to(device)
    result = grouped_linear(x[0], w, offsets, bias, out_dtype=out_dtype)
    assert_grouped_contract(result, x[0], w, offsets, bias)


@settings(quick, max_examples=10)
@given(
    slots=st.tuples(st.integers(1, 2) | st.integers(3, 40), st.integers(1, 4)),
    sizes=st.tuples(st.integers(1, 6), *[st.sampled_from(range(32, 224, 32))] * 2, st.integers(1, 150)),
    kind=st.sampled_from(TOKEN_KINDS),
    scale_layout=st.sampled_from(SCALE_LAYOUTS),
    bias_dtype=st.none() | dtypes,
    gating=st.sampled_from(["swiglu", "gpt-oss"]),
    activations=st.none() | st.sampled_from(["nvfp4", "mxfp4"]),
)
def test_moe_meets_the_contract(
    device, format, slots, sizes, kind, scale_layout, bias_dtype, gating, activations
):
    torch.manual_seed(0)
    stacks = random_experts(format, device, *sizes, scale_layout=scale_layout)
    routing = torch.randint(-1, sizes[0], slots).to(device), random_floats(slots, torch.float32, device)
    arguments = random_tokens(kind, (slots[0], sizes[1]), device), *stacks, *routing
    options = {"gating": gating, "activations": activations}
    options |= random_biases(*stacks, bias_dtype) if bias_dtype else {}
    assert_moe_contract(moe(*arguments, **options), *arguments, **options)


@settings(quick, max_examples=60)
@given(x=any_floats())
def test_quantize_follows_its_rule_for_any_floats(device, format, x):
    q, (codes, scales) = quantize(x.to(device), format), oracle.quantize(x, format)
    assert_same_bytes(q.scales.view(torch.uint8), scales)
    assert_same_bytes(q.codes, codes)


@settings(quick, max_examples=30)
@given(
    x=any_floats(min_value=-(2.0**120), max_value=2.0**120), rule=st.sampled_from(["even", "floor", "rceil"])
)
def test_mxfp4_values_survive_a_second_quantization(device, x, rule):
    once = dequantize(quantize(x.to(device), "mxfp4", rule=rule))
    assert_equal(dequantize(quantize(once, "mxfp4", rule=rule)), once)
