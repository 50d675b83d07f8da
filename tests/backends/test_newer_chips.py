"""A chip that NVRTC or Triton does not know gets PTX that a driver can assemble for it.

Triton's ptxas stands in for the driver's assembler. On a GPU, the chip is made to seem unknown.
"""

import re
import subprocess
import sys

import pytest
import simulator
import torch
from operands import BF16, assert_linear_contract, each, random_fp4, random_tokens

from fp4kit import explain, linear, use_backend
from fp4kit.backends import aot
from fp4kit.backends.cuda.jit import compiler as nvrtc
from fp4kit.backends.triton import compiler, launch, native
from fp4kit.runtime.device import GpuFacts, gpu_facts

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra brings NVRTC on Linux only")

CUDA_12_6 = 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90
CUDA_12_8 = *CUDA_12_6, 100, 101, 120
DEQUANTIZE = nvrtc.Kernel.of("dequantize")


@pytest.fixture
def nvrtc_knows(monkeypatch, tmp_path):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path / "cache"))
    return lambda capabilities: monkeypatch.setattr(nvrtc, "_known_capabilities", lambda: capabilities)


def assemble(image, chip, folder):
    assert image.endswith(b"\0")
    (folder / "kernel.ptx").write_bytes(image[:-1])
    command = triton.knobs.nvidia.ptxas_blackwell.path, f"--gpu-name={chip}", "kernel.ptx"
    subprocess.run(command, cwd=folder, check=True)


def one_of_each(architecture, language):
    kernels = aot.kernels(GpuFacts.typical(architecture), every_variant=False)
    return {kernel.name: kernel for kernel in kernels if aot.language(kernel) == language}.values()


@each("known", [CUDA_12_6, CUDA_12_8])
@each("architecture capability", [("sm_88", 87), ("sm_103", 90), ("sm_110", 90), ("sm_130", 90)])
def test_nvrtc_writes_ptx_that_waits_if_it_is_overlapped(nvrtc_knows, known, architecture, capability):
    nvrtc_knows(known)
    gpu = GpuFacts.typical(architecture)
    ptx = nvrtc.compile_kernel(DEQUANTIZE, gpu).ptx
    assert f".target sm_{capability}\n".encode() in ptx
    assert (b"griddepcontrol.wait" in ptx) == (nvrtc.instruction_set(gpu) >= 90)


def test_every_cuda_kernel_assembles_for_a_chip_that_nvrtc_does_not_know(nvrtc_knows, monkeypatch, tmp_path):
    nvrtc_knows(CUDA_12_8)
    monkeypatch.setattr(nvrtc, "_require_driver", lambda *_: None)
    for kernel in one_of_each("sm_121", "cuda"):
        image = nvrtc.image(kernel, GpuFacts.typical("sm_121"))
        # This ptxas may be older than this NVRTC, unlike the driver of a chip that NVRTC does not know.
        assemble(re.sub(rb"\.version \S+", b".version 8.8", image), "sm_121", tmp_path)


def test_a_chip_that_nvrtc_knows_gets_a_cubin():
    for capability in (known for known in nvrtc._known_capabilities() if known >= 80):
        gpu = GpuFacts.typical(f"sm_{capability}")
        (kernel,) = (kernel for kernel in one_of_each(gpu.architecture, "cuda") if kernel.name == "quantize")
        assert nvrtc.compile_kernel(kernel, gpu).cubin.startswith(b"\x7fELF")


def test_an_nvrtc_that_can_do_nothing_names_the_fix(nvrtc_knows):
    nvrtc_knows((90, 100))
    with pytest.raises(RuntimeError, match="cannot compile for sm_86: install a build of torch"):
        nvrtc.image(DEQUANTIZE, GpuFacts.typical("sm_86"))


def test_a_driver_older_than_the_ptx_names_the_fix(nvrtc_knows, monkeypatch):
    from cuda.bindings import driver as cuda

    nvrtc_knows(CUDA_12_6)
    monkeypatch.setattr(cuda, "cuDriverGetVersion", lambda: (0, 99000))
    assert b".target sm_90" in nvrtc.image(DEQUANTIZE, GpuFacts.typical("sm_120"))
    monkeypatch.setattr(cuda, "cuDriverGetVersion", lambda: (0, 12010))
    with pytest.raises(
        RuntimeError, match=r"driver for CUDA 12\.1 cannot assemble: update the NVIDIA driver"
    ):
        nvrtc.image(DEQUANTIZE, GpuFacts.typical("sm_120"))
    assert nvrtc.image(DEQUANTIZE, GpuFacts.typical("sm_80")).startswith(b"\x7fELF")


@pytest.mark.slow(ci=1)
@each("architecture target", [("sm_87", "sm_86"), ("sm_110", "sm_89"), ("sm_130", "sm_89")])
def test_triton_writes_ptx_for_any_later_chip(architecture, target, tmp_path):
    for kernel in one_of_each(architecture, "triton"):
        image = compiler.compile_kernel(kernel, architecture).kernel
        assert f".version 8.1\n.target {target}\n".encode() in image
        assemble(image, "sm_121", tmp_path)


@pytest.mark.slow
def test_sm_121_has_the_fp4_kernels_of_sm_120(tmp_path):
    kernels = list(native.kernels(GpuFacts.typical("sm_121")))
    assert kernels == list(native.kernels(GpuFacts.typical("sm_120")))
    for kernel in kernels[:2]:
        image = compiler.compile_kernel(kernel, "sm_121").kernel
        assert re.search(rb"mma\.sync\S*\.kind::mxf4\S*\.block_scale", image)
        assemble(image, "sm_121a", tmp_path)


def test_an_amd_chip_that_triton_does_not_know_names_the_fix():
    with pytest.raises(RuntimeError, match=r"^Triton .* cannot build .* for gfx1990.*install a newer torch"):
        compiler.compile_kernel(next(iter(one_of_each("gfx1990", "triton"))), "gfx1990")


@pytest.mark.gpu
@each("backend tokens", [("cuda", 3), ("triton", 3), ("triton", 200), ("triton", 600)])
def test_the_driver_runs_that_ptx(nvrtc_knows, monkeypatch, format, backend, tokens):
    device = torch.device("cuda", 0)
    real = gpu_facts(device)
    if real.capability < 90:
        pytest.skip("needs sm_90 or later")
    nvrtc_knows(CUDA_12_6)
    unknown = GpuFacts("unknown", "sm_130", real.multiprocessors, 99 * 1024, "sm_130")
    simulator.pretend(monkeypatch, unknown, on=device)
    monkeypatch.setattr(launch, "_load", lambda kernel, *_: compiler.compile_kernel(kernel, "sm_130"))
    x, w = random_tokens(BF16, (tokens, 1024), device), random_fp4(format, (384, 1024), device)
    with use_backend(backend):
        assert explain(x, w).backend == backend
        assert_linear_contract(linear(x, w), x, w)
