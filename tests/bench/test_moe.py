"""The benchmark of an MoE layer: its data, the routing of its timed calls, and its baselines."""

import itertools
import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fp4kit import reference
from fp4kit.bench import machine, model_layers, moe, runner, timing, verification
from fp4kit.bench.baselines import dense, epilogues, humming
from fp4kit.bench.cases import cases_of
from fp4kit.bench.operands import BlankOperands, Operands
from fp4kit.bench.reports import report
from fp4kit.bench.runner import OURS, Layer, Result
from fp4kit.bench.suites import Routing, Suite
from fp4kit.core.problems import GATINGS
from fp4kit.ops import functional
from fp4kit.reference import bounds

CPU = torch.device("cpu")
GPT_OSS, QWEN, CLAMPED = "gpt-oss-20b", "Qwen3-30B-A3B", "DeepSeek-V4-Flash/TP4"


def case_of(model, tokens, routing=Routing.EVEN, suite=Suite.MOE):
    (case,) = (case for case in cases_of([suite], [tokens]) if (case.layer, case.routing) == (model, routing))
    return case.shrunk()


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


def test_a_share_is_the_whole_layer_cut_as_in_the_vllm_plugin():
    shares = [name for name in model_layers.MOE if "/TP" in name]
    assert len(shares) == 4
    for name in shares:
        model, ranks = name.split("/TP")
        whole = model_layers.MOE[model]
        assert model_layers.MOE[name] == whole._replace(inner=32 * -(-whole.inner // (32 * int(ranks))))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_experts_all_differ_though_few_rows_are_quantized(format, monkeypatch):
    quantize, shapes = reference.quantize, []
    monkeypatch.setattr(
        reference,
        "quantize",
        lambda x, *rest, **options: shapes.append(x.shape) or quantize(x, *rest, **options),
    )
    w = moe.matrices(Operands(CPU), format, 128, 2, 64, 64)
    assert shapes == [(4096, 64)]
    for part in w.codes, w.scales:
        assert len(part.view(torch.uint8).view(256, -1).unique(dim=0)) == 256


def test_skewed_routing_is_seeded_and_follows_zipfs_law():
    def ids(routing):
        return case_of(QWEN, 8192, routing).workload(BlankOperands(CPU)).problem.ids

    skewed = ids(Routing.SKEWED)
    assert torch.equal(skewed, ids(Routing.SKEWED))
    assert skewed.sort().values.diff().min() > 0
    law = torch.arange(1, 129) ** -0.7
    first_choices = skewed[:, 0].bincount(minlength=128).sort(descending=True)
    torch.testing.assert_close(first_choices.values / 8192, law / law.sum(), rtol=0, atol=0.01)
    assert first_choices.indices[:8].max() > 16
    assert ids(Routing.EVEN).flatten().bincount().max() < 1.25 * 8192 * 8 / 128


@pytest.mark.usefixtures("untimed")
def test_a_case_is_verified_once_on_a_sample_and_one_expert_at_a_time(monkeypatch):
    expect, decoded, sampled, ranks = bounds.expect, verification.decoded, [], set()
    monkeypatch.setattr(
        bounds,
        "expect",
        lambda problem, rows, **options: sampled.append(rows) or expect(problem, rows, **options),
    )
    monkeypatch.setattr(verification, "decoded", lambda q, dtype: ranks.add(q.ndim) or decoded(q, dtype))
    result = runner.Runner(CPU, {"dense": dense.prepare}).measure(case_of(GPT_OSS, 200, Routing.SKEWED))
    assert (result.failures, ranks) == ({}, {2})
    (rows,) = sampled
    assert len(rows.unique()) == 32
    assert {0, 199} <= set(rows.tolist())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y.index_fill(0, torch.tensor(199), 1e4), "times the bound"),
        (lambda y: y.index_fill(0, torch.tensor(100), torch.nan), "128 of 25600 elements are NaN"),
        (lambda y: y.float(), "the result is torch.float32"),
    ],
)
def test_a_sampled_check_finds_a_wrong_edge_and_any_unwritten_token(spoil, message, monkeypatch):
    case, right = case_of(GPT_OSS, 200), functional.moe
    assert 100 not in verification.MoESample.of(case.workload(Operands(CPU)).problem).rows
    monkeypatch.setattr(functional, "moe", lambda *args, **options: spoil(right(*args, **options)))
    assert message in runner.Runner(CPU, {}).measure(case).failures[OURS]


def test_a_layer_is_made_once_for_all_its_cases(monkeypatch):
    cases = [case for case in cases_of([Suite.MOE]) if case.layer == QWEN]
    assert len(cases) == 14
    assert all(case.shares_weights_with(cases[0]) for case in cases)
    compiled = []
    monkeypatch.setattr(humming, "_compilations", lambda case, ms, device: compiled.append(case.layer) or [])
    humming.precompile(cases_of([Suite.MOE]), CPU)
    assert compiled == list(model_layers.MOE)


