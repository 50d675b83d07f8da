"""`fp4kit compile`, on a few of an architecture's kernels."""

import sys

import pytest
from typer.testing import CliRunner

from fp4kit import cli
from fp4kit.backends import aot
from fp4kit.backends.cuda.jit import compiler
from fp4kit.runtime.device import GpuFacts

pytest.importorskip("triton")


def invoke(*arguments):
    result = CliRunner().invoke(cli.app, ["compile", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.replace("│", " ").split())


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Limits the command to one kernel for each of a few names, and any that a test adds."""
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path / "cache"))
    chosen, every = [], aot.kernels

    def few(*arguments):
        by_name = {kernel.name: kernel for kernel in reversed(every(*arguments))}
        chosen.extend(by_name[name] for name in ("amax", "split_k_reduce", "mfma_gemm") if name in by_name)
        return chosen

    monkeypatch.setattr(aot, "kernels", few)
    return chosen


@pytest.mark.slow
def test_nvidia_kernels_are_dumped_and_cached(kernels, tmp_path, monkeypatch):
    status, output = invoke("--arch", "sm_120", "--dump", tmp_path / "new" / "folder")
    assert (status, output) == (
        0,
        "1 cuda amax 1 triton split_k_reduce 2 compiled for sm_120, not run; 0 failed.",
    )
    files = sorted((tmp_path / "new" / "folder").iterdir())
    assert [file.name for file in files] == ["cuda-amax-bfloat16.ptx", "triton-split_k_reduce-0-4-128.ptx"]
    assert all(".target sm_120a" in file.read_text() for file in files)
    monkeypatch.delattr(compiler, "compile_kernel")
    assert compiler.image(kernels[0], GpuFacts.typical("sm_120")).startswith(b"\x7fELF")


@pytest.mark.slow
def test_amd_kernels_are_dumped(kernels, tmp_path):
    assert invoke("--arch", "gfx950", "--dump", tmp_path)[0] == 0
    (gemm,) = tmp_path.glob("triton-mfma_gemm-*.amdgcn")
    assert "v_mfma_scale" in gemm.read_text()


@pytest.mark.slow
def test_a_failure_is_named_and_the_others_go_on(kernels):
    kernels.append(compiler.Kernel.of("amax"))
    status, output = invoke("--arch", "sm_80")
    assert status == 1
    assert "could not compile amax<>" in output
    assert "2 compiled for sm_80, not run; 1 failed." in output


def test_bad_arguments_are_refused_before_compiling(tmp_path, monkeypatch):
    monkeypatch.delattr(aot, "build_all")
    (tmp_path / "file").write_text("kept")
    status, output = invoke("--arch", "sm_80", "--dump", tmp_path / "file")
    assert (status, (tmp_path / "file").read_text()) == (2, "kept")
    assert "cannot write to the folder" in output
    status, output = invoke("--arch", "B200", "--dump", tmp_path / "unmade")
    assert (status, (tmp_path / "unmade").exists()) == (2, False)
    assert "'sm_100'" in output


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert invoke("--arch", "gfx950") == (1, "Error: Triton is not installed: pip install triton")


def test_the_usual_kernels_are_some_of_all():
    usual, every = (set(aot.kernels(GpuFacts.typical("sm_100"), everything)) for everything in (False, True))
    assert usual < every
    assert {kernel.name for kernel in usual} == {kernel.name for kernel in every}
