"""Gated MLPs and q, k and v run fused, and only where that is right."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import torch
from blocks import MLP, Attention
from operands import BF16, assert_equal, each
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fp4kit import FP4Linear, quantize_model, use_backend
from fp4kit.nn import overrides

pytestmark = pytest.mark.once_on_cpu


def mlp_with(formula):
    """The formula is named as a method of the class, since one that was put there later is never fused."""
    formula.__code__ = formula.__code__.replace(co_qualname="Other.forward")
    return type("Other", (MLP,), {"forward": formula, "__module__": __name__})()


class OneProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(64, 192), nn.Linear(96, 64)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(up * F.silu(gate))


class UpFirst(OneProjection):
    def forward(self, x):
        up, gate = self.both(x).chunk(2, dim=-1)
        return self.down(up * F.silu(gate))


class GemmCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.name() == "fp4kit::_linear"
        return operator(*args, **kwargs or {})


def in_float64(original, model):
    """The original module, with the values of the model's layers."""
    dense = copy.deepcopy(original).to(next(model.buffers()).device, torch.float64).train(model.training)
    for name, layer in model.named_children():
        if isinstance(layer, FP4Linear):
            dense.get_submodule(name).weight.data = oracle.decode(layer.fp4_weight)
    return dense


def assert_right(original, model, gemms, inputs=1):
    xs = [torch.randn(2, 3, 64, device=next(model.buffers()).device) for _ in range(inputs)]
    with torch.no_grad():
        expected = in_float64(original, model)(*(x.double() for x in xs))
        torch.testing.assert_close(model(*xs).double(), expected, rtol=1e-4, atol=1e-4)
        with GemmCounter() as seen:
            model(*xs)
    assert seen.count == gemms


def quantized(original, device="cpu", *args, **options):
    return quantize_model(copy.deepcopy(original).to(device), *args, **options).eval()


@each(
    "make",
    [MLP, OneProjection, lambda: mlp_with(lambda m, x: m.down(m.up(x) * F.silu(m.gate(x))))],
)
def test_gated_mlps_call_swiglu(device, format, make):
    model = quantized(original := make(), device, format)
    assert isinstance(model, type(original))
    assert_right(original, model, gemms=2)


def test_the_halves_of_one_projection_keep_their_own_global_scales(device):
    model = quantized(original := OneProjection(), device)
    state = model.state_dict()
    state["both.global_scale"] = state["both.global_scale"] * torch.linspace(0.5, 2, 192, device=device)
    model.load_state_dict(state)
    assert_right(original, model, gemms=2)


@each(
    "formula",
    [
        lambda m, x: m.down(m.act(m.gate(x).clamp(max=0.1)) * m.up(x)),
        lambda m, x: m.down(m.act(m.gate(x)) * m.up(x)) * 2,
        lambda m, x: m.down(m.act(m.gate(x)) * m.up(x + 1)),
        lambda m, x: m.down(m.act(m.gate(x)) + m.up(x)),
        lambda m, x: m.down(m.act(m.gate(x)) * m.up(x) * (2 if x.shape[0] > 1 else 1)),
        lambda m, x: m.down(
            F.dropout(m.act(m.gate(x)) * m.up(x), 0.0) if m.training else m.act(m.gate(x)) * m.up(x)
        ),
        lambda m, x: m.down(m.act(m.gate(x)) * m.up(2 * x if isinstance(x, torch.Tensor) else x)),
        lambda m, x: setattr(m, "seen", True) or m.down(m.act(m.gate(x)) * m.up(x)),
    ],
)
def test_other_formulas_keep_their_forward(formula):
    assert_right(original := mlp_with(formula), quantized(original), gemms=3)


def test_a_setting_that_changes_later_counts():
    original = mlp_with(lambda m, x: m.down(m.act(m.gate(x)) * m.up(x if m.factor is None else m.factor * x)))
    model = quantized(original)
    model.factor = original.factor = 3
    assert_right(original, model, gemms=3)