def test_the_dense_baseline_declines_weights_that_would_crowd_the_gpu(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=85e9)
    )
    shapes = (256, 4096, 7168), (256, 7168, 2048)
    stacks = [
        SimpleNamespace(w=SimpleNamespace(shape=shape, device=torch.device("cuda", 0))) for shape in shapes
    ]
    with pytest.raises(MemoryError, match=r"need 22\.5 GB, and may take only 25% of the GPU's 85 GB"):
        dense.prepare(stacks, reference.dequantize)


def test_the_summary_keeps_the_routings_apart():
    def result(model, m, routing, us):
        timings = {OURS: timing.Timing(us), "humming": timing.Timing(8)}
        return Result(case_of(model, m, routing), floor_us=2, timings=timings)

    results = [result(GPT_OSS, 1, Routing.EVEN, 1), result(QWEN, 1, Routing.EVEN, 16)]
    results += [result(QWEN, m, Routing.SKEWED, us) for m, us in {1: 3, 16: 2, 256: 8}.items()]
    rows = report.document(results, {})["moe"]
    keys = "routing", "min_m", "max_m", "minus_floor_us", "times_floor", "speedup_over_humming"
    assert len(rows) == 5
    assert [rows[0][key] for key in keys] == pytest.approx(["even", 1, 1, 6.5, 2, 2])
    assert [rows[-1][key] for key in keys] == pytest.approx(["skewed", 16, 256, 3, 2, 2])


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
        monkeypatch.setattr(humming, "_choice", lambda config, kind, m: {"block_shape": [config.n // 32]})

    def layer(self, stack, fp8):
        bias = torch.zeros(stack.w.shape[:2]) if stack.bias is None else stack.bias
        state = {"weight": reference.dequantize(stack.w), "bias": bias}
        return SimpleNamespace(
            humming_config=SimpleNamespace(n=stack.w.shape[1], fp8=fp8), state_dict=lambda: state
        )

    def forward(self, config, x, *, use_pdl, input_scale, **arguments):
        if config.fp8 and x.dtype != torch.float8_e4m3fn:
            x, _, input_scale = self.process_input(x, use_pdl=use_pdl, quant_dtype="float8e4m3")
        assert (input_scale is not None) == config.fp8
        return self.gemm(config.n, x.float() * input_scale if config.fp8 else x, **arguments)

    def gemm(self, n, x, *, weight, bias, valid_shape_m, compute_config, tuning_config, top_k=1, **routing):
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

    def process_input(self, x, *, use_pdl, scatter_idx=None, activation_impl=None, quant_dtype=None, **_):
        if scatter_idx is not None:
            x = x[scatter_idx.flatten().argsort() // scatter_idx.shape[1]]
        if activation_impl is not None:
            x = self.activate(x, activation_impl)
        if quant_dtype is None:
            return x, None, None
        scales = x.float().abs().amax(1, keepdim=True) / 448
        return (x / scales).to(torch.float8_e4m3fn), None, scales

    def activate(self, x, activation_impl):
        names = {
            "fminf": torch.clamp_max,
            "fmaxf": torch.clamp_min,
            "__expf": torch.exp,
            "__fdividef": torch.div,
        }
        names["a"], names["b"] = x.chunk(2, 1)
        return eval(activation_impl.replace("0f", "0").replace("2f", "2"), names)


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(("model", "tokens"), [(GPT_OSS, 1), (GPT_OSS, 70), (QWEN, 5), (CLAMPED, 2)])
def test_the_baselines_compute_the_layer(model, tokens, monkeypatch):
    MockHumming(monkeypatch)
    baselines = {"dense": dense.prepare, "humming": humming.prepare}
    result = runner.Runner(CPU, baselines).measure(case_of(model, tokens))
    assert result.failures == {}
    (saved,) = report.document([result], {})["cases"]
    assert len(saved["humming_settings"]) == 4


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize(
    ("model", "suite", "expected"),
    [
        (GPT_OSS, Suite.MOE_FP8, {"humming_w4a8"}),
        (QWEN, Suite.MOE_FP8, set()),
        (GPT_OSS, Suite.MOE, {"humming"}),
    ],
)
def test_humming_gets_fp8_activations_where_we_do_and_it_can(model, suite, expected, monkeypatch):
    MockHumming(monkeypatch)
    baselines = {"humming": humming.prepare, "humming_w4a8": partial(humming.prepare, fp8=True)}
    result = runner.Runner(CPU, baselines).measure(case_of(model, 70, suite=suite))
    assert result.failures == {}
    assert result.timings.keys() & baselines.keys() == expected
    if "humming_w4a8" in expected:
        assert 0.03 < report.figures(result)["humming_w4a8_error"] < 0.06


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
