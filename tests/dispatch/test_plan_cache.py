"""What reaches a back end, and which calls share a plan."""

import weakref

import pytest
import torch
from operands import BF16, assert_equal, each, random_floats, random_fp4

from fp4kit import explain, linear, swiglu
from fp4kit.core.problems import Linear, Projection
from fp4kit.dispatch import guards, plan_cache, routing


@pytest.fixture
def planned(monkeypatch):
    """The problems that were planned."""
    problems = []

    def plan(router, problem):
        problems.append(problem)
        return router._on_reference(problem, "a test is watching")

    monkeypatch.setattr(plan_cache.linear, "_plans", {})
    monkeypatch.setattr(routing.Router, "plan", plan)
    return problems


def operands():
    return random_floats((3, 64), BF16, "cpu"), random_fp4("nvfp4", (8, 64), "cpu")


def test_layers_of_one_signature_share_a_plan(planned):
    for _ in range(3):
        linear(*operands())
    assert len(planned) == 1


def test_a_subclass_keeps_its_plan_behind_the_operator(planned):
    x, w = operands()
    for _ in range(2):
        assert isinstance(linear(x.as_subclass(Marked), w), Marked)
    assert len(planned) == 1


def test_changes_after_a_warm_call_are_seen():
    x, w = operands()
    expected = linear(x, w)
    w.global_scale = 2 * w.global_scale
    assert_equal(linear(x, w), 2 * expected)
    assert linear(x.requires_grad_(), w).requires_grad
    w.scales.data = w.scales[:4]
    with pytest.raises(ValueError, match=r"^scales must have shape"):
        linear(x.detach(), w)


def gated(x, w, **options):
    return swiglu(x, w, w, **options)


def compiled(x, w, **options):
    return torch.compile(linear, backend="aot_eager", fullgraph=True)(x, w, **options)


@each("op", [linear, gated, explain, compiled])
def test_each_value_of_allow_fp8_has_its_own_plan(planned, op):
    for options in {}, {"allow_fp8": False}, {"allow_fp8": True}, {}:
        op(*operands(), **options)
    assert [problem.prologue.allow_fp8 for problem in planned] == [False, True]


@each("op", [linear, gated, explain])
@each("value", [1, 0, None, "no"])
def test_allow_fp8_must_be_a_bool_even_after_a_good_call(op, value):
    op(*operands(), allow_fp8=bool(value))
    with pytest.raises(TypeError, match=r"^allow_fp8 must be True or False"):
        op(*operands(), allow_fp8=value)


class Marked(torch.Tensor):
    pass


def misaligned(tensor):
    return torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:].view(tensor.shape).copy_(tensor)


def spread(tensor):
    return torch.stack((tensor, tensor), -1)[..., 0]


TENSOR_CHANGES = {
    "copied": torch.clone,
    "misaligned": misaligned,
    "strided": spread,
    "shorter": lambda tensor: tensor[:2],
    "reshaped": lambda tensor: tensor.view(tensor.shape[::-1]),
    "one more axis": lambda tensor: tensor[None],
    "other dtype": lambda tensor: tensor.view(
        {1: torch.int8, 2: torch.float16, 4: torch.int32}[tensor.itemsize]
    ),
    "other device": lambda tensor: tensor.to("meta"),
    "negated": torch._neg_view,
    "trained": lambda tensor: tensor.clone().requires_grad_(tensor.itemsize > 1),
    "parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    "subclass": lambda tensor: tensor.as_subclass(Marked),
    "sparse": lambda tensor: torch.ones(tensor.shape).to_sparse(),
    "nested": lambda tensor: torch.nested.nested_tensor([tensor]),
    "absent": lambda tensor: None,
    "a number": lambda tensor: 1.0,
}


def full_problem():
    x, w = operands()
    w.scales, w.global_scale = w.scales.view(torch.uint8), torch.ones(8)
    return Linear(x, Projection(w, torch.ones(8)), out=torch.empty(3, 8, dtype=BF16))


def with_bias(problem, bias):
    return problem._replace(projection=Projection(problem.w, bias))


def outcome(find_plan, problem):
    try:
        return find_plan(problem)
    except (TypeError, ValueError, RuntimeError) as error:
        return repr(error)


