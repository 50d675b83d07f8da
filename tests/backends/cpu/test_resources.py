"""The memory and the threads that a process needs for the CPU's ops. Linux tells both."""

import os
import subprocess
import sys

import pytest
from operands import each

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_PRELUDE = """
import dataclasses, re, torch, fp4kit
from pathlib import Path
from fp4kit.backends.cpu import variants

def status(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def weights(n, k, **layouts):
    parts = (torch.ones(n, k // part, dtype=torch.uint8) for part in (2, 16))
    return fp4kit.FP4Tensor(*parts, "nvfp4", **layouts)

variant = dataclasses.replace(variants.chosen(), panel_min_m=256)
variants.chosen = lambda: variant
torch.set_num_threads(2)
"""
_EXTRA_KIB = """
def extra_kib(call):
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    result = call()
    size = result.nbytes if isinstance(result, torch.Tensor) else result.codes.nbytes + result.scales.nbytes
    return status("VmHWM") - before - size // 1024

for m in 1, 256:  # This loads the code.
    fp4kit.linear(torch.ones(m, 32), fp4kit.quantize(torch.ones(2, 32)))
"""


def run(program, **environment):
    command = [sys.executable, "-c", _PRELUDE + program]
    child = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return [int(word) for word in child.stdout.split()]


@pytest.mark.slow(ci=3)
@each(
    "backend m n k",
    [
        ("cpu", 1, 32768, 8192),
        ("cpu", 255, 16, 2**18),
        ("cpu", 1024, 2048, 4096),
        ("cpu", 16384, 16, 4096),
        ("cpu", 256, 131072, 32),
        ("reference", 1, 8192, 8192),
        ("reference", 16384, 16, 4096),
        ("reference", 255, 16, 2**18),
    ],
)
def test_a_gemm_needs_under_64_mb(backend, m, n, k):
    program = f"""
x, w = torch.ones({m}, {k}, dtype=torch.bfloat16), weights({n}, {k})
print(extra_kib(lambda: fp4kit.swiglu(x, w, w)))
"""
    (kib,) = run(_EXTRA_KIB + program, FP4KIT_BACKEND=backend)
    assert 1024 * kib < 64e6


@pytest.mark.slow(ci=1)
@each("m k", [(255, 2**17), (4096, 4096)])
def test_a_grouped_gemm_needs_under_64_mb(m, k):
    program = f"""
x, w = torch.ones({m}, {k}, dtype=torch.bfloat16), weights(64 * 16, {k})
w = fp4kit.FP4Tensor(w.codes.view(64, 16, -1), w.scales.view(64, 16, -1), "nvfp4")
offsets = torch.linspace({m // 2}, {m}, 64).int()
print(extra_kib(lambda: fp4kit.grouped_linear(x, w, offsets)))
"""
    assert 1024 * max(run(_EXTRA_KIB + program, FP4KIT_BACKEND="cpu")) < 64e6


@pytest.mark.slow(ci=0)
@each("backend", ["cpu", "reference"])
def test_long_swizzled_rows_need_under_64_mb(backend):
    program = """
x, w = torch.ones(1, 28672), weights(512, 28672, scale_layout="cublas", code_layout="aiter")
print(extra_kib(lambda: fp4kit.swiglu(x, w, w)))
"""
    assert 1024 * max(run(_EXTRA_KIB + program, FP4KIT_BACKEND=backend)) < 64e6


@pytest.mark.slow(ci=0)
@each("backend", ["cpu", "reference"])
def test_conversions_need_under_64_mb(backend):
    program = """
x, w = torch.ones(8192, 4096, dtype=torch.bfloat16), weights(8192, 4096)
print(extra_kib(lambda: fp4kit.quantize(x)), extra_kib(lambda: fp4kit.dequantize(w)))
"""
    assert 1024 * max(run(_EXTRA_KIB + program, FP4KIT_BACKEND=backend)) < 64e6


@pytest.mark.slow
def test_the_kernels_start_no_threads_of_their_own():
    program = """
x, w = torch.ones(1, 4096), weights(1024, 4096)
torch.ones(2**20).sin()  # This starts torch's threads.
print(status("Threads"))
fp4kit.linear(x, fp4kit.quantize(fp4kit.dequantize(w)))
print(status("Threads"))
"""
    before, after = run(program, FP4KIT_BACKEND="cpu")
    assert after == before
