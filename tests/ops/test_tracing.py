"""The ops under torch.compile, torch.export, fake tensors and autograd."""

import pytest
import torch
from operands import (
    BF16,
    FP32,
    SCALE_LAYOUTS,
    assert_linear_contract,
    assert_same_bytes,
    each,
    offsets_of,
    random_biases,
    random_experts,
    random_floats,
    random_fp4,
    random_routing,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fp4kit import FP4Experts, FP4Tensor, dequantize, grouped_linear, linear, moe, quantize, swiglu
from fp4kit.dispatch import routing

CPU = pytest.param("cpu", "aot_eager")
# Inductor compiles C++ for whatever torch computes round our operators, which takes seconds.
CPU_INDUCTOR = pytest.param("cpu", "inductor", marks=pytest.mark.slow)
CUDA = pytest.param("cuda", "inductor", marks=[pytest.mark.gpu, pytest.mark.heavy])
each_compiler = pytest.mark.parametrize(("device", "backend"), [CPU, CPU_INDUCTOR, CUDA])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # Inductor's pool of compiler processes would take longer to start than these graphs take.
    with torch._inductor.config.patch(compile_threads=1):
        yield


def every_op(x, w, bias, scale_layout="cublas"):
    global_scale = 0.01 if w.format == "nvfp4" else None
    q = quantize(x, w.format, global_scale=global_scale, scale_layout=scale_layout)
    hidden = swiglu(q, w, w, up_bias=bias)
    return (
        q,
        quantize(x, w.format),
        dequantize(q, BF16),
        hidden,
        linear(hidden, w, bias, out_dtype=FP32),
        linear(x, w, activations=w.format),
    )


def operands(format, device, m=5):
    w = random_fp4(format, (64, 64), device)
    return random_floats((m, 64), BF16, device), w, random_floats((64,), BF16, device)


def assert_same_results(actual, expected):
    for result, eager in zip(actual, expected, strict=True):
        assert_same_bytes(result, eager)


@each_compiler
def test_compiled_graph_gives_the_eager_bits(device, backend, format):
    compiled = torch.compile(every_op, backend=backend, fullgraph=True)
    for _ in range(2):
        arguments = operands(format, device)
        assert_same_results(compiled(*arguments), every_op(*arguments))


@each_compiler
def test_one_graph_serves_every_token_count(device, backend):
    def layer(x, w, bias):
        return linear(quantize(swiglu(x, w, w)), w, bias)

    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    x, w, bias = operands("nvfp4", device)
    torch._dynamo.mark_dynamic(x, 0)
    assert_same_bytes(compiled(x, w, bias), layer(x, w, bias))
    x = random_floats((70, 64), BF16, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bytes(compiled(x, w, bias), layer(x, w, bias))


@each_compiler
def test_tensor_built_and_output_filled_inside_the_graph(device, backend):
    def layer(x, codes, scales, global_scale, out):
        linear(x, FP4Tensor(codes, scales, "nvfp4", global_scale)[8:24], out=out)

    x, w, _ = operands("nvfp4", device)
    out = torch.full((5, 16), torch.nan, dtype=BF16, device=device)
    torch.compile(layer, backend=backend, fullgraph=True)(x, w.codes, w.scales, w.global_scale, out)
    assert_linear_contract(out, x, w[8:24])


def test_inductor_runs_a_matmul_on_the_cpu():
    """The graph has no kernel of Inductor's own, so this is quick enough for every tier."""
    x, w, bias = operands("nvfp4", "cpu")
    assert_linear_contract(torch.compile(linear, fullgraph=True)(x, w, bias), x, w, bias)


def test_export(device):
    class Layer(torch.nn.Module):
        def forward(self, x, w, bias):
            return every_op(x, w, bias)

    program = torch.export.export(Layer(), operands("nvfp4", device))
    arguments = operands("nvfp4", device)
    assert_same_results(program.module()(*arguments), every_op(*arguments))


@each("scale_layout", SCALE_LAYOUTS)
def test_fake_results_look_like_real_ones(device, format, scale_layout):
    def describe(results):
        return [(t.shape, t.stride(), t.dtype, t.device) for t in pytree.tree_leaves(results)]

    x, w, bias = operands(format, device)
    arguments = x.T.contiguous().T, w, bias
    with FakeTensorMode() as mode:
        fake = every_op(*pytree.tree_map(mode.from_tensor, arguments), scale_layout)
    assert describe(fake) == describe(every_op(*arguments, scale_layout))


def test_fake_arguments_are_checked():
    arguments = random_floats((5, 32), BF16, "cpu"), random_fp4("nvfp4", (8, 64), "cpu")
    with FakeTensorMode() as mode, pytest.raises(ValueError, match=r"^x must have shape"):
        linear(*pytree.tree_map(mode.from_tensor, arguments))


@each("forced", [None, *routing.NAMES])
def test_meta_tensors(forced):
    layer, inputs, arguments = Routed("meta"), routed_inputs("meta"), operands("nvfp4", "meta")
    with routing.use_backend(forced):
        assert [tuple(t.shape) for t in layer(*inputs)] == [(6, 72), (6, 72), (6, 64)]
        result = linear(*arguments, activations="mxfp4")
    assert (result.shape, result.dtype, result.device.type) == ((5, 64), BF16, "meta")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_work_without_autograd(device, mode):
    x, w, bias = operands("nvfp4", device)
    with mode():
        results = every_op(torch.nn.Parameter(x), w, torch.nn.Parameter(bias))
    assert_same_results(results, every_op(x, w, bias))
    assert not any(leaf.requires_grad for leaf in pytree.tree_leaves(results))


def test_quantizing_a_parameter_records_no_graph(device):
    q = quantize(torch.nn.Parameter(random_floats((8, 64), FP32, device)))
    assert not any(leaf.requires_grad for leaf in pytree.tree_leaves(q))


class Routed(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        stacks = random_experts("nvfp4", device)
        self.experts = FP4Experts(*stacks, **random_biases(*stacks), gating="gpt-oss")

    def forward(self, x, ids, weights, offsets):
        gate, up, down = self.experts.gate, self.experts.up, self.experts.down
        return (
            self.experts(x, ids, weights),
            moe(quantize(x), gate, up, down, ids, weights, activations="mxfp4", out_dtype=FP32),
            grouped_linear(x, gate, offsets, self.experts.gate_bias),
        )


def routed_inputs(device, m=6):
    offsets = offsets_of((m // 3, 0, m // 2, 0, 0), device)
    return random_floats((m, 128), BF16, device), *random_routing((m,), device), offsets


@each_compiler
def test_one_graph_serves_every_token_count_and_routing(device, backend):
    layer, arguments = Routed(device), routed_inputs(device)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for tensor in arguments[:3]:
        torch._dynamo.mark_dynamic(tensor, 0)
    assert_same_results(compiled(*arguments), layer(*arguments))
    for m in 2, 19:
        arguments = routed_inputs(device, m)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_results(compiled(*arguments), layer(*arguments))


@pytest.mark.once_on_cpu
def test_export_keeps_no_routing(device):
    layer, arguments = Routed(device), routed_inputs(device)
    program = torch.export.export(layer, (*routed_inputs(device)[:3], offsets_of((1,) * 5, device)))
    assert_same_results(program.module()(*arguments), layer(*arguments))


@pytest.mark.once_on_cpu
def test_routed_operators_pass_opcheck(device):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.name() in ("fp4kit::_moe", "fp4kit::_linear"):
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    layer, arguments = Routed(device), routed_inputs(device)
    with Recorder():
        layer(*arguments)
    assert len(calls) == 3
    for operator, args in calls:
        torch.library.opcheck(operator, args)
