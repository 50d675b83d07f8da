import dataclasses
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from fp4kit import cli
from fp4kit.bench import check_cases, floor, machine, runner, timing
from fp4kit.bench.baselines import humming
from fp4kit.bench.cases import Case, cases_of
from fp4kit.bench.reports import curves
from fp4kit.dispatch import routing
from fp4kit.ops import functional

STORED = Path(__file__).parents[1] / "data" / "stored"  # results that users of each release may have kept


def invoke(*arguments):
    return CliRunner().invoke(cli.app, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)


def words(output):
    """The text, without the line breaks and the box of an error message."""
    return " ".join(output.replace("│", " ").split())


def fail(*args, **kwargs):
    raise RuntimeError("no [/luck] :smile:")


def test_the_module_runs_as_a_command():
    result = subprocess.run([sys.executable, "-m", "fp4kit", "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "check" in result.stdout
    assert "bench" in result.stdout


def test_the_version_is_the_distributions():
    result = invoke("--version")
    assert (result.exit_code, result.output) == (0, f"fp4kit {machine.version('fp4kit')}\n")


def test_the_commands_take_the_documented_options():
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
    section = page.partition("## Commands")[2].partition("\n## ")[0]
    group = typer.main.get_command(cli.app)
    commands = [group, *(group.commands[name] for name in ("check", "bench", "chart", "compile"))]
    names = {
        name for command in commands for own in command.params for name in own.secondary_opts or own.opts
    }
    assert set(re.findall(r"--[a-z][a-z-]*", section)) == {name for name in names if name.startswith("--")}


def test_check_prints_one_line_a_case():
    result = invoke("check", "--device", "cpu")
    assert result.exit_code == 0
    rows = [line.split() for line in result.output.splitlines() if line.rstrip().endswith(" ok")]
    assert [row[0] for row in rows] == [case.op for case in check_cases.cases()]
    assert all("cpu" in row for row in rows)
    assert "…" not in result.output


def test_the_summary_of_check_has_one_line_an_op_and_every_failure(monkeypatch):
    monkeypatch.setattr(functional, "dequantize", fail)
    result = invoke("check", "--device", "cpu", "--summary")
    assert result.exit_code == 1
    lines = dict(line.split(maxsplit=1) for line in result.output.splitlines() if line.startswith("  "))
    assert list(lines) == list(dict.fromkeys(case.op for case in check_cases.cases()))
    assert lines.pop("dequantize") == "2 of 2 cases FAILED"
    assert all("cases ok" in line for line in lines.values())
    assert words(result.output).count("RuntimeError: no [/luck] :smile:") == 2


def test_check_goes_on_after_an_error_and_prints_it_as_it_is(monkeypatch):
    monkeypatch.setattr(functional, "dequantize", fail)
    result = invoke("check", "--device", "cpu")
    assert result.exit_code == 1
    assert result.output.count("FAIL") == 2
    assert "RuntimeError: no [/luck] :smile:" in words(result.output)
    assert f"{len(check_cases.cases()) - 2} passed, 2 failed" in result.output


@pytest.mark.parametrize("command", [["check"], ["bench", "--suite", "quantize"]])
def test_a_forced_back_end_is_named_and_ends_with_the_command(command):
    result = invoke(*command, "--device", "cpu", "--backend", "reference")
    assert result.exit_code == 0
    assert "with the back end reference forced" in words(result.output)
    assert ("slow PyTorch reference" in result.output) == (command[0] == "bench")
    assert routing.forced.get() is None


@pytest.mark.parametrize("command", ["check", "bench"])
@pytest.mark.parametrize(("name", "said"), [("triton", "no kernels for the cpu"), ("fast", "got 'fast'")])
def test_a_back_end_that_cannot_run_is_refused(command, name, said):
    result = invoke(command, "--device", "cpu", "--backend", name)
    assert result.exit_code == 2
    assert said in words(result.output)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/bench.json")), ids=lambda path: path.parent.name)
def test_results_of_every_release_are_read_and_drawn(path, tmp_path):
    means = [mean["speedup_over_cublas"] for mean in json.loads(path.read_text())["geometric_means"]]
    assert curves.load(path).panels[0].speedups["fp4kit"] == pytest.approx(means)
    assert invoke("chart", str(path), str(tmp_path / "chart.svg")).exit_code == 0


def test_a_case_of_the_first_release_has_even_routing():
    names = {field.name for field in dataclasses.fields(Case)}
    saved = json.loads((STORED / "0.1.0" / "bench.json").read_text())["cases"][0]
    assert "routing" not in saved
    assert Case(**{name: saved[name] for name in names & saved.keys()}).routing == "even"


def test_bench_writes_what_was_asked_for(tmp_path):
    path = tmp_path / "[bold]results.json"
    options = ["--suite", "llama", "--suite", "quantize", "--tokens", "3", "--json", str(path)]
    result = invoke("bench", "--device", "cpu", *options)
    assert result.exit_code == 0
    assert "N and K are cut" in result.output
    assert str(path) in result.output
    document = json.loads(path.read_text())
    assert document["method"] == "wall-clock"
    assert [(case["suite"], case["m"]) for case in document["cases"]] == [("llama", 3)] * 4 + [
        ("quantize", 0)
    ] * 2
    first = document["cases"][0]
    stored = json.loads((STORED / "0.1.0" / "bench.json").read_text())["cases"][0]
    assert set(first) >= {key for key in stored if not re.search("cublas|humming|floor|host", key)}
    assert first["speedup_over_torch"] == first["torch_us"] / first["fp4kit_us"]


def test_the_suites_of_groups_and_experts(tmp_path):
    path = tmp_path / "results.json"
    options = ["--suite", "group-gemm", "--suite", "moe", "--tokens", "1", "--json", str(path)]
    layers = ["--layer", "gpt-oss-120b/TP4", "--layer", "Qwen3-30B-A3B"]
    result = invoke("bench", "--device", "cpu", *options, *layers, "--routing", "skewed")
    assert result.exit_code == 0
    labels = "1024x256x448 G=8", "gpt-oss-120b/TP4 mxfp4, skewed", "Qwen3-30B-A3B", "speed-up over torch"
    assert all(label in words(result.output) for label in labels)
    cases = json.loads(path.read_text())["cases"]
    assert [sum(case["groups"]) for case in cases] == [1024, 1024, 512, 512, 0, 0]
    assert [case["routing"] for case in cases[-2:]] == ["skewed"] * 2
    assert all(case["failures"] == {} and "speedup_over_torch" in case for case in cases)


def test_the_default_run_on_a_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr("fp4kit.bench.cases._CPU_SIZE", 128)
    monkeypatch.setattr(runner, "_CPU_SAMPLING_US", 0)
    time_wall_clock, seen = timing.time_wall_clock, []

    def watching(*arguments, **options):
        seen.append(torch.get_num_threads())
        return time_wall_clock(*arguments, **options)

    monkeypatch.setattr(timing, "time_wall_clock", watching)
    path = tmp_path / "results.json"
    with runner._thread_count(3):
        result = invoke("bench", "--device", "cpu", "--json", str(path))
        assert torch.get_num_threads() == 3
    assert result.exit_code == 0
    assert "over 1 thread" in result.output
    cases = json.loads(path.read_text())["cases"]
    assert [case["m"] for case in cases[::3]] == [1, 16, 512, 1, 16, 512, 0, 0]
    assert seen == [1, 1, 1, 2, 2, 2, 3, 3, 3] * 6 + [1, 1, 2, 2, 3, 3] * 2  # ours, then the baselines'
    for one, two in zip(cases[::3], cases[1::3], strict=True):
        assert two["speedup_over_one_thread"] == one["fp4kit_us"] / two["fp4kit_us"]
        assert ("speedup_over_torch" if one["m"] else "speedup_over_torchao") in one
        assert ("speedup_over_torch_bf16" in one) == bool(one["m"])


def test_bench_without_baselines():
    result = invoke("bench", "--device", "cpu", "--suite", "mxfp4", "--no-rivals")
    assert "geometric mean" in result.output
    assert "speed-up" not in result.output


def test_bench_reports_a_failure_and_still_writes_the_rest(monkeypatch, tmp_path):
    monkeypatch.setattr(functional, "quantize", fail)
    path = tmp_path / "results.json"
    result = invoke("bench", "--device", "cpu", "--suite", "quantize", "--suite", "gemm", "--json", str(path))
    assert result.exit_code == 1
    assert "no [/luck] :smile:" in result.output
    assert [bool(case["failures"]) for case in json.loads(path.read_text())["cases"]] == [True] * 2 + [
        False
    ] * 3


def test_the_sweep_with_float16_activations(tmp_path):
    path = tmp_path / "results.json"
    options = ["--suite", "sweep", "--tokens", "3", "--dtype", "float16", "--json", str(path)]
    result = invoke("bench", "--device", "cpu", *options)
    assert result.exit_code == 0
    assert "float16 activations; the baselines get bfloat16" in result.output
    assert "Worst cases against torch" in result.output
    document = json.loads(path.read_text())
    assert document["complete"]
    assert {case["token_type"] for case in document["cases"]} == {"float16"}
    assert document["sweep"]["bands"][0]["cases"] == len(document["cases"])


@pytest.mark.parametrize(("fp8_tflops", "w4a4_floor"), [(1e-6, True), (None, False)])
def test_the_default_run_on_a_mock_gpu(fp8_tflops, w4a4_floor, monkeypatch, tmp_path):
    monkeypatch.setattr(cli.bench, "cases_of", lambda *args: [case.shrunk() for case in cases_of(*args)])
    monkeypatch.setattr(machine, "has_gpu_kernels", lambda device: True)
    monkeypatch.setattr(machine, "has_floor", lambda device: True)
    monkeypatch.setattr(timing, "time_graph", lambda on_copy, nbytes: timing.Timing(10.0, 20.0))
    monkeypatch.setattr(timing, "release_memory", lambda: None)
    monkeypatch.setattr(floor, "_read_us", lambda device, nbytes: 5.0)
    monkeypatch.setattr(floor, "bf16_tflops", lambda device: 1e6)
    monkeypatch.setattr(floor, "fp8_tflops", lambda device: fp8_tflops)
    monkeypatch.setattr(cli.bench_run, "find_spec", lambda name: object())
    monkeypatch.setattr(humming, "precompile", lambda cases, device: None)
    monkeypatch.setattr(humming, "prepare", lambda *_: lambda job, timer: timing.Timing(15.0))
    path, image = tmp_path / "results.json", tmp_path / "chart.svg"
    options = [
        "--tokens",
        "1",
        "--layer",
        "gpt-oss-20b",
        "--no-cublas",
        "--json",
        str(path),
        "--chart",
        str(image),
    ]
    assert invoke("bench", "--device", "cpu", *options).exit_code == 0
    by_suite = {case["suite"]: case for case in json.loads(path.read_text())["cases"]}
    assert "sweep" not in by_suite
    assert by_suite["group-gemm"]["floor_us"] == by_suite["moe"]["floor_us"] == 5
    assert (by_suite["llama"]["floor_us"], by_suite["llama"]["speedup_over_humming"]) == (5, 1.5)
    assert "torch_us" not in by_suite["llama"]
    w4a4 = by_suite["llama-w4a4-fp8"]
    assert w4a4.get("floor_us") == (pytest.approx(2 * w4a4["n"] * w4a4["k"]) if w4a4_floor else None)
    assert "Speed-up over Humming" in image.read_text()


_SIGNAL_IN_THE_THIRD_CASE = """
import signal, sys
from fp4kit import cli
from fp4kit.bench.runner import Runner

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
measure, number = Runner.measure, int(sys.argv.pop())
Runner.measure = lambda self, case: signal.raise_signal(number) if case.m == 8 else measure(self, case)
cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_an_interrupted_run_keeps_its_results(number, status, tmp_path):
    path = tmp_path / "results.json"
    arguments = ["bench", "--device", "cpu", "--suite", "sweep", "--json", path, str(int(number))]
    result = subprocess.run(
        [sys.executable, "-c", _SIGNAL_IN_THE_THIRD_CASE, *arguments], capture_output=True
    )
    assert result.returncode == status
    document = json.loads(path.read_text())
    assert not document["complete"]
    assert [case["m"] for case in document["cases"]] == [1, 3]
    assert list(tmp_path.iterdir()) == [path]


def test_a_chart_without_matplotlib_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(runner.Runner, "measure", fail)
    result = invoke("bench", "--chart", str(tmp_path / "chart.svg"))
    assert result.exit_code == 1
    assert result.output == 'Error: a chart needs matplotlib; run: pip install "matplotlib>=3.8"\n'


def test_saved_results_give_the_same_chart(tmp_path):
    path, first, second = (tmp_path / name for name in ("results.json", "first.svg", "second.svg"))
    options = ["--suite", "llama", "--tokens", "1", "--json", str(path), "--chart", str(first)]
    assert invoke("bench", "--device", "cpu", *options).exit_code == 0
    assert invoke("chart", str(path), str(second)).exit_code == 0
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--device", "[/tpu]"], "no device '[/tpu]'; choose from cpu"),
        (["bench", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["bench", "--suite", "gemmm"], "got 'gemmm'"),
        (["bench", "--suite", "model", "--tokens", "1"], "only to the suites llama"),
        (["bench", "--tokens", "0"], "Invalid value for '--tokens'"),
        (["bench", "--suite", "gemv", "--tokens", "1"], "only to the suites llama"),
        (["bench", "--json", "missing/results.json"], "No such file or directory"),
        (["bench", "--suite", "moe", "--layer", "DeepSeek"], "got 'DeepSeek'"),
        (["bench", "--suite", "llama", "--layer", "DeepSeek-V3"], "only to the suites moe, moe-fp8, sweep"),
        (["bench", "--suite", "sweep", "--routing", "even"], "only to the suites moe"),
        (["bench", "--json", "."], "not a writable, regular file"),
        (["bench", "--suite", "llama-w4a4", "--dtype", "float16"], "only to the suites llama"),
        (["bench", "--dtype", "float32"], "'float32' is not one of"),
        (["bench", "--chart", "chart.pdf"], "must end in .svg or .png"),
        (["bench", "--chart", "missing/chart.svg"], "No such file or directory"),
        (["bench", "--chart", "chart.svg", "--json", "./chart.svg"], "the file of the results too"),
        (["bench", "--chart", "chart.svg", "--suite", "sweep"], "only to the suites llama"),
        (["bench", "--chart", "chart.svg", "--device", "cpu", "--no-rivals"], "needs torch's matmul"),
        (["chart", "missing.json", "chart.svg"], "cannot read missing.json"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner.Runner, "measure", fail)
    monkeypatch.setattr(check_cases, "run", fail)
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert message in words(result.output)