def test_other_activations_and_orders_keep_their_forward():
    assert_right(original := MLP(activation=nn.GELU), quantized(original), gemms=3)
    assert_right(original := UpFirst(), quantized(original), gemms=2)


def test_an_mlp_follows_later_changes():
    original, seen = MLP(), []
    model = quantized(original)
    with model.up.register_forward_hook(lambda *_: seen.append(True)):
        assert_right(original, model, gemms=3)
    assert seen
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.zeros(64))
    assert model.gate in seen
    assert_right(original, model, gemms=2)
    model.act = original.act = nn.Tanh()
    assert_right(original, model, gemms=3)
    model.act = original.act = nn.SiLU()
    model.up = FP4Linear.from_linear(original.up, "mxfp4")
    assert_right(original, model, gemms=3)
    assert_right(original, quantized(original, exclude="gate"), gemms=2)


@each("bias", [False, True])
def test_q_k_and_v_share_a_launch(device, format, bias):
    model = quantized(original := Attention(bias), device, format)
    assert_right(original, model, gemms=1)
    assert len({layer.codes.untyped_storage().data_ptr() for layer in model.children()}) == 1
    assert_right(original, model, gemms=3, inputs=2)


class Scales(Attention):
    def forward(self, x):
        q = self.q_proj(x)
        x *= 2
        return torch.cat((q, self.k_proj(x), self.v_proj(x)), -1)


class WritesToAView(Attention):
    def forward(self, x):
        half = x[..., :32]
        q, k = self.q_proj(x), self.k_proj(x)
        half.data.zero_()
        return torch.cat((q, k, self.v_proj(x)), -1)


class AssignsToASlice(Attention):
    def forward(self, x):
        q = self.q_proj(x)
        if x.dim() > 1:
            x[..., :8] = 0
        return torch.cat((q, self.k_proj(x), self.v_proj(x)), -1)


class CallsAFunction(Attention):
    def forward(self, x):
        return torch.cat((self.q_proj(x), self.k_proj(x), self.v_proj(F.relu(x, True))), -1)


class GivesOut(Attention):
    def forward(self, x):
        return torch.cat((self.q_proj(x), self.k_proj(torch.neg(x, out=x)), self.v_proj(x)), -1)


@each("make", [Scales, WritesToAView, AssignsToASlice, CallsAFunction, GivesOut])
@each("mode", [torch.no_grad, torch.inference_mode])
def test_an_attention_may_change_its_input_between_projections(make, mode):
    model = quantized(original := make())
    dense = in_float64(original, model)
    with mode():
        x = torch.randn(3, 64)
        torch.testing.assert_close(model(x.clone()).double(), dense(x.double()), rtol=1e-4, atol=1e-4)


@each("make gemms", [(Attention, 1), (MLP, 2)])
def test_fusion_returns_when_a_forward_is_restored(make, gemms, monkeypatch):
    model, forward = quantized(original := make()), make.forward
    with monkeypatch.context() as patch:
        patch.setattr(make, "forward", functools.wraps(forward)(lambda self, x: 2 * forward(self, x)))
        model = pickle.loads(pickle.dumps(model))
        assert_right(original, model, gemms=3)
    assert_right(original, model, gemms)


@each("make gemms", [(Attention, 1), (MLP, 2)])
def test_fusion_is_traced_whole(make, gemms):
    torch.compiler.reset()
    model, x, graphs = quantized(make()), torch.randn(3, 64), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert_equal(compiled(x), model(x))
    assert sum("fp4kit._linear" in str(node.target) for node in graphs[0].graph.nodes) == gemms


def test_global_hooks_that_cannot_be_seen_switch_fusion_off(monkeypatch):
    model = quantized(MLP())
    monkeypatch.delattr(nn.modules.module, "_global_forward_hooks")
    assert overrides.is_watched(model.gate)


def test_nothing_outlives_the_call_of_an_attention():
    model, x = quantized(Attention()), torch.randn(3, 64)
    with torch.no_grad():
        model(x)
    x.zero_()
    assert_equal(model.k_proj(x), model.k_proj.bias.expand(3, -1))


