"""The benchmark of an MoE layer: its data, the routing of its timed calls, and its baselines."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from fp4kit import reference
from fp4kit.bench import machine, runner, timing
from fp4kit.bench.baselines import dense, epilogues, humming
from fp4kit.bench.cases import cases_of
from fp4kit.bench.operands import Operands
from fp4kit.bench.reports import report
from fp4kit.bench.runner import Layer
from fp4kit.bench.suites import Suite
from fp4kit.core.problems import GATINGS

CPU = torch.device("cpu")
GPT_OSS, QWEN = 0, 1


def case_of(model, tokens):
    return cases_of([Suite.MOE], [tokens])[model].shrunk()


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "time_wall_clock", lambda *args: timing.Timing(1.0))


def test_the_layers_are_laid_out_as_their_checkpoints():
    gpt_oss, qwen = (case_of(model, 16).workload(Operands(CPU)).problem for model in (GPT_OSS, QWEN))
    assert gpt_oss.up.w.codes.data_ptr() - gpt_oss.gate.w.codes.data_ptr() == gpt_oss.gate.w.codes.shape[2]
    assert gpt_oss.up.bias.stride(1) == 2
    assert qwen.up.w.codes.data_ptr() - qwen.gate.w.codes.data_ptr() == qwen.gate.w.codes[0].nbytes
    scales = torch.cat([part.w.global_scale[:, 0] for part in (qwen.gate, qwen.up, qwen.down)])
    assert len(scales.unique()) == 3 * 128
    assert [len(row.unique()) for row in qwen.ids] == [8] * 16
    torch.testing.assert_close(qwen.weights.sum(1), torch.ones(16))


@pytest.mark.parametrize(("model", "tokens"), [(GPT_OSS, 1), (GPT_OSS, 3), (QWEN, 1), (QWEN, 256)])
def test_timed_calls_have_the_same_loads_and_share_no_expert(model, tokens):
    workload = case_of(model, tokens).workload(Operands(CPU))
    layer, ids = Layer(workload.weights), workload.problem.ids
    calls, nbytes = layer.time(workload, lambda on_copy, nbytes: ([on_copy(i) for i in range(20)], nbytes))
    read = [call.args[3].codes[expert].data_ptr() for call in calls for expert in call.args[4].unique()]
    assert len(set(read)) == len(read) == 20 * len(ids.unique())
    assert torch.equal(calls[0].args[4], ids)
    for call in calls:
        assert torch.equal(*(each.unique(return_counts=True)[1].sort()[0] for each in (call.args[4], ids)))
    assert nbytes == timing.bytes_read(workload.problem, layer.nbytes)


@pytest.mark.usefixtures("untimed")
def test_the_floor_takes_the_active_experts_and_the_slots(monkeypatch):
    monkeypatch.setattr(machine, "has_floor", lambda device: True)
    monkeypatch.setattr(runner, "floor_us", lambda device, nbytes, flops, fp8: (nbytes, flops))
    case = case_of(QWEN, 1)
    weights = 8 * 3 * case.n * case.k
    assert runner.Runner(CPU, {}).measure(case).floor_us == (weights * 9 // 16, 2 * weights)


class MockHumming:
    """This mocks Humming's two types of GEMM, and gives down another BLOCK_M than gate and up."""

    def __init__(self, monkeypatch):
        self.broken = ()
        monkeypatch.setitem(sys.modules, "humming.forward", SimpleNamespace(humming_forward=self.forward))
        monkeypatch.setitem(sys.modules, "humming.ops", SimpleNamespace(process_input=self.process_input))
        monkeypatch.setattr(humming, "_layer", self.layer)
        monkeypatch.setattr(humming, "_choice", lambda n, kind, m: {"block_shape": [n // 32]})

    def layer(self, stack):
        bias = torch.zeros(stack.w.shape[:2]) if stack.bias is None else stack.bias
        state = {"weight": reference.dequantize(stack.w), "bias": bias}
        return SimpleNamespace(humming_config=stack.w.shape[1], state_dict=lambda: state)

    def forward(
        self, n, x, *, weight, bias, valid_shape_m, compute_config, tuning_config, top_k=1, **routing
    ):
        kind, ((_, _, tuning),) = json.loads(compute_config)["gemm_type"], json.loads(tuning_config)
        if kind in self.broken:
            raise ValueError("no kernel")
        if kind == "indexed":
            blocks = routing["sorted_ids"][: routing["num_tokens_padded"]].view(-1, tuning["block_shape"][0])
            runs = zip(routing["expert_ids"], (rows[rows < valid_shape_m] for rows in blocks), strict=True)
        else:
            runs = enumerate(itertools.starmap(torch.arange, itertools.pairwise(routing["expert_layout"])))
        y = torch.full((valid_shape_m, n), torch.nan)
        for expert, rows in runs:
            y[rows] = x[rows // top_k].float() @ weight[expert].T + bias[expert]
        return y

    def process_input(self, x, *, use_pdl, scatter_idx=None, activation_impl=None, **_):
        if scatter_idx is not None:
            return (x[scatter_idx.flatten().argsort() // scatter_idx.shape[1]],)
        names = {
            "fminf": torch.clamp_max,
            "fmaxf": torch.clamp_min,
            "__expf": torch.exp,
            "__fdividef": torch.div,
        }
        names["a"], names["b"] = x.chunk(2, 1)
        return (eval(activation_impl.replace("0f", "0").replace("2f", "2"), names),)


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(("model", "tokens"), [(GPT_OSS, 1), (GPT_OSS, 70), (QWEN, 5)])
def test_the_baselines_compute_the_layer(model, tokens, monkeypatch):
    MockHumming(monkeypatch)
    baselines = {"dense": dense.prepare, "humming": humming.prepare}
    result = runner.Runner(CPU, baselines).measure(case_of(model, tokens))
    assert result.failures == {}
    (saved,) = report.document([result], {})["cases"]
    assert len(saved["humming_settings"]) == 4


@pytest.mark.usefixtures("untimed")
def test_a_setting_that_fails_is_reported_and_the_others_go_on(monkeypatch):
    mock = MockHumming(monkeypatch)
    bench = runner.Runner(CPU, {"humming": humming.prepare})
    mock.broken = ["indexed"]
    result = bench.measure(case_of(GPT_OSS, 1))
    assert result.failures == dict.fromkeys(
        ("humming (indexed)", "humming (indexed, PDL)"), "ValueError: no kernel"
    )
    assert "humming" in result.timings
    mock.broken = humming._MOE_GEMM_TYPES
    result = bench.measure(case_of(GPT_OSS, 1))
    assert (list(result.failures), list(result.timings)) == (["humming"], [runner.OURS])


def test_humming_gets_its_fastest_setting():
    settings = {
        name: lambda us=us: timing.Timing(us, 10 * us) for name, us in {"a": 3, "b": 1, "c": 2}.items()
    }
    assert humming._best(settings) == timing.Timing(1, 10, {"a": 3, "b": 1, "c": 2})


@pytest.mark.once_on_cpu
@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("biased", [False, True])
def test_the_triton_epilogues_match_the_plain_ones(gating, biased, device, monkeypatch):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    kernels = epilogues.on(torch.device("cuda"))
    for name in ("_activate", "_weighted_sum") if device == "cpu" else ():
        monkeypatch.setattr(kernels, name, interpreter.InterpretedFunction(getattr(kernels, name).fn))
        monkeypatch.setattr(kernels.tl, "sigmoid", lambda x: 1 / (1 + kernels.tl.exp(-x)))
        monkeypatch.setattr(kernels.tl, "zeros", lambda shape, dtype: kernels.tl.full(shape, 0, dtype))
    y, weights = 5 * torch.randn(6, 2100, device=device), torch.rand(2, 3, device=device)
    ids = torch.randint(4, (2, 3), dtype=torch.int32, device=device)
    bias, positions = (
        (torch.randn(4, 2100, device=device), torch.randperm(6, device=device)) if biased else (None, None)
    )
    for step, arguments in (
        ("activate", (GATINGS[gating], bias, ids.flatten())),
        ("weighted_sum", (weights, positions, bias, ids)),
    ):
        torch.testing.assert_close(*(getattr(steps, step)(y, *arguments) for steps in (kernels, epilogues)))
