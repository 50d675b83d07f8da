import json
import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

from fp4kit import layouts, reference, use_backend
from fp4kit.bench import gpumode_tasks, machine, runner, suites, timing, verification
from fp4kit.bench.baselines import dense, humming
from fp4kit.bench.baselines.job import Job, stacks_of
from fp4kit.bench.cases import Case, cases_of
from fp4kit.bench.operands import Operands
from fp4kit.bench.reports import report, sweep_summary
from fp4kit.bench.runner import OURS, Layer, Result
from fp4kit.bench.suites import Suite
from fp4kit.bench.timing import Timing
from fp4kit.ops import functional
from fp4kit.runtime.device import gpu_facts

CPU = torch.device("cpu")
DENSE = {"dense": dense.prepare}


def last_case(suite):
    return cases_of([suite], [16])[-1]


def measure(case, device, baselines):
    return runner.Runner(device, baselines).measure(case)


def one_layer(*tokens):
    return [case.shrunk() for case in cases_of([Suite.LLAMA], tokens)[: len(tokens)]]


def made_up_result(m, ours, cublas, humming=None, suite=Suite.LLAMA):
    timings = {OURS: Timing(ours, 12.0), "cublas": Timing(cublas, 17.0)}
    if humming is not None:
        timings["humming"] = Timing(humming, 40.0)
    return Result(Case(suite, "nvfp4", m, 28672, 4096), "a_kernel_name", "", 0.4, ours / 2, timings)


@pytest.mark.heavy
@pytest.mark.once_on_cpu
@pytest.mark.parametrize(
    "suite", [suite for suite in Suite if suite not in (*suites.CPU_SUITES, Suite.OFFLINE)]
)
def test_suite_is_checked_and_timed(suite, device):
    device = torch.device(device)
    on_kernels = machine.has_gpu_kernels(device)
    result = measure(last_case(suite) if on_kernels else last_case(suite).shrunk(), device, DENSE)
    assert result.failures == {}
    weight_only = {runner.WEIGHT_ONLY} if suite in suites.FP8_SUITES else set()
    assert set(result.timings) == ({OURS} if suite is Suite.QUANTIZE else {OURS, "dense", *weight_only})
    assert (result.timings[OURS].host_us is not None) == on_kernels
    assert (result.floor_us is not None) == (on_kernels and not gpu_facts(device).is_amd)


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.skipif(find_spec("humming") is None, reason="needs the humming extra")
@pytest.mark.parametrize("suite", [Suite.MXFP4, Suite.GROUP_GEMM, Suite.MOE])
def test_humming_is_checked_and_timed(suite):
    case, device = last_case(suite), torch.device("cuda", 0)
    humming.precompile([case], device)
    result = measure(case, device, {"humming": humming.prepare})
    assert result.failures == {}
    assert "humming" in result.timings


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.skipif(find_spec("humming") is None, reason="needs the humming extra")
@pytest.mark.parametrize("suite", [Suite.LLAMA_MXFP4_FP8, Suite.MOE_FP8])
def test_hummings_w4a8_is_checked_and_timed(suite):
    case, device = cases_of([suite], [256])[0], torch.device("cuda", 0)
    humming.precompile([case], device)
    result = measure(case, device, {runner.HUMMING_FP8: partial(humming.prepare, fp8=True)})
    assert result.failures == {}
    assert 0.02 < result.timings[runner.HUMMING_FP8].error < 0.06


def test_a_wrong_result_is_not_timed(monkeypatch):
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda *args: linear(*args) * 1.05)
    result = measure(last_case(Suite.LLAMA).shrunk(), CPU, DENSE)
    assert "times the bound" in result.failures[OURS]
    assert result.timings == {}


@pytest.mark.parametrize("suite", [Suite.GEMM, Suite.GROUP_GEMM, Suite.MOE])
def test_a_wrong_baseline_is_reported_and_the_others_go_on(suite):
    def wrong(job, timer):
        *right, last = (exact for _, exact in job.expected)
        calls = [*(exact.clone for exact in right), lambda: last * 1.1]
        return job.time(timer, lambda index, **routing: calls, 1)

    case = cases_of([suite], [1])[-1].shrunk()
    result = measure(case, CPU, {"wrong": lambda stacks, dequantize: wrong, **DENSE})
    assert result.failures == {"wrong": "its result is off by 10.0%"}
    assert set(result.timings) == {OURS, "dense"}