def assert_the_signature_decides(problem):
    for _ in range(2):
        found = outcome(plan_cache.linear.eager_plan, problem)
        expected = outcome(plan_cache.linear._eager_plan_by_signature, problem)
        assert found == expected if isinstance(expected, str) else found is expected


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@each("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@each("change", list(TENSOR_CHANGES))
def test_a_guard_sees_every_change_to_a_tensor(planned, mode, change):
    for name in "x", "bias", "out", "codes", "scales", "global_scale":
        with mode():
            problem = full_problem()
            assert_the_signature_decides(problem)
            if name in problem._fields:
                problem = problem._replace(**{name: TENSOR_CHANGES[change](getattr(problem, name))})
            elif name == "bias":
                problem = with_bias(problem, TENSOR_CHANGES[change](problem.projection.bias))
            else:
                setattr(problem.w, name, TENSOR_CHANGES[change](getattr(problem.w, name)))
            assert_the_signature_decides(problem)


@each(
    "name value",
    [
        ("format", "mxfp4"),
        ("scale_layout", "cublas"),
        ("code_layout", "aiter"),
        ("activations", "mxfp4"),
        ("out_dtype", torch.float16),
        ("allow_fp8", True),
        ("allow_fp8", 0),
    ],
)
def test_a_guard_key_sees_every_change_to_an_option(planned, name, value):
    problem = full_problem()
    warm = outcome(plan_cache.linear.eager_plan, problem)
    if name in problem.prologue._fields:
        problem = problem._replace(prologue=problem.prologue._replace(**{name: value}))
    elif name in problem.epilogue._fields:
        problem = problem._replace(epilogue=problem.epilogue._replace(**{name: value}))
    else:
        setattr(problem.w, name, value)
    assert outcome(plan_cache.linear.eager_plan, problem) is not warm
    assert_the_signature_decides(problem)


def test_a_call_without_autograd_does_not_hide_a_later_gradient():
    x, w = operands()
    x.requires_grad_()
    with torch.no_grad():
        linear(x, w)
    assert linear(x, w).requires_grad


@each("op", [linear, gated])
def test_a_warm_call_needs_no_signature_even_with_one_tensor_twice(planned, monkeypatch, op):
    op(*operands())
    monkeypatch.setattr(plan_cache, "_signature", None)
    op(*operands())


def test_a_tensor_that_came_twice_may_be_two_different_ones_next(planned):
    problem = full_problem()
    twice = problem.w.global_scale
    for bias in twice, spread(twice), twice.half(), twice.clone():
        assert_the_signature_decides(with_bias(problem, bias))
    assert len(planned) == 3


@each("name", ["x", "codes", "scales", "global_scale"])
@each("offset", [0, 64])
@each("mode", [torch.no_grad, torch.enable_grad])
def test_a_freed_storage_is_refused_until_it_is_back(name, offset, mode):
    x, w = operands()
    tensor = x if name == "x" else getattr(w, name)
    flat = torch.empty(offset + tensor.nbytes, dtype=torch.uint8)
    tensor.data = flat[offset:].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    x.requires_grad_()
    with mode():
        expected, contents = linear(x, w), flat.clone()
        flat.untyped_storage().resize_(0)
        for op in linear, explain:
            with pytest.raises(ValueError, match="storage that was resized to 0"):
                op(x, w)
        flat.untyped_storage().resize_(len(contents))
        flat.copy_(contents)
        assert_equal(linear(x, w).detach(), expected.detach())


def test_weights_that_are_freed_before_the_backward_pass_are_refused():
    x, w = operands()
    w.codes = torch.cat((w.codes, w.codes))[8:]
    linear(x.requires_grad_(), w).sum().backward()
    result = linear(x, w).sum()
    w.codes.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage that was resized to 0"):
        result.backward()


def test_a_real_address_may_be_low(monkeypatch):
    x, w = operands()
    expected = linear(x, w)
    monkeypatch.setattr(guards, "LOW_ADDRESS", 1 << 64)
    assert_equal(linear(x, w), expected)
    assert_equal(linear(x[:1].expand(3, -1), w)[2], expected[0])


def test_the_cache_is_bounded(planned, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_ENTRIES", 20)
    _, w = operands()
    for pitch in range(64, 100):
        linear(torch.ones(3, pitch)[:, :64], w)
        entries = plan_cache.linear._plans.values()
        assert len(entries) <= 20
        assert all(len(entry) <= plan_cache._MAX_GUARDS for entry in entries if isinstance(entry, tuple))


@each("op", [linear, gated])
def test_the_cache_holds_no_tensor(monkeypatch, op):
    monkeypatch.setattr(plan_cache.linear, "_plans", {})
    x, w = operands()
    op(x, w)
    references = [weakref.ref(tensor) for tensor in (x, w.codes, w.scales, w.global_scale)]
    del x, w
    assert all(reference() is None for reference in references)
