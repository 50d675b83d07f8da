"""`activations="fp8"` in every op. The forced reference rounds on the CPU, and a GPU's kernels may."""

import contextlib
import math
from typing import NamedTuple

import fp8_oracle
import oracle
import pytest
import torch
from operands import (
    BF16,
    FLOAT_DTYPES,
    FP16,
    FP32,
    SHUFFLED_LAYOUTS,
    assert_equal,
    assert_fp8_contract,
    assert_fp8_moe_contract,
    assert_same_bytes,
    assert_within,
    constant_fp4,
    each,
    offsets_of,
    random_biases,
    random_bytes,
    random_experts,
    random_floats,
    random_fp4,
    random_global_scale,
    random_routing,
    runs_hopper_kernels,
)

import fp4kit
from fp4kit import FP4Tensor, explain, use_backend
from fp4kit.backends.common import composites
from fp4kit.core.plans import Explanation, Plan
from fp4kit.core.problems import Epilogue, Linear, MoE, Projection, Prologue
from fp4kit.reference import bounds

pytestmark = pytest.mark.once_on_cpu

FP8 = {"activations": "fp8"}
EXACT_ROUTE = "FP8 activations were asked for, but the exact route runs"
EXPERTS = 4
each_matmul = each("op", ["linear", "swiglu", "grouped_linear"])
each_op = each("op", ["linear", "swiglu", "grouped_linear", "moe"])


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    inner: int


@pytest.fixture
def sizes(device):
    """Hopper rounds only large matmuls. No size fills a tile, and the reference takes K in two steps."""
    with use_backend("reference") if device == "cpu" else contextlib.nullcontext():
        yield Sizes(37, 40, 1088, 96) if device == "cpu" else Sizes(1000, 2056, 3136, 1088)


def scale_byte(format, value):
    return oracle.SCALE_VALUES[format].tolist().index(value)


