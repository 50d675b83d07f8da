"""What dispatch can pick compiles for its chip, to the native instructions, and fits. No GPU is needed."""

import itertools
import random
import re

import pytest
import tiers

from fp4kit.backends import aot
from fp4kit.backends.cuda.jit import compiler as nvrtc
from fp4kit.backends.triton import compiler, linear_list, native
from fp4kit.runtime.device import ARCHITECTURES, SM_100_FAMILY, SM_120_FAMILY, GpuFacts

pytest.importorskip("triton")

H100 = GpuFacts.typical("sm_90")
TCGEN05 = r"tcgen05\.mma\S*\.kind::mxf4\S*\.block_scale"
BLOCK_SCALED = {
    **dict.fromkeys(SM_100_FAMILY, TCGEN05),
    **dict.fromkeys(SM_120_FAMILY, r"mma\.sync\S*\.kind::mxf4\S*\.block_scale"),
    "gfx950": r"v_mfma_scale_f32\S*f8f6f4.* cbsz:4 blgp:4",  # both operands are E2M1
}
ANY_MMA = r"^\s*(?:@%\w+ )?((?:tcgen05\.mma|wgmma\.mma_async|mma\.sync|v_mfma).*)"
DOT = re.compile(r"tt\.dot .*?: tensor<\d+x(\d+)xb?f16, #ttg\.dot_op<{opIdx = 0, .*?kWidth = (\d+)")
TENSOR_MEMORY_COLUMNS = 512
# These are made of the dense kernels' parts, so a smaller sample does.
FOR_EXPERTS = "grouped_gemm", "slot_gemv", "moe_gemv"
QUICK_FAMILIES = {
    "sm_80": "gemv|mma_gemm|decoding_gemm",
    "sm_100": "gemv|quantize|blackwell_gemm",
    "gfx950": "mfma_gemm",
}
CI_FAMILIES = dict.fromkeys(ARCHITECTURES, "gemv|mma_gemm|decoding_gemm|blackwell_gemm")
CI_FAMILIES |= dict.fromkeys(QUICK_FAMILIES, ".")


def covering_sample(kernels, strength):
    """Few kernels, among which any `strength` parameter values that can meet do meet."""
    seen = set()
    for kernel in random.Random(0).sample(kernels, len(kernels)):
        values = *[()] * strength, *kernel.parameters
        meetings = {(kernel.name, *meeting) for meeting in itertools.combinations(values, strength)}
        if not meetings <= seen:
            seen |= meetings
            yield kernel


def sample(kernels, gpu, language, tier):
    """The kernels of one chip and language that a tier compiles."""
    one_of_each = list({kernel.name: kernel for kernel in covering_sample(kernels, 1)}.values())
    if gpu.is_hopper and language == "cuda":
        if tier == "quick":
            return one_of_each
        dense = [kernel for kernel in kernels if kernel.name not in FOR_EXPERTS]
        experts = [kernel for kernel in kernels if kernel.name in FOR_EXPERTS]
        dense_strength, expert_strength = (1, 1) if tier == "ci" else (3, 2)
        return [*covering_sample(dense, dense_strength), *covering_sample(experts, expert_strength)]
    if tier == "full":
        return kernels
    # The smaller tiers take each family only on a chip for which it has code of its own.
    families = (QUICK_FAMILIES if tier == "quick" else CI_FAMILIES).get(gpu.architecture, "$")
    return [kernel for kernel in one_of_each if re.match(families, kernel.name)]


def chosen(language, tier, all_kernels):
    for gpu in map(GpuFacts.typical, ARCHITECTURES):
        kernels = [kernel for kernel in aot.kernels(gpu) if aot.language(kernel) == language]
        yield from (
            (gpu, each) for each in (kernels if all_kernels else sample(kernels, gpu, language, tier))
        )
    rehearsed = ("sm_100", "sm_120", "gfx950") if language == "triton" and tier != "quick" else ()
    for gpu in map(H100.rehearsing, rehearsed):
        kernels = list(dict.fromkeys((*native.kernels(gpu), *linear_list.kernels(gpu, native=True))))
        yield from ((gpu, k) for k in (kernels[:1] if tier == "ci" else kernels) if "gemm" in k.name)


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
        language, config = "cuda" if "cuda" in metafunc.function.__name__ else "triton", metafunc.config
        cases = list(chosen(language, tiers.chosen(config), config.getoption("--all-kernels")))
        ids = [f"{gpu.architecture}{'-rehearsed' * gpu.rehearses}-{aot.label(k)}" for gpu, k in cases]
        metafunc.parametrize(("gpu", "kernel"), cases, ids=ids)