@pytest.mark.parametrize(
    "suite",
    [suite for suite in Suite if suite not in (*suites.QUANTIZE_SUITES, *suites.MOE_SUITES, Suite.OFFLINE)],
)
def test_baselines_do_the_same_arithmetic(suite):
    case = last_case(suite).shrunk()
    workload = case.workload(Operands(CPU))
    stacks = stacks_of(workload.problem)
    job = Job.of(workload.problem, stacks, reference.dequantize)
    for m, x, (_, exact), stack in zip(case.groups or [case.m], job.xs, job.expected, stacks, strict=True):
        assert (x.shape, stack.w.shape) == ((m, case.k), (case.weight_rows, case.k))
        assert exact.shape == (m, case.n * case.batch)


def test_each_timed_call_has_weights_of_its_own():
    workload = last_case(Suite.LLAMA).shrunk().workload(Operands(CPU))
    calls = Layer(workload.weights).time(workload, lambda on_copy, nbytes: (on_copy(0), on_copy(1)))
    first, second = (call.args[1] for call in calls)
    assert first is workload.weights[0]
    assert first.codes.data_ptr() != second.codes.data_ptr()
    assert first.scales.data_ptr() != second.scales.data_ptr()
    assert torch.equal(calls[0](), workload.bind(*workload.weights)())


@pytest.mark.parametrize("l2_bytes", [40 << 20, 50 << 20, 126 << 20])
def test_copies_outgrow_l2_in_every_case(l2_bytes):
    for case in cases_of(Suite):
        weight_bytes = case.weight_rows * case.k // 2
        copies = timing.cold_copies(weight_bytes, l2_bytes)
        assert copies >= 2
        assert copies * weight_bytes >= max(200e6, 4 * l2_bytes)


def test_the_gemv_tuple_has_the_tasks_layout():
    workload = gpumode_tasks.nvfp4_gemv(Operands(CPU), 1, 256, 128, batch=2)
    (data,) = workload.bind(*workload.weights).args
    a, b, sfa, _, sfa_blocked, _, c = data
    assert (a.shape, a.stride(), a.dtype) == ((256, 64, 2), (64, 1, 256 * 64), torch.float4_e2m1fn_x2)
    assert (b.shape, c.shape, c.dtype) == ((128, 64, 2), (256, 1, 2), torch.float16)
    assert sfa_blocked.shape == (32, 4, 2, 4, 2, 2)
    tiles = sfa_blocked.permute(5, 2, 4, 0, 1, 3).view(2, 256, 8)
    assert torch.equal(layouts.from_cublas_scales(tiles, 256, 8).float(), sfa.permute(2, 0, 1).float())
    assert a.view(torch.uint8).unique().tolist() == [0, 1, 2, 3]
    assert sfa.float().unique().tolist() == [0, 1, 2]


def test_the_group_gemm_tuple_has_the_tasks_layout():
    workload = gpumode_tasks.nvfp4_group_gemm(Operands(CPU), [(40, 256, 128), (130, 128, 256)])
    (data,) = workload.bind(*workload.weights).args
    tensors, plain, blocked, sizes = data
    assert sizes == [(40, 256, 128, 1), (130, 128, 256, 1)]
    assert [tensor.shape for tensor in tensors[1]] == [(130, 128, 1), (128, 128, 1), (130, 128, 1)]
    assert [scales.shape for scales in blocked[1]] == [(32, 4, 2, 4, 4, 1), (32, 4, 1, 4, 4, 1)]
    assert (tensors[0][1].view(torch.uint8) & 15).unique().tolist() == [0, 1, 2, 3, 8, 9, 10, 11]
    assert plain[0][1].float().unique().tolist() == [1, 2]