def arguments_of(op, x, sizes, weights, biased=False):
    """The positional and the keyword arguments of an op. `weights` makes an FP4Tensor of a given shape."""
    (m, k), n, device = x.shape, sizes.n, x.device

    def bias(*shape):
        return random_floats(shape, BF16, device) if biased else None

    if op == "linear":
        return (x, weights((n, k))), {"bias": bias(n)}
    if op == "swiglu":
        return (x, weights((n, k)), weights((n, k))), {"gate_bias": bias(n), "up_bias": bias(n)}
    if op == "grouped_linear":  # One group is empty, and the last token is in no group.
        offsets = offsets_of([m // 3, 0, m - m // 3 - 3, 2], device)
        return (x, weights((EXPERTS, n, k)), offsets), {"bias": bias(EXPERTS, n)}
    experts = [weights((EXPERTS, *shape)) for shape in ((sizes.inner, k), (sizes.inner, k), (n, sizes.inner))]
    routing = random_routing((m,), device, EXPERTS, top_k=2)
    return (x, *experts, *routing), random_biases(*experts) if biased else {}


def explained(op, arguments, **options):
    x, w, *rest = arguments
    names = {"swiglu": ["up"], "grouped_linear": ["offsets"], "moe": ["up", "down", "topk_ids"]}.get(op, [])
    return explain(x, w, **dict(zip(names, rest, strict=False)), **FP8, **options)


def checked(op, arguments, options, out_dtype=None, **data):
    """Runs the op, and holds its result to the standards of the route that it took.

    `data` has the options of `assert_fp8_contract` that describe the operands.
    """
    result = getattr(fp4kit, op)(*arguments, **options, **FP8, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or arguments[0].dtype)
    in_fp8 = explained(op, arguments, out_dtype=out_dtype).in_fp8
    if op == "moe":
        assert_fp8_moe_contract(result, in_fp8, *arguments, **options)
    else:
        assert_fp8_contract(result, in_fp8, op, *arguments, **options, **data)
    return result


def gaussian(shape, dtype, device):
    return torch.randn(shape).to(device, dtype)


def random_weights(format, device, **options):
    """By default the scales span two binades, and sums with Gaussian tokens are about 1."""
    options.setdefault("scale_bytes", range(0x68, 0x78) if format == "nvfp4" else range(133, 136))

    def weights(shape):
        global_scale = random_global_scale(shape[:-1], device) / 16
        return random_fp4(format, shape, device, global_scale=global_scale, **options)

    return weights


def random_call(op, format, sizes, device, dtype=BF16, biased=False):
    x = gaussian((sizes.m, sizes.k), dtype, device)
    return arguments_of(op, x, sizes, random_weights(format, device), biased)


@each_op
def test_these_tests_run_in_fp8(op, format, sizes, device):
    """The other tests accept the exact route, so they would prove little if it always ran."""
    explanation = explained(op, random_call(op, format, sizes, device)[0])
    assert explanation.in_fp8 == (device == "cpu" or runs_hopper_kernels()), explanation
    assert (EXACT_ROUTE in explanation.reason) != explanation.in_fp8


@each_op
@each("dtype out_dtype", [(BF16, None), (FP16, None), (FP32, None), (BF16, FP32), (FP32, BF16)])
def test_random_data(op, dtype, out_dtype, format, sizes, device):
    checked(op, *random_call(op, format, sizes, device, dtype, biased=dtype != FP32), out_dtype)


@each("scale_layout code_layout", SHUFFLED_LAYOUTS)
def test_vendors_layouts(scale_layout, code_layout, format, sizes, device):
    weights = random_weights(format, device, scale_layout=scale_layout, code_layout=code_layout)
    x = gaussian((sizes.m, sizes.k), BF16, device)
    checked("linear", (x, weights((sizes.n + 8, sizes.k))), {})


def test_a_batch_and_leading_axes(format, sizes, device):
    x, weights = gaussian((2, sizes.m, sizes.k), BF16, device), random_weights(format, device)
    checked("linear", (x, weights((2, sizes.n, sizes.k))), {})
    checked("linear", (x[:, 1:], weights((sizes.n, sizes.k))), {})


def test_gpt_oss_with_empty_slots(format, sizes, device):
    arguments, options = random_call("moe", format, sizes, device, biased=True)
    ids = arguments[4]
    ids[::5, 0], ids[3] = -1, -1
    assert not checked("moe", arguments, options | {"gating": "gpt-oss"})[3].any()


@each_op
def test_outliers_and_zeros(op, format, sizes, device):
    """Beside the largest outliers, the other elements of a token are subnormal in E4M3, or vanish."""
    arguments, options = random_call(op, format, sizes, device)
    x = arguments[0]
    for token in range(0, sizes.m, 3):
        x[token, -1 - token] = (-2.0) ** (token % 24)
    x[1], x[2, 1:] = 0, 0
    assert not checked(op, arguments, options, heavy_tailed=True)[1].any()


@each_matmul
@each("dtype exponent", [(BF16, -128), (BF16, -119), (BF16, 110), (FP32, -131), (FP32, 110), (FP16, -20)])
def test_subnormal_and_extreme_tokens(op, dtype, exponent, format, sizes, device):
    """Below 448 * 2^-126, a token has the smallest scale. The weights keep every sum well inside float32."""
    x = (gaussian((sizes.m, sizes.k), FP32, device).double() * 2.0**exponent).to(dtype)
    scale_bytes = range(0x70, 0x7F) if format == "nvfp4" else range(137, 141)
    global_scale = torch.tensor(1.5 * 2.0**-30 if exponent > 0 else 1.5, device=device)
    if exponent > 0:
        scale_bytes = range(1, 9) if format == "nvfp4" else range(117, 121)

    def weights(shape):
        return random_fp4(format, shape, device, scale_bytes=scale_bytes, global_scale=global_scale)

    arguments, options = arguments_of(op, x, sizes, weights)
    if op == "swiglu":  # Only up is extreme, since the product of two such sums would leave float32.
        gate = constant_fp4(format, (sizes.n, sizes.k), device, 0.0, 1.0)
        arguments, options = (x, gate, arguments[2]), {"gate_bias": torch.ones(sizes.n, device=device)}
    assert checked(op, arguments, options).any()


@each_matmul
@each("scale_bytes", [None, range(9), range(0x78, 0x7F), [0], [*range(0x80, 0x90), 0x7E], [1] * 99 + [0xFE]])
def test_extreme_nvfp4_scales(op, scale_bytes, sizes, device):
    """The scales are any, subnormal, the largest, zero or negative, or one dwarfs the rest of its row."""
    x = random_floats((sizes.m, sizes.k), BF16, device)
    checked(
        op,
        *arguments_of(op, x, sizes, random_weights("nvfp4", device, scale_bytes=scale_bytes)),
        heavy_tailed=True,
    )


@each("op", ["linear", "grouped_linear"])
@each("scale_bytes", [range(103, 127), range(1, 20), range(200, 226), range(90, 140)])
def test_extreme_mxfp4_scales(op, scale_bytes, sizes, device):
    """All but the first scales are too far from 1, or from each other, for Hopper's FP8 kernels."""
    x = random_floats((sizes.m, sizes.k), BF16, device) * 2.0 ** min(127 - max(scale_bytes), 90)

    def weights(shape):
        return random_fp4("mxfp4", shape, device, scale_bytes=scale_bytes)

    is_extreme = scale_bytes.start != 103
    checked(op, *arguments_of(op, x, sizes, weights), heavy_tailed=True, may_recompute=is_extreme)


@each_op
@each("value", [math.nan, math.inf, -math.inf])
def test_a_token_that_is_not_finite_spoils_only_itself(op, value, format, sizes, device):
    arguments, options = random_call(op, format, sizes, device)
    function, spoiled = getattr(fp4kit, op), [0, sizes.m // 2]
    expected = function(*arguments, **options, **FP8)
    arguments[0][spoiled, [sizes.k - 1, 5]] = value
    result = function(*arguments, **options, **FP8)
    if explained(op, arguments).in_fp8:
        assert result[spoiled].isnan().all()
    result[spoiled] = expected[spoiled]
    assert_same_bytes(result, expected)


@each_matmul
def test_a_nan_scale_spoils_only_its_row(op, format, sizes, device):
    arguments, options = random_call(op, format, sizes, device)
    arguments[1].scales.view(torch.uint8)[..., [3, -1], [0, -1]] = 0xFF
    result = checked(op, arguments, options)
    assert result[:-1].isnan().all(0).nonzero().flatten().tolist() == [3, sizes.n - 1]


@each_op
def test_no_token_depends_on_another(op, format, sizes, device):
    (x, *rest), options = random_call(op, format, sizes, device, biased=True)
    other = x.clone()
    other[1::3] *= 2.0**20
    other[2::3] = 0
    results = (getattr(fp4kit, op)(own, *rest, **options, **FP8)[::3] for own in (x, other))
    assert_same_bytes(*results)


def multiplied(operand, in_fp8):
    if not in_fp8:
        return oracle.decode(operand)
    is_tokens = isinstance(operand, torch.Tensor)
    return fp8_oracle.rounded_tokens(operand) if is_tokens else fp8_oracle.rounded_weights(operand)


def selecting(format, shape, device):
    """Weights of which each row has a single 1, so that its output is one of the token's elements."""
    nibbles = torch.zeros(shape, dtype=torch.uint8)
    nibbles[..., torch.arange(shape[-2]), torch.arange(shape[-2]) % shape[-1]] = 2
    return FP4Tensor(
        oracle.pack(nibbles).to(device), constant_fp4(format, shape, device, 1.0, 1.0).scales, format
    )


@each("dtype", FLOAT_DTYPES)
def test_each_element_of_a_token_is_rounded_to_the_defined_bits(dtype, format, sizes, device):
    """Elements reach far below the subnormals. The first tokens have the scale 1, and so many exact ties."""
    x = torch.randn(sizes.m, sizes.k) * 2.0 ** torch.randint(-20, 4, (sizes.m, sizes.k))
    x[:8] = torch.randint(-31, 32, (8, sizes.k)) * 2.0 ** torch.randint(-12, 4, (8, sizes.k))
    x[:8, -1] = 448
    x[8] *= 2.0**-5 * torch.finfo(dtype).max / x[8].abs().max()
    x, w = x.to(device, dtype), selecting(format, (sizes.k, sizes.k), device)
    expected = multiplied(x, explain(x, w, **FP8).in_fp8)
    assert_equal(fp4kit.linear(x, w, **FP8), expected.float().to(dtype))


def test_each_weight_is_rounded_to_the_defined_bits(format, sizes, device):
    """Each token has one element that is not 0. NVFP4's rows differ in their largest scales."""
    w = random_fp4(format, (sizes.n, sizes.k), device, global_scale=torch.tensor(0.25, device=device))
    if format == "nvfp4":
        largest = random_bytes((sizes.n, 1), range(1, 0x7F)).to(device)
        scales = w.scales.view(torch.uint8)
        scales.copy_(scales & 0x80 | (scales & 0x7F) % (largest + 1))
    else:  # Over so few binades, no kernel needs to rescale its sums.
        w.scales.view(torch.uint8).clamp_(min=120)
    x = 7 * torch.eye(sizes.k, dtype=BF16, device=device)
    expected = 7 * multiplied(w, explain(x, w, **FP8).in_fp8).T
    assert_equal(fp4kit.linear(x, w, **FP8), expected.to(BF16))


def small_integers(sizes, device):
    """Sparse tokens whose largest element is 28, so that their scale is 2^-4. FP8 makes 17 and 19 even."""
    x = torch.randint(-1, 2, (sizes.m, sizes.k)) * (torch.rand(sizes.m, sizes.k) < 200 / sizes.k)
    for value in 17, -19, 28:
        x[torch.arange(sizes.m), torch.randint(sizes.k, (sizes.m,))] = value
    return x.to(device, BF16)


def even_weights(format, shape, device):
    """They are integers up to 24, so sums with `small_integers` fit an FP8 accumulator's 14 bits."""
    scale_bytes = [scale_byte(format, 2.0), scale_byte(format, 4.0)]
    return random_fp4(format, shape, device, scale_bytes=scale_bytes, global_scale=None)


@each_matmul
@each("out_dtype", [BF16, FP32])
def test_small_integers_give_exact_results(op, out_dtype, format, sizes, device):
    x = small_integers(sizes, device)
    arguments, options = arguments_of(op, x, sizes, lambda shape: even_weights(format, shape, device))
    if op == "swiglu":  # The SiLU of 64 is 64 in float32.
        gate = constant_fp4(format, (sizes.n, sizes.k), device, 0.0, 1.0)
        arguments, options = (
            (x, gate, arguments[2]),
            {"gate_bias": torch.full((sizes.n,), 64.0, device=device)},
        )
    tokens = multiplied(x, explained(op, arguments, out_dtype=out_dtype).in_fp8)
    expected, _ = getattr(oracle, op)(tokens, *arguments[1:], **options)
    assert_equal(
        getattr(fp4kit, op)(*arguments, **options, **FP8, out_dtype=out_dtype), expected.to(out_dtype)
    )


def test_small_integers_give_an_exact_moe_layer(format, sizes, device):
    """Up's first output is a constant above the others, so the hidden values' scale is a power of two."""
    shape = EXPERTS, sizes.inner, sizes.k
    gate, up = constant_fp4(format, shape, device, 0.0, 1.0), even_weights(format, shape, device)
    up.codes[:, 0] = 0
    down = selecting(format, (EXPERTS, sizes.n, sizes.inner), device)
    options = {name: torch.zeros(sizes.inner, device=device) for name in ("gate_bias", "up_bias")}
    options["gate_bias"] += 64
    options["up_bias"][0] = 7 * 2**10
    ids, _ = random_routing((sizes.m,), device, EXPERTS, top_k=2)
    weights = torch.tensor([1, 0.5], device=device).expand(sizes.m, 2).contiguous()
    arguments = small_integers(sizes, device), gate, up, down, ids, weights
    routes = fp8_oracle.moe_routes(*arguments, **options)
    if device == "cpu":
        routes = routes[:1]
    elif not explained("moe", arguments).in_fp8:
        routes = [fp8_oracle.moe(fp8_oracle.UNROUNDED, fp8_oracle.UNROUNDED, *arguments, **options)[0]]
    result = fp4kit.moe(*arguments, **options, **FP8)
    assert any(torch.equal(result, route.to(BF16)) for route in routes)


@each_matmul
@each("small", [2.0**-3, 2.0**-10, 2.0**-14])
def test_errors_of_one_sign_meet_the_guarantee(op, small, format, sizes, device):
    """Every rounding goes down, and one large product leaves the accumulator few bits for the others."""
    x = torch.full((sizes.m, sizes.k), 256 * small * (1 + 2.0**-4), dtype=BF16, device=device)
    x[:, 0] = 448
    code, scale = (1.5, 1.375) if format == "nvfp4" else (1.5, 1.0)
    arguments, _ = arguments_of(op, x, sizes, lambda shape: constant_fp4(format, shape, device, code, scale))
    exact, error = getattr(fp8_oracle.GUARANTEE, op)(*arguments)
    result = getattr(fp4kit, op)(*arguments, **FP8)
    assert_within(result, exact, error)
    if small == 2.0**-3 and explained(op, arguments).in_fp8:
        assert (result[0] < 0.95 * exact[0]).all()


@each_op
def test_the_packages_bounds_are_the_oracles(op, format):
    sizes = Sizes(9, 24, 64, 32)
    (x, w, *rest), options = random_call(op, format, sizes, "cpu", FP32)
    prologue, epilogue = Prologue.of("fp8"), Epilogue(FP32)
    standards = {bounds.Standard.FP8_GUARANTEE: fp8_oracle.GUARANTEE}
    if op == "moe":
        problem = MoE(x, *map(Projection, (w, *rest[:2])), *rest[2:], prologue, epilogue)
    else:
        standards[bounds.Standard.FP8_OPERANDS] = fp8_oracle.ROUNDED
        up = Projection(*rest) if op == "swiglu" else None
        problem = Linear(x, Projection(w), up, prologue, epilogue, *rest * (op == "grouped_linear"))
    for ours, theirs in standards.items():
        found = bounds.expect(problem, standard=ours)
        if op == "moe":
            value, error = fp8_oracle.moe(theirs, theirs, x, w, *rest)
        else:
            value, error = getattr(theirs, op)(x, w, *rest, **options)
        torch.testing.assert_close(found.value, value, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(found.bound, error, rtol=0.01, atol=1e-30)


@each_op
def test_few_tokens_stay_exact_and_explain_says_so_once(op, format, device):
    with use_backend(None):
        arguments, options = random_call(op, format, Sizes(9, 40, 128, 64), device)
        explanation = explained(op, arguments)
        results = [getattr(fp4kit, op)(*arguments, **options, activations=own) for own in ("fp8", None)]
        assert EXACT_ROUTE not in explain(arguments[0], random_fp4(format, (8, 128), device)).reason
    assert not explanation.in_fp8
    assert explanation.reason.count(EXACT_ROUTE) == 1
    assert_same_bytes(*results)


@each_op
def test_the_reference_stays_exact_where_it_only_stands_in(op, format, monkeypatch):
    monkeypatch.setattr("fp4kit.dispatch.routing.usable", lambda device: [])
    for plans in fp4kit.dispatch.plan_cache.ALL:
        monkeypatch.setattr(plans, "_plans", {})
    with use_backend(None):
        arguments, options = random_call(op, format, Sizes(9, 40, 128, 64), "cpu")
        explanation = explained(op, arguments)
        checked(op, arguments, options)
    assert (explanation.backend, explanation.in_fp8) == ("reference", False)


@each("rounding", ["gate and up", "down", "neither"])
def test_a_layer_in_steps_is_in_fp8_if_either_matmul_is(rounding):
    def planner(step):
        is_matmul = isinstance(step, Linear)
        assert not is_matmul or step.prologue == Prologue(fp8_activations=True)
        in_fp8 = is_matmul and rounding == ("gate and up" if step.gated else "down")
        return Plan(None, Explanation("some", "kernel", "a reason", in_fp8=in_fp8))

    projections = map(Projection, random_experts("nvfp4", "cpu"))
    layer = MoE(torch.ones(2, 128), *projections, *random_routing((2,), "cpu"), Prologue.of("fp8"))
    assert composites.moe(layer, planner).explanation.in_fp8 == (rounding != "neither")


@each_op
def test_what_cannot_be_rounded_is_refused(op):
    (x, *rest), _ = random_call(op, "nvfp4", Sizes(9, 16, 32, 32), "cpu")
    with pytest.raises(ValueError, match=r"^activations must .* when x is already an FP4Tensor"):
        getattr(fp4kit, op)(random_fp4("nvfp4", x.shape, "cpu"), *rest, **FP8)
    with pytest.raises(ValueError, match=r"^activation_rule must be None for fp8"):
        getattr(fp4kit, op)(x, *rest, **FP8, activation_rule="even")


@each_op
def test_gradients_pass_straight_through(op, format, sizes, device):
    """The gated ops differentiate at their rounded sums, so their gradients are only near the exact ones."""
    (x, *rest), options = random_call(op, format, sizes, device)
    gradient = random_floats((sizes.m, sizes.n), BF16, device)

    def x_gradient(activations):
        leaf = x.clone().requires_grad_()
        getattr(fp4kit, op)(leaf, *rest, **options, activations=activations).backward(gradient)
        return leaf.grad.double()

    found, exact = x_gradient("fp8"), x_gradient(None)
    assert (found - exact).norm() <= (0.06 if op in ("swiglu", "moe") else 0) * exact.norm()


@each_op
def test_a_traced_call_keeps_the_option(op, sizes, device):
    (x, *rest), options = random_call(op, "nvfp4", sizes, device)

    def call(x):
        return getattr(fp4kit, op)(x, *rest, **options, **FP8)

    torch.compiler.reset()
    assert_same_bytes(torch.compile(call, backend="aot_eager", fullgraph=True)(x), call(x))