@each(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.double().float(),
        lambda model: _reloaded(model, assign=False),
        lambda model: _reloaded(model, assign=True),
    ],
)
@each("make gemms", [(Attention, 1), (MLP, 2)])
def test_fusion_survives(device, change, make, gemms):
    model = quantized(original := make(), device)
    changed, x = change(model), torch.randn(3, 64, device=device)
    assert_right(original, changed, gemms)
    assert_equal(changed(x), model(x))


def _reloaded(model, assign):
    with torch.device("meta"):
        blank = quantize_model(type(model).__bases__[1]()).eval()
    if not assign:
        blank.to_empty(device=next(model.buffers()).device)
    blank.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    return blank


@pytest.mark.gpu
def test_fusion_survives_a_move(device):
    with use_backend(None):  # a GPU's may be forced, and the model starts and ends on the CPU
        model = quantized(original := Attention())
        assert_right(original, model.to(device), gemms=1)
        assert_right(original, model.cpu(), gemms=1)


def test_joined_layers_follow_later_changes():
    model = quantized(original := Attention())
    model.k_proj.global_scale *= 3
    model.v_proj.codes.zero_()
    assert_right(original, model, gemms=1)
    alone = FP4Linear.from_linear(original.k_proj)
    model.k_proj.load_state_dict(alone.state_dict())
    assert_right(original, model, gemms=1)
    alone.load_state_dict(model.k_proj.state_dict())
    model.v_proj.codes.data = model.k_proj.codes.clone()
    assert_right(original, model, gemms=3)
    assert_right(original, model.cpu(), gemms=1)
    model.k_proj = alone
    assert_right(original, model, gemms=3)
    assert_right(original, quantized(original, exclude="q_proj"), gemms=2)


def test_calibrated_layers_keep_their_own_scales():
    for original in Attention(), MLP():
        model = quantized(original, activations="nvfp4")
        for number, layer in enumerate(own for own in model.children() if isinstance(own, FP4Linear)):
            layer.activation_scale = torch.tensor(0.002 + 0.001 * number)
        x = torch.randn(3, 64)
        with torch.no_grad():
            assert_equal(model(x), type(original).forward(model, x))


@each("make", [Attention, MLP])
def test_gradients_pass_through(device, make):
    model, x = quantized(original := make(), device), torch.randn(3, 64, device=device, requires_grad=True)
    dense, exact = in_float64(original, model), x.detach().double().requires_grad_()
    model(x).square().sum().backward()
    dense(exact).square().sum().backward()
    biases = [(own, dense.get_parameter(name)) for name, own in model.named_parameters()]
    for got, expected in (x, exact), *biases:
        torch.testing.assert_close(got.grad.double(), expected.grad, rtol=1e-4, atol=1e-3)


def test_threads_share_a_model(device):
    model = quantized(Attention(), device).bfloat16()
    xs = [torch.randn(3, 64, device=device, dtype=BF16) for _ in range(200)]
    run = torch.no_grad()(lambda x: model(x))  # q, k and v share a launch only without gradients
    expected = list(map(run, xs))
    with ThreadPoolExecutor(4) as pool:
        assert_equal(torch.stack(list(pool.map(run, xs))), torch.stack(expected))


@each("make", [Attention, MLP])
def test_a_dropped_model_is_freed_at_once(make):
    model = quantized(make())
    gc.collect()
    gc.disable()
    try:
        with torch.no_grad():
            model(torch.randn(3, 64))
        codes = weakref.ref(next(model.buffers()))
        del model
        assert codes() is None
    finally:
        gc.enable()


def test_biases_stay_the_same_parameters():
    model = Attention()
    model.v_proj.bias = model.k_proj.bias.requires_grad_(False)
    before = list(map(id, (own.bias for own in model.children())))
    assert [id(own.bias) for own in quantize_model(model).children()] == before