def test_means_are_geometric_by_m_and_never_skip_a_case():
    results = [made_up_result(1, 2, 4, 3), made_up_result(1, 8, 64, 12), made_up_result(16, 4, 2)]
    means = {mean["m"]: mean for mean in report.document(results, {})["geometric_means"]}
    assert means[1]["fp4kit_us"] == pytest.approx(4)
    assert means[1]["speedup_over_cublas"] == pytest.approx(4)
    assert means[1]["speedup_over_humming"] == pytest.approx(1.5)
    assert means[None]["speedup_over_cublas"] == pytest.approx(2)
    assert "speedup_over_humming" not in means[None]


def test_the_widest_table_fits():
    console = Console(width=report.WIDTH)
    with console.capture() as capture:
        console.print(report.table([made_up_result(4096, 1400, 1330, 1470)]))
    assert capture.get().splitlines()[2].split() == [
        *("4096x28672x4096", "a_kernel_name", "1400.0", "12.0", "700.0", "2.00"),
        *("1330.0", "0.95", "1470.0", "1.05"),
    ]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "results.json"
    report.write_json(path, {"old": 1})
    with pytest.raises(TypeError):
        report.write_json(path, {"new": object()})
    assert json.loads(path.read_text()) == {"old": 1}
    assert list(tmp_path.iterdir()) == [path]


def test_a_layer_is_prepared_once_for_all_its_token_counts(monkeypatch):
    counts = dict.fromkeys(("quantize", "dequantize", "baseline"), 0)

    def counted(name, function):
        def call(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call

    for name in ("quantize", "dequantize"):
        monkeypatch.setattr(reference, name, counted(name, getattr(reference, name)))
    bench = runner.Runner(CPU, {"dense": counted("baseline", dense.prepare)})
    for case in cases_of([Suite.LLAMA], [1, 3, 8]):
        assert bench.measure(case.shrunk()).failures == {}
    assert counts == {"quantize": 4, "dequantize": 4, "baseline": 4}


def test_a_case_has_the_same_data_alone_as_after_others():
    first, second = one_layer(1, 8)
    bench = runner.Runner(CPU, {})
    bench.measure(first)
    assert bench.measure(second).error_share == measure(second, CPU, {}).error_share


def test_humming_repacks_once_and_keeps_its_copies(monkeypatch):
    layers, weights_used = [], []

    def layer(stack, fp8):
        layers.append(stack)
        return SimpleNamespace(
            humming_config=None, state_dict=lambda: {"weight": reference.dequantize(stack.w)}
        )

    def forward(config, x, *, use_pdl, compute_config, tuning_config, weight):
        weights_used.append(weight)
        return x.float() @ weight.T

    monkeypatch.setitem(sys.modules, "humming.forward", SimpleNamespace(humming_forward=forward))
    monkeypatch.setattr(humming, "_layer", layer)
    monkeypatch.setattr(humming, "_choice", lambda *args: {})
    bench = runner.Runner(CPU, {"humming": humming.prepare})
    assert all("humming" in bench.measure(case).timings for case in one_layer(1, 8))
    assert len(layers) == len(set(map(id, weights_used))) == 1


@pytest.mark.parametrize("size", [1, 17, 64, 2049, 28672])
def test_a_sample_has_the_edges_and_crosses_every_tile(size):
    (rows, all_columns), (all_rows, _) = verification.checked_parts(size, 1 << 25)
    assert all_rows == all_columns == verification.ALL
    assert {0, size - 1} <= set(rows.tolist()) <= set(range(size))
    assert (rows // 64).unique().tolist() == list(range(-(-size // 64)))


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ((-1, 100), 1e4, "times the bound"),
        ((100, -1), 1e4, "times the bound"),
        ((100, 100), torch.nan, "1 of 76800 elements are NaN"),
    ],
)
def test_a_sampled_check_finds_a_wrong_edge_and_any_unwritten_element(where, value, message, monkeypatch):
    monkeypatch.setattr(verification, "_MAX_WHOLE_ELEMENTS", 0)
    (case,), linear = one_layer(200), functional.linear
    assert measure(case, CPU, DENSE).failures == {}

    def spoiled(*args):
        result = linear(*args)
        result[where] = value
        return result

    monkeypatch.setattr(functional, "linear", spoiled)
    assert message in measure(case, CPU, DENSE).failures[OURS]


