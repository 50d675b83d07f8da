import json

import pytest
import torch
from rich.console import Console

from fp4kit import functional, layouts
from fp4kit.bench import humming_rival, machine, report, rivals, runner, suites, tasks, timing
from fp4kit.bench.operands import Operands
from fp4kit.bench.runner import OURS, Result
from fp4kit.bench.suites import Case, Suite
from fp4kit.bench.timing import Timing

CPU = torch.device("cpu")
DENSE = {"dense": rivals.time_dense}


def last_case(suite):
    return suites.cases([suite], [16])[-1]


def made_up_result(m, ours, cublas, humming=None):
    timings = {OURS: Timing(ours, 12.0), "cublas": Timing(cublas, 17.0)}
    if humming is not None:
        timings["humming"] = Timing(humming, 40.0)
    return Result(Case(Suite.LLAMA, "nvfp4", m, 28672, 4096), "a_kernel_name", "", 0.4, ours / 2, timings)


@pytest.mark.heavy
@pytest.mark.parametrize("suite", Suite)
def test_suite_is_checked_and_timed(suite, device):
    device = torch.device(device)
    on_kernels = machine.has_kernels(device)
    result = runner.measure(last_case(suite) if on_kernels else last_case(suite).shrunk(), device, DENSE)
    assert result.failures == {}
    assert set(result.timings) == ({OURS} if suite is Suite.QUANTIZE else {OURS, "dense"})
    assert (result.floor_us is not None) == (result.timings[OURS].host_us is not None) == on_kernels


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.skipif(not humming_rival.is_installed(), reason="needs the humming extra")
def test_humming_is_checked_and_timed():
    case, device = last_case(Suite.MXFP4), torch.device("cuda", 0)
    humming_rival.precompile([case], device)
    result = runner.measure(case, device, {"humming": humming_rival.time_humming})
    assert result.failures == {}
    assert "humming" in result.timings


def test_a_wrong_result_is_not_timed(monkeypatch):
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda *args: linear(*args) * 1.05)
    result = runner.measure(last_case(Suite.LLAMA).shrunk(), CPU, DENSE)
    assert "times the bound" in result.failures[OURS]
    assert result.timings == {}


def test_a_wrong_rival_is_reported_and_the_others_go_on():
    def wrong(gemm, timer):
        return gemm.time(timer, lambda: lambda: gemm.expected * 1.1, 1)

    result = runner.measure(last_case(Suite.GEMM).shrunk(), CPU, {"wrong": wrong, **DENSE})
    assert result.failures == {"wrong": "its result is off by 10.0%"}
    assert set(result.timings) == {OURS, "dense"}


@pytest.mark.parametrize("suite", [suite for suite in Suite if suite is not Suite.QUANTIZE])
def test_rivals_do_the_same_arithmetic(suite):
    case = last_case(suite).shrunk()
    gemm = rivals.Gemm.of(case.workload(CPU).problem)
    assert (gemm.x.shape, gemm.w.shape) == ((case.m, case.k), (case.weight_rows, case.k))
    assert gemm.expected.shape == (case.m, case.n * case.batch)


def test_each_timed_call_has_weights_of_its_own():
    workload = last_case(Suite.LLAMA).shrunk().workload(CPU)
    calls = workload.call_on_copy(), workload.call_on_copy()
    first, second = (call.args[1] for call in calls)
    assert first.codes.data_ptr() != second.codes.data_ptr()
    assert first.scales.data_ptr() != second.scales.data_ptr()
    assert torch.equal(calls[0](), workload.call()())


@pytest.mark.parametrize("l2_bytes", [40 << 20, 50 << 20, 126 << 20])
def test_copies_outgrow_l2_in_every_case(l2_bytes):
    for case in suites.cases(Suite):
        weight_bytes = case.weight_rows * case.k // 2
        copies = timing.cold_copies(weight_bytes, l2_bytes)
        assert copies >= 2
        assert copies * weight_bytes >= max(200e6, 4 * l2_bytes)


def test_the_gemv_tuple_has_the_tasks_layout():
    (data,) = tasks.nvfp4_gemv(Operands(CPU), 1, 256, 128, batch=2).call().args
    a, b, sfa, _, sfa_blocked, _, c = data
    assert (a.shape, a.stride(), a.dtype) == ((256, 64, 2), (64, 1, 256 * 64), torch.float4_e2m1fn_x2)
    assert (b.shape, c.shape, c.dtype) == ((128, 64, 2), (256, 1, 2), torch.float16)
    assert sfa_blocked.shape == (32, 4, 2, 4, 2, 2)
    tiles = sfa_blocked.permute(5, 2, 4, 0, 1, 3).view(2, 256, 8)
    assert torch.equal(layouts.from_cublas_scales(tiles, 256, 8).float(), sfa.permute(2, 0, 1).float())
    assert a.view(torch.uint8).unique().tolist() == [0, 1, 2, 3]
    assert sfa.float().unique().tolist() == [0, 1, 2]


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
