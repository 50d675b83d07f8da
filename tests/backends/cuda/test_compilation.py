"""NVRTC, its cache, and the structures that Python shares with the kernels. No GPU is needed."""

import ctypes
import sys

import pytest

from fp4kit.backends.common import abi
from fp4kit.backends.common.abi import FLOAT_KINDS, Kind, Layout
from fp4kit.backends.cuda import catalog, convert
from fp4kit.backends.cuda.heuristics import config, gemm_config, grouped_config, mma_gemm_config
from fp4kit.backends.cuda.heuristics.config import XSource
from fp4kit.backends.cuda.jit import compiler
from fp4kit.backends.cuda.jit.compiler import Kernel
from fp4kit.backends.cuda.launch import fp8_launches, moe_launches, structs
from fp4kit.backends.cuda.variants import LISTED, Variant
from fp4kit.runtime.device import GpuFacts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra brings NVRTC on Linux only")

H100, A100 = GpuFacts.typical("sm_90"), GpuFacts.typical("sm_80")


def test_every_source_file_is_in_the_catalog():
    listed = {f"{kernel.name}.cu" for gpu in (H100, A100) for kernel in catalog.kernels(gpu)}
    assert sorted(file.name for file in compiler._KERNELS.rglob("*.cu")) == sorted(listed)


def test_a_rehearsal_of_an_older_chip_leaves_its_ptx_to_the_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path))
    image = compiler.image(Kernel.of("dequantize"), H100.rehearsing("sm_80"))
    assert b".target sm_80\n" in image
    assert image.endswith(b"\0")


def test_a_compile_error_names_the_kernel_and_the_cause():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile amax<>.*KIND"):
        compiler.compile_kernel(Kernel.of("amax"), H100)


def test_a_second_request_comes_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path))
    first, other = (Kernel.of("amax", kind=kind) for kind in FLOAT_KINDS[:2])
    cubin = compiler.image(first, H100)
    assert cubin not in (compiler.image(other, H100), compiler.image(first, A100))
    monkeypatch.delattr(compiler, "compile_kernel")
    assert compiler.image(first, H100) == cubin


def test_only_an_edited_header_that_a_kernel_includes_misses_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4KIT_CACHE_DIR", str(tmp_path))
    compiler.image(Kernel.of("read_only"), H100)
    sources = compiler._sources()
    for header, entries in (b"gemm/layout.cuh", 1), (b"common/types.cuh", 2):
        monkeypatch.setitem(sources, header, sources[header] + b"\n")
        compiler.image(Kernel.of("read_only"), H100)
        assert len(list(tmp_path.iterdir())) == entries


def test_python_and_cuda_agree_on_the_structures(monkeypatch):
    def assertions(structure, name):
        yield f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});"
        for field, _ in structure._fields_:
            yield f"static_assert(__INTADDR__(&(({name}*)0)->{field}) == {getattr(structure, field).offset});"

    variant = Variant(Kind.NVFP4, XSource.COPY_BFLOAT16)
    shared = {s: s.__name__ for s in (structs.Divisor, abi.Strided, abi.Operand, abi.Extent, abi.Projection)}
    listed = LISTED.grouped_kernel(grouped_config.TILES[0], config.Decoding.INTERLEAVED, config.Output(0), 8)
    checks = {
        variant.gemv_kernel(1, 2, False): {**shared, structs.GemvSchedule: "Schedule"},
        variant.gemm_kernel(gemm_config.GEMM_TILES[0], config.Decoding.IN_ORDER): {
            structs.GemmSchedule: "Schedule"
        },
        variant.mma_gemm_kernel(mma_gemm_config.MMA_TILES[0], 2): {structs.MmaGemmSchedule: "Schedule"},
        convert.quantize_kernel(Kind.FLOAT32, Kind.NVFP4): {structs.Quantization: "Quantization"},
        # The dense kernels lack the last field of LinearArgs.
        listed: {abi.Gating: "Gating", abi.LinearArgs: "LinearArgs", structs.grouped_args(8): "GroupedArgs"},
        Kernel.of("moe_permute", id_bytes=4): {
            abi.Routing: "Routing",
            structs.Part: "Part",
            structs.PermuteArgs: "PermuteArgs",
        },
        moe_launches.unpermute_kernel(4, False): {
            structs.WeightedSum: "WeightedSum",
            structs.UnpermuteArgs: "UnpermuteArgs",
        },
        variant.moe_gemv_kernel("slot_gemv", 2): {structs.SlotGemvSchedule: "Schedule"},
        variant.moe_gemv_kernel("moe_gemv", 2): {structs.MoeGemvSchedule: "Schedule"},
        next(fp8_launches.kernels()): {
            s: s.__name__ for s in (structs.Fp8Scales, structs.Fp8Tokens, structs.Fp8Scan)
        },
    }
    sources = compiler._sources()
    for kernel, structures in checks.items():
        lines = [line for entry in structures.items() for line in assertions(*entry)]
        lines += [f"static_assert({member.name} == {member.value});" for member in (*Kind, *Layout)]
        file = compiler._file_of(kernel)
        monkeypatch.setitem(sources, file, sources[file] + "\n".join(lines).encode())
        # Hopper's gemv lacks the last field of its schedule.
        assert compiler.compile_kernel(kernel, A100 if kernel.name == "gemv" else H100).cubin