@pytest.mark.parametrize(
    "suite", [Suite.GEMV, Suite.DUAL_GEMM, Suite.GROUP_GEMM, Suite.MXFP4, Suite.LLAMA_W4A4]
)
def test_a_sampled_check_passes_a_right_result(suite, monkeypatch):
    monkeypatch.setattr(verification, "_MAX_WHOLE_ELEMENTS", 0)
    assert measure(last_case(suite).shrunk(), CPU, DENSE).failures == {}


def test_activations_have_the_type_of_their_suite():
    def tokens(suite):
        return cases_of([suite], [2], "float16")[0].shrunk().workload(Operands(CPU)).problem.x

    assert {tokens(suite).dtype for suite in suites.DTYPE_SUITES} == {torch.float16}
    assert tokens(Suite.LLAMA_W4A4).format == "mxfp4"
    assert tokens(Suite.MXFP4).dtype == torch.bfloat16


def test_only_the_suite_that_is_named_for_it_allows_fp8():
    problems = {suite: cases_of([suite], [2])[0].shrunk().workload(Operands(CPU)).problem for suite in Suite}
    allowing = [
        suite
        for suite, problem in problems.items()
        if hasattr(problem, "prologue") and problem.prologue.allow_fp8
    ]
    assert allowing == [Suite.LLAMA_W4A4_FP8]


@pytest.mark.parametrize(
    ("suite", "error"), [(Suite.LLAMA_MXFP4_FP8, 0.026), (Suite.LLAMA_FP8, 0.034), (Suite.MOE_FP8, 0.056)]
)
def test_an_fp8_speed_comes_with_its_error_and_the_weight_only_time(suite, error, monkeypatch):
    case, timed = last_case(suite).shrunk(), []

    def timer(device, call_on_copy, weight_bytes):
        timed.append(call_on_copy(0).keywords["activations"])
        return Timing(1.0)

    monkeypatch.setattr(timing, "time_wall_clock", timer)
    with use_backend("reference"):
        rounded = measure(case, CPU, {})
    assert (rounded.failures, rounded.kernel, timed) == ({}, "reference fp8", ["fp8", None])
    (saved,) = report.document([rounded], {})["cases"]
    assert saved["in_fp8"]
    assert saved["fp4kit_error"] == pytest.approx(error, rel=0.1)
    assert saved["speedup_over_w4a16"] == 1
    exact = measure(case, CPU, {})
    assert not exact.in_fp8
    assert exact.timings[OURS].error < 0.004


def test_the_widest_fp8_table_fits():
    timings = {OURS: Timing(1000.0, 12.0, error=0.027), runner.WEIGHT_ONLY: Timing(1600.0, 12.0)}
    timings |= {"cublas": Timing(1500.0, 17.0), runner.HUMMING_FP8: Timing(1100.0, 40.0, error=0.026)}
    case = Case(Suite.LLAMA_MXFP4_FP8, "mxfp4", 4096, 28672, 4096)
    console = Console(width=report.FP8_WIDTH)
    with console.capture() as capture:
        console.print(report.table([Result(case, "cuda gemm fp8", floor_us=800.0, timings=timings)]))
    assert capture.get().splitlines()[2].split() == [
        *("4096x28672x4096", "cuda", "gemm", "fp8", "1000.0", "2.7%", "1.25"),
        *("1600.0", "1.60", "1500.0", "1.50", "1100.0", "2.6%", "1.10"),
    ]


def test_the_sweep_is_summarized_by_band_with_the_worst_first():
    humming_us = {1: 40, 16: 10, 17: 5, 64: None, 257: 30}
    results = [made_up_result(m, 10, 10, us, Suite.SWEEP) for m, us in humming_us.items()]
    summary = sweep_summary.summarize([made_up_result(1, 10, 10, 1), *results])
    assert (summary["rival"], summary["left_out"]) == ("humming", 1)
    assert [(band["min_m"], band["cases"]) for band in summary["bands"]] == [(1, 2), (17, 1), (257, 1)]
    assert [band["speedup"] for band in summary["bands"]] == pytest.approx([2, 0.5, 3])
    assert [row["case"]["m"] for row in summary["worst"]] == [17, 16, 257, 1]
    assert sweep_summary.summarize([results[3]])["rival"] == "cublas"