def test_cuda_kernel(gpu, kernel):
    compiled, parameters = nvrtc.compile_kernel(kernel, gpu), dict(kernel.parameters)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert re.search(f"'fp4kit_{kernel.name}' for '{gpu.architecture}a?'", compiled.report)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled.report)) == {"0"}
    # The C75xx notes say that wgmma was serialized, or setmaxnreg ignored.
    assert not re.search(r"warning|C75\d\d", compiled.report), compiled.report
    if kernel.name in ("gemm", "grouped_gemm"):
        # Its warpgroups trade registers on the assumption that the block got all it may have, or they hang.
        assert f"Used {parameters['REGISTERS']} registers" in compiled.report
    if kernel.name == "gemv":
        assert b"mma.sync" in compiled.ptx
        operands = parameters["X_SOURCE"], parameters["FORMAT"]
        in_float16 = "COPY_FLOAT16" in operands or operands == ("EXPAND_FP4", "NVFP4")
        assert (b"cvt.rn.f16x2.e2m1x2" in compiled.ptx) == (in_float16 and gpu.capability >= 100)
    if kernel.name == "mma_gemm":
        assert int(parameters["SHARED_BYTES"]) <= gpu.shared_bytes
        converts = parameters["KIND"] == "FLOAT16" and gpu.capability >= 100
        assert (b"cvt.rn.f16x2.e2m1x2" in compiled.ptx) == converts
    if kernel.name == "quantize":
        assert (b"cvt.rn.satfinite.e2m1x2.f32" in compiled.ptx) == (gpu.capability >= 100)


def test_the_grouped_kernel_with_the_fewest_spare_registers():
    traits = "grouped_gemm-nvfp4-0-aiter-aiter-1-bfloat16-in_order-64-16-16-2-.*-any_output"
    (kernel,) = (each for each in aot.kernels(H100) if re.search(traits, aot.label(each)))
    test_cuda_kernel(H100, kernel)


def test_triton_kernel(gpu, kernel, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # only a real compilation prints its report
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    compiled, parameters = compiler.compile_kernel(kernel, gpu.real_architecture), dict(kernel.parameters)
    assert compiled.metadata.shared <= GpuFacts.typical(gpu.real_architecture).shared_bytes
    if gpu.rehearses:
        return
    # Four threads share the K of an mma.sync, and each holds `kWidth` values. Triton 3.6 also accepts a dot
    # that is shorter than that, and its result is then wrong.
    assert gpu.is_amd or all(int(k) >= 4 * int(width) for k, width in DOT.findall(compiled.asm["ttgir"]))
    assembly = compiled.asm["amdgcn" if gpu.is_amd else "ptx"]
    multiplications = re.findall(ANY_MMA, assembly, re.MULTILINE)
    if kernel.name in ("blackwell_gemm", "mfma_gemm", "listed_gemm"):
        assert multiplications
        assert all(re.match(BLOCK_SCALED[gpu.architecture], each) for each in multiplications)
    if kernel.name == "blackwell_gemm":
        assert "cp.async.bulk.tensor" in assembly
    if kernel.name in ("blackwell_gemm", "listed_gemm"):
        # Tiled scales reach tensor memory without passing through registers.
        has_tensor_memory = gpu.architecture in SM_100_FAMILY
        assert ("tcgen05.cp" in assembly) == (parameters.get("TMA_SCALES") != "0" and has_tensor_memory)
    # A float32 gradient is multiplied exactly, which NVIDIA's tensor cores cannot do.
    is_float32_gradient = kernel.name == "input_gradient_gemm" and parameters["KIND"] == "FLOAT32"
    if kernel.name.endswith("gemm") and not is_float32_gradient:
        assert multiplications
    if gpu.is_amd:
        assert re.findall(r"\.(?:private_segment_fixed_size|vgpr_spill_count): +(\d+)", assembly) == [
            "0",
            "0",
        ]
    else:
        assert (compiled.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
        report = capsys.readouterr().out
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        assert "serialized" not in report


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_labels_differ(architecture):
    kernels = aot.kernels(GpuFacts.typical(architecture))
    assert len({aot.label(kernel) for kernel in kernels}) == len(kernels)
