import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fp4kit import check, cli, functional
from fp4kit.bench import runner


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


def test_check_prints_one_line_a_case():
    result = invoke("check", "--device", "cpu")
    assert result.exit_code == 0
    rows = [line.split() for line in result.output.splitlines() if line.rstrip().endswith(" ok")]
    assert [row[0] for row in rows] == [case.op for case in check.cases()]
    assert all("reference" in row for row in rows)
    assert "…" not in result.output


def test_check_goes_on_after_an_error_and_prints_it_as_it_is(monkeypatch):
    monkeypatch.setattr(functional, "dequantize", fail)
    result = invoke("check", "--device", "cpu")
    assert result.exit_code == 1
    assert result.output.count("FAIL") == 2
    assert "RuntimeError: no [/luck] :smile:" in words(result.output)
    assert f"{len(check.cases()) - 2} passed, 2 failed" in result.output


def test_bench_writes_what_was_asked_for(tmp_path):
    path = tmp_path / "[bold]results.json"
    options = ["--suite", "llama", "--suite", "quantize", "--tokens", "3", "--json", str(path)]
    result = invoke("bench", "--device", "cpu", *options)
    assert result.exit_code == 0
    assert "slow PyTorch reference" in result.output
    assert str(path) in result.output
    document = json.loads(path.read_text())
    assert document["method"] == "wall-clock"
    assert [(case["suite"], case["m"]) for case in document["cases"]] == [("llama", 3)] * 4 + [
        ("quantize", 0)
    ] * 2
    first = document["cases"][0]
    assert first["speedup_over_torch"] == first["torch_us"] / first["fp4kit_us"]


def test_bench_without_rivals():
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--device", "[/tpu]"], "no device '[/tpu]'; choose from cpu"),
        (["bench", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["bench", "--suite", "gemmm"], "'gemmm' is not one of"),
        (["bench", "--tokens", "0"], "Invalid value for '--tokens'"),
        (["bench", "--suite", "gemv", "--tokens", "1"], "only to the suites llama"),
        (["bench", "--json", "missing/results.json"], "No such file or directory"),
        (["bench", "--json", "."], "not a writable, regular file"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "measure", fail)
    monkeypatch.setattr(check, "run", fail)
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert message in words(result.output)
